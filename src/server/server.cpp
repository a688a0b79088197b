#include "server/server.h"

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "base/log.h"
#include "server/access.h"
#include "server/endpoints.h"
#include "server/errors.h"
#include "server/output.h"
#include "server/page.h"
#include "server/response_store.h"

namespace plancha {
namespace server {
namespace {

constexpr std::string_view kModelRoute = "/v1/models/";

Json describe(const ListedModel& served) {
  return {{"id", served.name},     {"object", "model"},         {"created", served.modified},
          {"owned_by", "plancha"}, {"purpose", served.purpose}, {"max_model_len", served.info.context}};
}

Response list_models(const Call& call) {
  Json data = Json::array();
  for (const ListedModel& served : call.models.available()) data.push_back(describe(served));
  return {.body = dump({{"object", "list"}, {"data", std::move(data)}})};
}

Response one_model(const Call& call) {
  return {.body = dump(describe(call.models.describe(call.request.path.substr(kModelRoute.size()))))};
}

Response health(const Call& call) {
  for (const ResidentModel& served : call.models.loaded()) {
    if (const Metrics& metrics = served.metrics; !metrics.healthy) {
      return {.status = 503, .body = dump({{"status", "unhealthy"}, {"cause", metrics.failure}})};
    }
  }
  return {.body = dump({{"status", "ok"}})};
}

Response metrics(const Call& call) {
  return {.body = call.statistics.report(call.models),
          .content_type = "text/plain; version=0.0.4; charset=utf-8"};
}

Response page(const Call& call) { return page_file(call.request.path); }

Response no_such_path(const Call& call) {
  throw ApiError{404, "unknown_url",
                 formatted("there is no {} {:.200}", call.request.method, call.request.path)};
}

struct Route {
  std::string_view method, path;  // a path that ends in /, but for the root, takes what follows it
  Endpoint* answer;

  bool has_path(std::string_view given) const {
    return path != "/" && path.ends_with('/') ? given.starts_with(path) : given == path;
  }
  bool has_method(std::string_view given) const {
    return method.empty() || method == (given == "HEAD" ? "GET" : given);
  }
};

constexpr Route kRoutes[] = {
    {"POST", "/v1/chat/completions", chat_completions},
    {"POST", "/v1/completions", completions},
    {"POST", "/v1/embeddings", embeddings},
    {"POST", "/v1/rerank", rerank},
    {"POST", "/v1/audio/transcriptions", audio_transcriptions},
    {"POST", "/v1/audio/translations", audio_translations},
    {"POST", "/v1/responses", create_response},
    {"POST", "/v1/responses/input_tokens", response_token_count},
    {"GET", kStoredResponseRoute, retrieve_response},
    {"DELETE", kStoredResponseRoute, delete_response},
    {"POST", "/v1/messages", anthropic_messages},
    {"POST", "/v1/messages/count_tokens", anthropic_token_count},
    {"POST", "/api/chat", ollama_chat},
    {"POST", "/api/generate", ollama_generate},
    {"POST", "/api/embed", ollama_embed},
    {"POST", "/api/embeddings", ollama_embeddings},
    {"POST", "/api/show", ollama_show},
    {"GET", "/api/tags", ollama_tags},
    {"GET", "/api/ps", ollama_ps},
    {"GET", "/api/version", ollama_version},
    {"POST", "/embed", tei_embed},
    {"POST", "/similarity", tei_similarity},
    {"POST", "/rerank", tei_rerank},
    {"POST", "/predict", tei_predict},
    {"POST", "/", tei_root},
    {"GET", "/info", tei_info},
    {"POST", "/v2/rerank", cohere_rerank},
    {"POST", "/tokenize", tokenize},
    {"POST", "/detokenize", detokenize},
    {"GET", "/tokenizer_info", tokenizer_info},
    {"GET", "/v1/models", list_models},
    {"GET", kModelRoute, one_model},
    {"GET", "/health", health},
    {"GET", "/metrics", metrics},
    {"GET", "/", page},
    {"GET", kPageRoute, page},
};
constexpr Route kNoRoute = {"", "other", no_such_path};

/// With no route for the method, one for the path.
const Route& find_route(const Request& request) {
  const Route* found = &kNoRoute;
  for (const Route& route : kRoutes) {
    if (!route.has_path(request.path)) continue;
    if (route.has_method(request.method)) return route;
    if (found == &kNoRoute) found = &route;
  }
  return *found;
}

Response wrong_method(const Route& found, Api api) {
  std::vector<std::string_view> methods;
  for (const Route& route : kRoutes)
    if (route.path == found.path) methods.push_back(route.method);
  Response response = error_response(
      {405, "method_not_allowed", formatted("{} takes {}", found.path, join(methods, " or "))}, api);
  response.headers["Allow"] = join(methods, ", ");
  return response;
}

class Service {
 public:
  explicit Service(const ServerOptions& options) : access(options), models_(options) {}

  Response answer(const Request& request) {
    const Route& route = find_route(request);
    Response response;
    try {
      response = dispatch(route, request);
    } catch (...) {
      response = error_response(failure(), api_of(request.method, request.path));
    }
    access.add_origin_headers(request, response);
    if (!response.stream) {
      record(route, response.status, request.arrival);
      return response;
    }
    response.stream = [this, &route, arrival = request.arrival, streamed = response](const Send& send) {
      record(route, stream(streamed, send), arrival);
    };
    return response;
  }

  Access access;

 private:
  Response dispatch(const Route& route, const Request& request) {
    access.check_source(request);
    if (request.method == "OPTIONS") return {};
    const size_t key = route.path == "/health" || route.answer == page ? 0 : access.check_key(request);
    if (!route.has_method(request.method)) return wrong_method(route, api_of(request.method, request.path));
    return route.answer({request, models_, statistics_, responses_, key});
  }

  /// Returns the status for the log.
  static int stream(const Response& response, const Send& send) {
    try {
      response.stream(send);
      return 200;
    } catch (...) {
      const ApiError error = failure();
      try {
        send(response.last_event(error));
      } catch (const ApiError& gone) {
        return gone.status;
      }
      return error.status;
    }
  }

  /// Only the server's own faults are logged with their cause: a refusal may quote the request.
  static ApiError failure() {
    ApiError error = current_error();
    if (error.status >= 500) log_info("error: {}", error.message);
    return error;
  }

  void record(const Route& route, int status, Clock::time_point arrival) {
    const Clock::duration time = Clock::now() - arrival;
    statistics_.count_request(route.path, status,
                              route.method == "POST" ? std::optional(time) : std::nullopt);
    if (status == 200 && route.method == "GET") return;
    log_info("{} {} {} ms", route.path, status, std::chrono::round<std::chrono::milliseconds>(time).count());
  }

  Models models_;
  Statistics statistics_;
  ResponseStore responses_;
};

std::atomic<bool> told_to_stop = false;

/// A second signal ends the process at once.
void on_signal(int /*number*/) {
  told_to_stop = true;
  std::signal(SIGTERM, SIG_DFL);
  std::signal(SIGINT, SIG_DFL);
}

/// A model's step cannot be interrupted, and on a CPU it may take minutes.
void exit_soon() {
  std::thread([] {
    std::this_thread::sleep_for(std::chrono::seconds(2));
    std::_Exit(0);
  }).detach();
}

}  // namespace
}  // namespace server

void serve(const ServerOptions& options) {
  using namespace server;
  HttpServer http(options);
  Service service(options);
  std::signal(SIGTERM, on_signal);
  std::signal(SIGINT, on_signal);
  if (!is_loopback(options.host) && !service.access.needs_key()) {
    log_info("warning: whoever can reach {} can use the server; --api-key asks for a key", options.host);
  }
  const bool ipv6 = options.host.find(':') != std::string::npos;
  const std::string address =
      formatted("http://{}:{}", ipv6 ? "[" + options.host + "]" : options.host, http.port());
  log_info("Listening on {0}/v1, with a chat page at {0}/", address);
  http.run([&](const Request& request) { return service.answer(request); },
           [] { return told_to_stop.load(); }, exit_soon);
}

}  // namespace plancha

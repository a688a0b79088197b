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

Response no_such_path(const Call& call) {
  throw ApiError{404, "unknown_url",
                 formatted("there is no {} {:.200}", call.request.method, call.request.path)};
}

struct Route {
  std::string_view method, path;  // a path that ends in / takes what follows it
  Response (*answer)(const Call&);
};

constexpr Route kRoutes[] = {
    {"POST", "/v1/chat/completions", chat_completions},
    {"POST", "/v1/completions", completions},
    {"POST", "/v1/embeddings", embeddings},
    {"POST", "/v1/rerank", rerank},
    {"GET", "/v1/models", list_models},
    {"GET", kModelRoute, one_model},
    {"GET", "/health", health},
    {"GET", "/metrics", metrics},
};
constexpr Route kNoRoute = {"", "other", no_such_path};

const Route& find_route(std::string_view path) {
  for (const Route& route : kRoutes) {
    if (route.path.ends_with('/') ? path.starts_with(route.path) : path == route.path) return route;
  }
  return kNoRoute;
}

class Service {
 public:
  explicit Service(const ServerOptions& options) : access(options), models_(options) {}

  Response answer(const Request& request) {
    const Route& route = find_route(request.path);
    Response response;
    try {
      response = dispatch(route, request);
    } catch (...) {
      response = failure();
    }
    access.add_origin_headers(request, response);
    if (!response.stream) {
      record(route, response.status, request.arrival);
      return response;
    }
    response.stream = [this, &route, arrival = request.arrival, events = std::move(response.stream)](
                          const Send& send) { record(route, stream(events, send), arrival); };
    return response;
  }

  Access access;

 private:
  Response dispatch(const Route& route, const Request& request) {
    access.check_source(request);
    if (request.method == "OPTIONS") return {};
    const size_t key = route.path == "/health" ? 0 : access.check_key(request);
    if (!route.method.empty() && route.method != (request.method == "HEAD" ? "GET" : request.method)) {
      Response response =
          error_response({405, "method_not_allowed", formatted("{} takes {}", route.path, route.method)});
      response.headers["Allow"] = route.method;
      return response;
    }
    return route.answer({request, models_, statistics_, key});
  }

  /// The status has gone out by the time a stream fails, so the error is its last event.
  static int stream(const std::function<void(const Send&)>& events, const Send& send) {
    try {
      events(send);
      return 200;
    } catch (...) {
      const Response error = failure();
      try {
        send(event(error.body));
      } catch (const ApiError& gone) {
        return gone.status;
      }
      return error.status;
    }
  }

  /// Only the server's own faults are logged with their cause: a refusal may quote the request.
  static Response failure() {
    const ApiError error = current_error();
    if (error.status >= 500) log_info("error: {}", error.message);
    return error_response(error);
  }

  void record(const Route& route, int status, Clock::time_point arrival) {
    const Clock::duration time = Clock::now() - arrival;
    statistics_.count_request(route.path, status, time);
    if (status == 200 && route.method == "GET") return;
    log_info("{} {} {} ms", route.path, status, std::chrono::round<std::chrono::milliseconds>(time).count());
  }

  Models models_;
  Statistics statistics_;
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
  log_info("Listening on http://{}:{}/v1", ipv6 ? "[" + options.host + "]" : options.host, http.port());
  http.run([&](const Request& request) { return service.answer(request); },
           [] { return told_to_stop.load(); }, exit_soon);
}

}  // namespace plancha

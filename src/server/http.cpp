#include "server/http.h"

#include "base/error.h"
#include "base/log.h"
#include "base/socket.h"
#include "server/connection.h"
#include "server/errors.h"

namespace plancha::server {
namespace {

using namespace std::chrono_literals;

constexpr int kMaxConnections = 900;  // cpp-httplib waits with select(), which takes 1,024 descriptors
constexpr size_t kMaxFormParts = 64;
constexpr int kLingerMilliseconds = 2000;

thread_local Connection* connection = nullptr;

bool has_body(const httplib::Request& request) {
  const std::string length = request.get_header_value("Content-Length");
  return request.has_header("Transfer-Encoding") || (!length.empty() && length != "0");
}

void copy_response(Response from, httplib::Response& to) {
  to.status = from.status;
  to.headers.insert(from.headers.begin(), from.headers.end());
  if (!from.stream) return to.set_content(from.body, from.content_type);
  to.set_chunked_content_provider(from.content_type,
                                  [stream = std::move(from.stream)](size_t, httplib::DataSink& sink) {
                                    stream([&](std::string_view text) {
                                      if (!sink.write(text.data(), text.size())) throw client_left();
                                    });
                                    sink.done();
                                    return true;
                                  });
}

}  // namespace

/// cpp-httplib parses and writes. The loop over a connection's requests is ours, because a handler must see
/// that its client has left, and must be able to close the connection.
class HttpServer::Listener : public httplib::Server {
 public:
  explicit Listener(const ServerOptions& options) : options_(options) {
    if (options.host.empty()) fail(ErrorKind::kInvalidArgument, "--host is empty");
    new_task_queue = [] { return new httplib::ThreadPool(1); };
    set_tcp_nodelay(true);
    set_payload_max_length(SIZE_MAX);  // read_body has the limit
    set_socket_options(allow_rebinding);
    set_pre_routing_handler([this](const httplib::Request& request, httplib::Response& response) {
      if (request.method == "POST") return HandlerResponse::Unhandled;
      handle(request, response, nullptr);
      return HandlerResponse::Handled;
    });
    Post(".*", [this](const httplib::Request& request, httplib::Response& response,
                      const httplib::ContentReader& reader) { handle(request, response, &reader); });
    set_error_handler(Handler([](const httplib::Request&, httplib::Response& response) {
      if (!response.body.empty()) return;
      copy_response(error_response({response.status, "bad_request",
                                    "the request is not valid HTTP, or its head is too long"}),
                    response);
    }));
    set_post_routing_handler([](const httplib::Request&, httplib::Response& response) {
      response.headers.erase("Keep-Alive");
      if (connection->reusable) return;
      connection->allowance = 0;
      if (!response.has_header("Connection")) response.set_header("Connection", "close");
    });
    port = options.port == 0                          ? bind_to_any_port(options.host)
           : bind_to_port(options.host, options.port) ? options.port
                                                      : -1;
    if (port < 0)
      fail(ErrorKind::kIo, "cannot listen on {}, port {}: it is in use, or not this machine's", options.host,
           options.port);
    widen_backlog(svr_sock_);
  }

  void run(const std::function<bool()>& should_stop, const std::function<void()>& drained) {
    std::atomic<bool> failed = false;
    std::thread acceptor([&] { failed = !listen_after_bind(); });
    while (!failed && !(is_running() && should_stop())) std::this_thread::sleep_for(50ms);
    draining_ = true;
    log_info("Stopping; requests in hand: {}", requests_.load());
    const auto deadline = Clock::now() + std::chrono::seconds(options_.drain_seconds);
    while (requests_ > 0 && Clock::now() < deadline) std::this_thread::sleep_for(10ms);
    overdue_ = true;
    if (!failed) drained();
    while (requests_ > 0) std::this_thread::sleep_for(10ms);
    stop();
    acceptor.join();
    while (connections_ > 0) std::this_thread::sleep_for(10ms);
    if (failed) fail(ErrorKind::kIo, "cannot accept connections on port {}", port);
  }

  int port;
  std::function<Response(const Request&)> answer;

 private:
  bool process_and_close_socket(socket_t socket) override {
    try {
      if (++connections_ <= kMaxConnections) {
        std::thread([this, socket] {
          converse(socket);
          close_connection(socket, overdue_ ? 0 : kLingerMilliseconds);
          --connections_;
        }).detach();
        return true;
      }
    } catch (const std::system_error& error) {
      log_info("Cannot start a thread: {}", error.what());
    }
    const std::string body =
        error_response({429, "too_many_connections", "the server has too many connections"}).body;
    send_some(
        socket,
        formatted("HTTP/1.1 429 Too Many Requests\r\nConnection: close\r\nContent-Type: application/json\r\n"
                  "Content-Length: {}\r\n\r\n{}",
                  body.size(), body),
        0);
    close_connection(socket, 5);
    --connections_;
    return false;
  }

  void converse(socket_t socket) {
    Connection current(socket, overdue_);
    connection = &current;
    for (bool closed = false; !closed && current.start_request();) {
      ++requests_;
      closed = !process(*this, current, closed) || closed || !current.reusable;
      --requests_;
    }
    connection = nullptr;
  }

  /// Later versions of cpp-httplib also take the two addresses.
  static bool process(auto& self, httplib::Stream& stream, bool& closed) {
    const auto prepare = [](httplib::Request& request) {
      request.ranges.clear();
      request.headers = connection->headers();
    };
    if constexpr (requires { self.process_request(stream, false, closed, prepare); }) {
      return self.process_request(stream, false, closed, prepare);
    } else {
      return self.process_request(stream, "", 0, "", 0, false, closed, prepare);
    }
  }

  void handle(const httplib::Request& given, httplib::Response& response,
              const httplib::ContentReader* reader) {
    const Api api = api_of(given.method, given.path);
    if (draining_) return copy_response(error_response(shutting_down(), api), response);
    if (connection->malformed)
      return copy_response(error_response({400, "bad_request", "a header has a control character"}, api),
                           response);
    connection->reusable = !has_body(given);
    const Request request{
        .method = given.method,
        .path = given.path,
        .arrival = Clock::now(),
        .header = [&given](const char* name) { return given.get_header_value(name); },
        .read_body = [this, &given, reader] { return has_body(given) ? read_body(given, *reader) : ""; },
        .read_form = [this, &given, reader] { return read_form(given, *reader); },
        .check_wanted =
            [this] {
              if (overdue_) throw shutting_down();
              if (!connection->is_writable()) throw client_left();
            }};
    copy_response(answer(request), response);
  }

  /// `read` gets a function that adds bytes to a text, within the limit for all of them.
  void receive(const httplib::Request& request, const auto& read) const {
    const auto limit = size_t(options_.max_body_bytes);
    const size_t announced = std::strtoull(request.get_header_value("Content-Length").c_str(), nullptr, 10);
    bool too_large = announced > limit;
    connection->allowance += 2 * options_.max_body_bytes;  // with room for the lengths of chunks
    size_t total = 0;
    connection->reusable =
        !too_large && read(announced, [&](std::string& text, const char* data, size_t size) {
          text.append(data, size);
          return !(too_large = (total += size) > limit);
        });
    if (too_large)
      throw ApiError{413, "request_too_large", formatted("the body is larger than {} bytes", limit)};
    if (!connection->reusable) throw ApiError{400, "bad_request", "the body is cut short or wrongly encoded"};
  }

  std::string read_body(const httplib::Request& request, const httplib::ContentReader& reader) const {
    if (request.is_multipart_form_data())
      throw ApiError{400, "invalid_json", "the body must be JSON, not a form"};
    std::string body;
    receive(request, [&](size_t announced, const auto& add) {
      body.reserve(announced);
      return reader([&](const char* data, size_t size) { return add(body, data, size); });
    });
    return body;
  }

  std::vector<FormPart> read_form(const httplib::Request& request,
                                  const httplib::ContentReader& reader) const {
    if (!has_body(request) || !request.is_multipart_form_data())
      throw ApiError{400, "bad_request", "the body must be a form, as multipart/form-data"};
    std::vector<FormPart> parts;
    const auto begin_part = [&](const auto& head) {
      parts.push_back({head.name});
      return parts.size() <= kMaxFormParts;
    };
    receive(request, [&](size_t, const auto& add) {
      return reader(begin_part, [&](const char* data, size_t size) {
        return !parts.empty() && add(parts.back().content, data, size);
      });
    });
    return parts;
  }

  static ApiError shutting_down() { return {503, "shutting_down", "the server is shutting down"}; }

  ServerOptions options_;
  std::atomic<int> connections_ = 0, requests_ = 0;
  std::atomic<bool> draining_ = false, overdue_ = false;
};

HttpServer::HttpServer(const ServerOptions& options) : listener_(std::make_unique<Listener>(options)) {}
HttpServer::~HttpServer() = default;

int HttpServer::port() const { return listener_->port; }

void HttpServer::run(std::function<Response(const Request&)> answer, const std::function<bool()>& should_stop,
                     const std::function<void()>& drained) {
  listener_->answer = std::move(answer);
  listener_->run(should_stop, drained);
}

}  // namespace plancha::server

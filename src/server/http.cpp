#include "server/http.h"

#include <httplib.h>

#include "base/error.h"
#include "base/log.h"
#include "base/os.h"
#include "server/errors.h"

namespace plancha::server {
namespace {

using namespace std::chrono_literals;

constexpr int kMaxConnections = 900;  // cpp-httplib waits with select(), which takes 1,024 descriptors
constexpr int64_t kMaxHeadBytes = 64 << 10;
constexpr int kStallSeconds = 30;  // that a peer may take to send or accept the next byte
constexpr auto kIdleTime = 75s;    // longer than clients and proxies keep a connection, so they close it
constexpr int kLingerMilliseconds = 2000;

/// Counts what a request reads, since cpp-httplib has no limit for headers or chunks.
class Connection : public httplib::Stream {
 public:
  Connection(httplib::Stream& socket, const std::atomic<bool>& overdue)
      : socket_(socket), overdue_(overdue) {}

  ssize_t read(char* data, size_t size) override {
    const ssize_t count = allowance > 0 && !overdue_ ? socket_.read(data, size) : -1;
    allowance -= std::max<ssize_t>(count, 0);
    return count;
  }
  ssize_t write(const char* data, size_t size) override { return socket_.write(data, size); }
  bool is_readable() const override { return socket_.is_readable(); }
  bool is_writable() const override { return socket_.is_writable(); }
  void get_remote_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  void get_local_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  socket_t socket() const override { return socket_.socket(); }

  int64_t allowance = kMaxHeadBytes;
  /// Only once a request has been read to its end; else its body could pass for the next request.
  bool reusable = false;

 private:
  httplib::Stream& socket_;
  const std::atomic<bool>& overdue_;
};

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
    new_task_queue = [] { return new httplib::ThreadPool(1); };
    set_tcp_nodelay(true);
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
      if (!connection->reusable && !response.has_header("Connection"))
        response.set_header("Connection", "close");
    });
    port = options.port == 0                          ? bind_to_any_port(options.host)
           : bind_to_port(options.host, options.port) ? options.port
                                                      : -1;
    if (port < 0)
      fail(ErrorKind::kIo, "cannot listen on {}, port {}: it is in use, or not this machine's", options.host,
           options.port);
    widen_backlog(svr_sock_);
  }

  void run(const std::function<bool()>& should_stop) {
    std::atomic<bool> failed = false;
    std::thread acceptor([&] { failed = !listen_after_bind(); });
    while (!failed && !(is_running() && should_stop())) std::this_thread::sleep_for(50ms);
    draining_ = true;
    log_info("Stopping; requests in hand: {}", requests_.load());
    const auto deadline = Clock::now() + std::chrono::seconds(options_.drain_seconds);
    while (requests_ > 0 && Clock::now() < deadline) std::this_thread::sleep_for(10ms);
    overdue_ = true;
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
          with_stream(socket, [this](httplib::Stream& stream) { converse(stream); });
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
    with_stream(socket, [&](httplib::Stream& stream) {
      stream.write(formatted(
          "HTTP/1.1 429 Too Many Requests\r\nConnection: close\r\nContent-Type: application/json\r\n"
          "Content-Length: {}\r\n\r\n{}",
          body.size(), body));
    });
    close_connection(socket, 5);
    --connections_;
    return false;
  }

  static void with_stream(socket_t socket, const std::function<void(httplib::Stream&)>& use) {
    httplib::detail::process_client_socket(socket, kStallSeconds, 0, kStallSeconds, 0,
                                           [&](httplib::Stream& stream) {
                                             use(stream);
                                             return true;
                                           });
  }

  void converse(httplib::Stream& stream) {
    for (auto idle_since = Clock::now(); !overdue_ && Clock::now() < idle_since + kIdleTime;) {
      if (!wait_readable(stream.socket(), 200)) continue;
      Connection current(stream, overdue_);
      connection = &current;
      bool closed = false;
      ++requests_;
      const bool answered = process(*this, current, closed);
      --requests_;
      connection = nullptr;
      if (!answered || closed || !current.reusable) return;
      idle_since = Clock::now();
    }
  }

  /// Later versions of cpp-httplib also take the two addresses.
  static bool process(auto& self, httplib::Stream& stream, bool& closed) {
    const auto ignore_ranges = [](httplib::Request& request) { request.ranges.clear(); };
    if constexpr (requires { self.process_request(stream, false, closed, ignore_ranges); }) {
      return self.process_request(stream, false, closed, ignore_ranges);
    } else {
      return self.process_request(stream, "", 0, "", 0, false, closed, ignore_ranges);
    }
  }

  void handle(const httplib::Request& given, httplib::Response& response,
              const httplib::ContentReader* reader) {
    if (draining_) return copy_response(error_response(shutting_down()), response);
    connection->reusable = !has_body(given);
    const Request request{
        .method = given.method,
        .path = given.path,
        .arrival = Clock::now(),
        .header = [&given](const char* name) { return given.get_header_value(name); },
        .read_body = [this, &given, reader] { return has_body(given) ? read_body(given, *reader) : ""; },
        .check_wanted =
            [this] {
              if (overdue_) throw shutting_down();
              if (!connection->is_writable()) throw client_left();
            }};
    copy_response(answer(request), response);
  }

  std::string read_body(const httplib::Request& request, const httplib::ContentReader& reader) const {
    const auto limit = size_t(options_.max_body_bytes);
    if (request.is_multipart_form_data())
      throw ApiError{400, "invalid_json", "the body must be JSON, not a form"};
    bool too_large = std::strtoull(request.get_header_value("Content-Length").c_str(), nullptr, 10) > limit;
    connection->allowance += 2 * options_.max_body_bytes;  // with room for the lengths of chunks
    std::string body;
    connection->reusable = !too_large && reader([&](const char* data, size_t size) {
      too_large = body.append(data, size).size() > limit;
      return !too_large;
    });
    if (too_large)
      throw ApiError{413, "request_too_large", formatted("the body is larger than {} bytes", limit)};
    if (!connection->reusable) throw ApiError{400, "bad_request", "the body is cut short or wrongly encoded"};
    return body;
  }

  static ApiError shutting_down() { return {503, "shutting_down", "the server is shutting down"}; }

  ServerOptions options_;
  std::atomic<int> connections_ = 0, requests_ = 0;
  std::atomic<bool> draining_ = false, overdue_ = false;
};

HttpServer::HttpServer(const ServerOptions& options) : listener_(std::make_unique<Listener>(options)) {}
HttpServer::~HttpServer() = default;

int HttpServer::port() const { return listener_->port; }

void HttpServer::run(std::function<Response(const Request&)> answer,
                     const std::function<bool()>& should_stop) {
  listener_->answer = std::move(answer);
  listener_->run(should_stop);
}

}  // namespace plancha::server

#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "server/server.h"

namespace plancha::server {

using Clock = std::chrono::steady_clock;

/// A field or a file of a multipart form.
struct FormPart {
  std::string name, content;
};

/// Its functions stay valid until the response has been sent.
struct Request {
  std::string method, path;
  Clock::time_point arrival;
  std::function<std::string(const char* name)> header;  // empty if absent
  std::function<std::string()> read_body;               // once, of a POST; throws ApiError
  std::function<std::vector<FormPart>()> read_form;     // instead
  /// Throws if the client has left, or the server's time to drain is up.
  std::function<void()> check_wanted;
};

struct ApiError;

/// Throws if the client has left.
using Send = std::function<void(std::string_view)>;

struct Response {
  int status = 200;
  std::string body;
  // Without the charset, cpp-httplib would compress the body, which takes longer than sending it.
  std::string content_type = "application/json; charset=utf-8";
  std::map<std::string, std::string> headers;
  std::function<void(const Send&)> stream;                 // writes the body instead
  std::function<std::string(const ApiError&)> last_event;  // of a stream that has thrown
};

/// A server-sent event.
inline std::string event(const std::string& data) { return "data: " + data + "\n\n"; }
inline std::string event(const std::string& name, const std::string& data) {
  return "event: " + name + "\n" + event(data);
}

/// HTTP/1.1 with a thread for each connection.
class HttpServer {
 public:
  /// Binds the port, so that a taken one is known before the models load.
  explicit HttpServer(const ServerOptions& options);
  ~HttpServer();

  int port() const;
  /// Answers until `should_stop`, then refuses new requests while those in hand finish. `drained` is
  /// called when they have, or their time is up.
  void run(std::function<Response(const Request&)> answer, const std::function<bool()>& should_stop,
           const std::function<void()>& drained);

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace plancha::server

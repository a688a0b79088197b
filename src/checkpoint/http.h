#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace plancha {

struct HttpRequest {
  std::string url;
  int64_t from = 0;                               // the first byte wanted
  std::optional<int64_t> to;                      // the first that is not
  std::chrono::milliseconds time_limit{};         // for the whole; 0 for none. A stalled transfer always ends
  std::function<void(std::string_view)> on_data;  // the body of a successful reply. It may throw
  std::function<void()> on_wait;                  // called every so often. It may throw
};

struct HttpReply {
  int status = 0;              // 0 if none came
  std::string failure;         // in words, the status's or the connection's; empty on success
  bool cannot_resume = false;  // the server would not send just a part
  std::string link;            // the header
  std::optional<std::chrono::seconds> retry_after;  // if the server said when to ask again
};

/// GET requests over one connection. Redirects are followed; the token goes only to a request's own host.
class HttpClient {
 public:
  explicit HttpClient(std::string token) : token_(std::move(token)) {}
  HttpReply get(const HttpRequest& request);

 private:
  std::string token_;
  std::shared_ptr<void> handle_;
};

/// Percent-encodes a part of a URL's path.
std::string url_escape(std::string_view part);
std::string url_unescape(std::string_view part);

}  // namespace plancha

#pragma once

#include "server/http.h"

namespace plancha::server {

bool is_loopback(std::string_view host);

/// Who may call the server. Each check throws an ApiError.
class Access {
 public:
  explicit Access(const ServerOptions& options);

  bool needs_key() const { return !keys_.empty(); }
  /// Keeps out web pages: those of other origins, and those whose own name has been pointed at loopback.
  void check_source(const Request& request) const;
  /// Returns which key was given; 0 if none is asked for.
  size_t check_key(const Request& request) const;
  /// Lets a page of an allowed origin read the response.
  void add_origin_headers(const Request& request, Response& response) const;

 private:
  bool allows(const std::string& origin) const;

  bool on_loopback_;
  std::vector<std::string> keys_, origins_;
};

}  // namespace plancha::server

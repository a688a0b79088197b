#include "server/access.h"

#include <openssl/crypto.h>

#include <algorithm>
#include <cstdlib>
#include <ranges>

#include "base/error.h"
#include "server/errors.h"
#include "server/page.h"

namespace plancha::server {
namespace {

// An empty key usually comes from a variable that was not set, and must not leave the server open.
std::vector<std::string> read_keys(std::vector<std::string> keys) {
  const char* variable = std::getenv("PLANCHA_API_KEY");
  if (keys.empty() && variable != nullptr) {
    for (const auto part : std::views::split(std::string_view(variable), '\n')) {
      const std::string_view line(part);
      if (const size_t last = line.find_last_not_of(" \t\r"); last != std::string_view::npos)
        keys.emplace_back(line.substr(0, last + 1));
    }
    if (keys.empty()) fail(ErrorKind::kInvalidArgument, "PLANCHA_API_KEY is empty: give a key, or unset it");
  }
  for (const std::string& key : keys) {
    if (key.empty())
      fail(ErrorKind::kInvalidArgument, "--api-key is empty: give a key, or leave the option out");
    if (key.ends_with(' ') || std::ranges::any_of(key, [](uint8_t byte) { return byte < ' '; }))
      fail(ErrorKind::kInvalidArgument,
           "an API key has a control character or ends in a space, so no client can send it");
  }
  return keys;
}

std::string without_port(const std::string& host) {
  return host.starts_with('[') ? host.substr(1, host.find(']') - 1) : host.substr(0, host.find(':'));
}

}  // namespace

bool is_loopback(std::string_view host) {
  const bool numeric = host.find_first_not_of("0123456789.") == std::string_view::npos;
  return lower_case(host) == "localhost" || host == "::1" || (numeric && host.starts_with("127."));
}

Access::Access(const ServerOptions& options)
    : on_loopback_(is_loopback(options.host)),
      keys_(read_keys(options.api_keys)),
      origins_(options.allowed_origins) {}

bool Access::allows(const std::string& origin) const {
  return std::ranges::any_of(origins_,
                             [&](const std::string& allowed) { return allowed == "*" || allowed == origin; });
}

void Access::check_source(const Request& request) const {
  if (const std::string host = request.header("Host");
      on_loopback_ && !host.empty() && !is_loopback(without_port(host))) {
    throw ApiError{403, "foreign_host",
                   "the Host header must name localhost while the server is on loopback"};
  }
  if (const std::string origin = request.header("Origin");
      !origin.empty() && !allows(origin) && !is_from_own_page(request, needs_key())) {
    throw ApiError{403, "foreign_origin", "this origin may not call the server; --allow-origin admits one"};
  }
}

size_t Access::check_key(const Request& request) const {
  constexpr std::string_view kScheme = "bearer ";
  const std::string authorization = request.header("Authorization");
  const bool bearer = lower_case(authorization).starts_with(kScheme);
  for (const std::string& given :
       {bearer ? authorization.substr(kScheme.size()) : "", request.header("x-api-key")}) {
    const auto found = std::ranges::find_if(keys_, [&](const std::string& key) {
      return given.size() == key.size() && CRYPTO_memcmp(given.data(), key.data(), key.size()) == 0;
    });
    if (found != keys_.end()) return found - keys_.begin();
  }
  if (needs_key()) throw ApiError{401, "invalid_api_key", "the API key is missing or wrong"};
  return 0;
}

void Access::add_origin_headers(const Request& request, Response& response) const {
  const std::string origin = request.header("Origin");
  if (origin.empty() || !allows(origin)) return;
  response.headers["Access-Control-Allow-Origin"] = origin;
  response.headers["Vary"] = "Origin";
  if (request.method != "OPTIONS") return;
  response.headers["Access-Control-Allow-Methods"] = "GET, POST, DELETE";
  response.headers["Access-Control-Allow-Headers"] = request.header("Access-Control-Request-Headers");
}

}  // namespace plancha::server

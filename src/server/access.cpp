#include "server/access.h"

#include <openssl/crypto.h>

#include <algorithm>
#include <cctype>

#include "base/os.h"
#include "server/errors.h"

namespace plancha::server {
namespace {

std::string lower_case(std::string text) {
  for (char& letter : text) letter = char(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

std::string without_port(const std::string& host) {
  return host.starts_with('[') ? host.substr(1, host.find(']') - 1) : host.substr(0, host.find(':'));
}

}  // namespace

bool is_loopback(std::string_view host) {
  const bool numeric = host.find_first_not_of("0123456789.") == std::string_view::npos;
  return lower_case(std::string(host)) == "localhost" || host == "::1" ||
         (numeric && host.starts_with("127."));
}

Access::Access(const ServerOptions& options)
    : on_loopback_(is_loopback(options.host)),
      key_(options.api_key.empty() ? environment("PLANCHA_API_KEY").value_or("") : options.api_key),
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
  if (const std::string origin = request.header("Origin"); !origin.empty() && !allows(origin)) {
    throw ApiError{403, "foreign_origin", "this origin may not call the server; --allow-origin admits one"};
  }
}

void Access::check_key(const Request& request) const {
  constexpr std::string_view kScheme = "bearer ";
  const std::string given = request.header("Authorization");
  const bool right = given.size() == kScheme.size() + key_.size() && lower_case(given).starts_with(kScheme) &&
                     CRYPTO_memcmp(given.data() + kScheme.size(), key_.data(), key_.size()) == 0;
  if (needs_key() && !right) throw ApiError{401, "invalid_api_key", "the API key is missing or wrong"};
}

void Access::add_origin_headers(const Request& request, Response& response) const {
  const std::string origin = request.header("Origin");
  if (origin.empty() || !allows(origin)) return;
  response.headers["Access-Control-Allow-Origin"] = origin;
  response.headers["Vary"] = "Origin";
  if (request.method != "OPTIONS") return;
  response.headers["Access-Control-Allow-Methods"] = "GET, POST";
  response.headers["Access-Control-Allow-Headers"] = request.header("Access-Control-Request-Headers");
}

}  // namespace plancha::server

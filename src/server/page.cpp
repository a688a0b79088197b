#include "server/page.h"

#include <algorithm>

#include "base/strings.h"
#include "server/errors.h"

namespace plancha::server {
namespace {

// From the folder page/, by CMakeLists.txt.
constexpr std::pair<std::string_view, std::string_view> kPageFiles[] = {
#include "page_files.inc"
};

// The page loads nothing but its own files, and no script of it may turn text into markup.
constexpr const char* kPagePolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; "
    "trusted-types 'none'";

const char* media_type(std::string_view name) {
  return name.ends_with(".html")  ? "text/html"
         : name.ends_with(".css") ? "text/css"
         : name.ends_with(".svg") ? "image/svg+xml"
                                  : "text/javascript";
}

}  // namespace

Response page_file(std::string_view path) {
  const std::string_view name = path == "/" ? "index.html" : path.substr(kPageRoute.size());
  const auto* file = std::ranges::find(kPageFiles, name, [](const auto& it) { return it.first; });
  if (file == std::end(kPageFiles))
    throw ApiError{404, "unknown_url", formatted("there is no {:.200}", path)};
  return {.body = std::string(file->second),
          .content_type = formatted("{}; charset=utf-8", media_type(name)),
          .headers = {{"Content-Security-Policy", kPagePolicy},
                      {"X-Content-Type-Options", "nosniff"},
                      {"Referrer-Policy", "same-origin"},
                      {"Cache-Control", "no-cache"}}};
}

bool is_from_own_page(const Request& request, bool asks_for_key) {
  const std::string origin = request.header("Origin"), host = lower_case(request.header("Host"));
  if (host.empty() || (origin != "http://" + host && origin != "https://" + host)) return false;
  const std::string name = host.substr(0, host.find(':'));
  const bool is_address = name.starts_with('[') || name.find_first_not_of("0123456789.") == name.npos;
  return asks_for_key || is_address || !name.contains('.') || name.ends_with(".local");
}

}  // namespace plancha::server

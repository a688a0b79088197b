#pragma once

#include "server/http.h"

// The chat page. It holds no secret, so its files need no key.
namespace plancha::server {

constexpr std::string_view kPageRoute = "/page/";

/// `path` is "/", or starts with kPageRoute.
Response page_file(std::string_view path);

/// Whether a request comes from the page itself. A stranger can point a name of theirs at this machine, so a
/// public name counts only if the server asks for a key.
bool is_from_own_page(const Request& request, bool asks_for_key);

}  // namespace plancha::server

#include "server/body.h"

#include "base/strings.h"

namespace plancha::server {

std::string cache_salt(const Field& body, size_t key) {
  constexpr size_t kMaxSalt = 1000;
  const std::string salt = body["cache_salt"].optional_text().value_or("");
  if (salt.size() > kMaxSalt) body["cache_salt"].refuse(formatted("must be at most {} bytes long", kMaxSalt));
  return formatted("{}:{}", key, salt);
}

Inputs::Inputs(const Field& field) {
  if (field && !field.is_text() && !field.is_list()) field.refuse("must be a string or a list");
  const bool single = !field.is_list() || field.first().is_number();
  const bool as_text = !field.is_list() || field.first().is_text();
  for (const Field& input : single ? std::vector{field} : field.list(kMaxInputs)) {
    if (as_text) {
      texts.push_back(input.text());
    } else {
      tokens.push_back(input.tokens());
    }
  }
  if (size() == 0) field.refuse("must not be empty");
}

}  // namespace plancha::server

#include "server/body.h"

namespace plancha::server {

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

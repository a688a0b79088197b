#include "drawing.h"
#include "support.h"

// The input is a schema, or after a slash a regular expression, and a text is drawn from it.
void plancha::fuzz::test_input(std::string_view input) {
  const bool plain = input.starts_with('/');
  const auto reply =
      draw_text(plain ? text::compile_regex(input.substr(1)) : text::compile_schema(input), input);
  require(plain || !reply || is_json(*reply), "a finished reply is JSON");
}

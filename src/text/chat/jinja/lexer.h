#pragma once

#include "text/chat/jinja/value.h"

namespace plancha::jinja {

struct Token {
  enum Kind {
    kText,    // outside any tag, with white space already trimmed
    kSymbol,  // an operator, a bracket, or one of {{ }} {% %}
    kName,
    kLiteral,  // a number or a string
    kEnd,
  };
  Kind kind;
  int line;
  std::string text;
  Value value;  // of kText and kLiteral
};

/// With Jinja's trim_blocks and lstrip_blocks. The last token is kEnd. `line` follows the work, for errors.
std::vector<Token> lex(std::string_view source, int& line);

}  // namespace plancha::jinja

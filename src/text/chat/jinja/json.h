#pragma once

#include "text/chat/jinja/value.h"

namespace plancha::jinja {

bool is_utf8(std::string_view text);

/// Empty if the text is not JSON or is nested too deeply; `why` then gets the cause.
std::optional<Value> parse_json(std::string_view text, std::string* why = nullptr);

/// The options of Python's json.dumps.
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string comma = ", ", colon = ": ";
};

std::string to_json(const Value& value, const JsonStyle& style = {});

}  // namespace plancha::jinja

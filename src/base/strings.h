#pragma once

#include <string>
#include <string_view>

namespace plancha {

/// Of ASCII letters only, whatever the locale.
inline std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? char(c - 'A' + 'a') : c;
  return lower;
}

inline std::string_view without_byte_order_mark(std::string_view text) {
  return text.substr(text.starts_with("\uFEFF") ? 3 : 0);
}

}  // namespace plancha

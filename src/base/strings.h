#pragma once

#include <format>
#include <string>
#include <string_view>
#include <utility>

namespace plancha {

std::string format_arguments(std::string_view pattern, std::format_args arguments);

/// std::format, compiled once: calling it directly adds three seconds to a file's build.
template <class... Args>
std::string formatted(std::format_string<Args...> pattern, Args&&... args) {
  return format_arguments(pattern.get(), std::make_format_args(args...));
}

/// Of ASCII letters only, whatever the locale.
inline std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? char(c - 'A' + 'a') : c;
  return lower;
}

template <class Items>
std::string join(Items&& items, std::string_view separator,
                 std::format_string<std::ranges::range_reference_t<Items>> each = "{}") {
  std::string joined;
  for (std::string_view before; auto&& item : items) {
    joined += std::exchange(before, separator);
    joined += format_arguments(each.get(), std::make_format_args(item));
  }
  return joined;
}

inline std::string_view without_byte_order_mark(std::string_view text) {
  return text.substr(text.starts_with("\uFEFF") ? 3 : 0);
}

}  // namespace plancha

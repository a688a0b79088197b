#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace plancha::glsl {

/// Limits and launch choices forced by hand, as "name=number,...". settings.cpp has the table of names.
class Settings {
 public:
  static Settings from_environment(const char* variable);

  template <class Number>
  Number get(std::string_view name, Number otherwise) const {
    const auto found = values_.find(name);
    return found == values_.end() ? otherwise : Number(found->second);
  }
  const std::string& text() const { return text_; }

 private:
  std::string text_;
  std::map<std::string, int64_t, std::less<>> values_;
};

}  // namespace plancha::glsl

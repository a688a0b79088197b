#include "backends/vulkan/settings.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "base/os.h"

namespace plancha::vulkan {

Settings::Settings(std::string_view text) {
  while (!text.empty()) {
    const std::string_view entry = text.substr(0, text.find(','));
    text.remove_prefix(std::min(text.size(), entry.size() + 1));
    const std::string_view name = entry.substr(0, entry.find('='));
    const std::string_view number = entry.substr(std::min(entry.size(), name.size() + 1));
    int64_t value = 0;
    const auto [end, error] = std::from_chars(number.data(), number.data() + number.size(), value);
    if (error != std::errc() || end != number.data() + number.size() || value < 0)
      fail(ErrorKind::kInvalidArgument, "PLANCHA_VULKAN: '{}' is not name=number", entry);
    set(name, value);
  }
}

Settings Settings::from_environment() { return Settings(environment("PLANCHA_VULKAN").value_or("")); }

}  // namespace plancha::vulkan

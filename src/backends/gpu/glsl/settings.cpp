#include "backends/gpu/glsl/settings.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "base/os.h"

namespace plancha::glsl {
namespace {

struct Known {
  std::string_view name;
  int64_t least = 0, most = 1;
};
constexpr int64_t kAnyCount = 1 << 30, kAnyBytes = int64_t(1) << 50;

// clang-format off
constexpr Known kKnown[] = {
    // Limits and features, which can only be lowered. docs/devices.md explains these and the next group.
    {"memory_bytes", 0, kAnyBytes}, {"allocation_bytes", 1 << 20, kAnyBytes}, {"shared_bytes", 16384, kAnyCount},
    {"threads", 128, kAnyCount}, {"workgroups", 1, kAnyCount},
    {"float16"}, {"dot"}, {"mixed_dot"}, {"matrices"}, {"subgroup_control"},
    // Behaviour.
    {"overlap"}, {"self_check"}, {"compile_ahead"}, {"cores", 1, 4096}, {"submission_us", 1, kAnyCount},
    // For tests. `kind` is a DeviceKind, whose launch rules the device then follows.
    {"kind", 0, 2}, {"emulate_fragments"}, {"matrix_attention"}, {"matrix_scan"}, {"max_spins", 0, kAnyCount},
    {"tune_candidates", 1, kAnyCount}, {"tune_tokens", 0, kAnyCount},
};
// clang-format on

}  // namespace

Settings Settings::from_environment(const char* variable) {
  Settings settings;
  std::string_view text = settings.text_ = environment(variable).value_or("");
  while (!text.empty()) {
    const std::string_view entry = text.substr(0, text.find(','));
    text.remove_prefix(std::min(text.size(), entry.size() + 1));
    const std::string_view name = entry.substr(0, entry.find('='));
    const Known* known = std::ranges::find(kKnown, name, &Known::name);
    if (known == std::end(kKnown))
      fail(ErrorKind::kInvalidArgument, "{} has no setting '{}': docs/devices.md lists them", variable, name);
    const std::string_view number = entry.substr(std::min(entry.size(), name.size() + 1));
    int64_t value = 0;
    const auto [end, error] = std::from_chars(number.data(), number.data() + number.size(), value);
    if (error != std::errc() || end != number.data() + number.size() || value < known->least ||
        value > known->most)
      fail(ErrorKind::kInvalidArgument, "{}: {} takes a number from {} to {}, not '{}'", variable, name,
           known->least, known->most, number);
    settings.values_[std::string(name)] = value;
  }
  return settings;
}

}  // namespace plancha::glsl

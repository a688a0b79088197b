#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace plancha {

/// The name that was probably meant: one that is a few slips of the hand away, or else holds what was
/// typed. Case does not count. Empty if none is close.
std::optional<std::string> nearest(std::string_view typed, std::span<const std::string> names);

}  // namespace plancha

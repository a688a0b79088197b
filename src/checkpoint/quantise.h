#pragma once

#include "checkpoint/format.h"

namespace plancha {

/// Writes stored_bytes(format, weights.size()) bytes; `weights` covers whole file blocks.
/// Takes the float formats and those that recipes use: Q8_0, Q4_0, Q5_0, Q4_K and Q6_K.
/// False if a weight is too large for the format, or is not finite and the format is quantised.
[[nodiscard]] bool quantise(Format format, std::span<const float> weights, std::byte* data);

}  // namespace plancha

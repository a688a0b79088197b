#pragma once

#include <span>

#include "plan/batch.h"

// Sampling from scores that a caller's hook has changed, or that a beam search ranks. Minus infinity bans.
namespace plancha::engine {

/// Applies the temperature, and bans what the filters drop. They always leave the best `least`.
void warp(std::span<float> scores, const Sampling& filters, size_t least);

/// As the Sample op chooses, but with no adjustments or mask.
Choice choose_token(std::span<const float> scores, const Sampling& sampling);

}  // namespace plancha::engine

#pragma once

#include <cmath>
#include <cstdint>

namespace plancha {

constexpr uint32_t scramble(uint32_t bits) {
  bits = (bits ^ bits >> 16) * 0x7feb352d;
  bits = (bits ^ bits >> 15) * 0x846ca68b;
  return bits ^ bits >> 16;
}

constexpr uint32_t noise_bits(uint64_t key, uint32_t token) {
  return scramble(scramble(token ^ uint32_t(key)) + uint32_t(key >> 32));
}

/// The Gumbel noise that every back end adds to a token's score, so that the largest score is a sample.
inline float gumbel_noise(uint64_t key, uint32_t token) {
  const uint32_t bits = noise_bits(key, token);
  // Large noise comes from uniforms near 0, where floats are dense enough for unlikely tokens.
  const float uniform = std::fmin((float(bits) + 0.5F) * 0x1p-32F, 1 - 0x1p-24F);
  return -std::log(-std::log1p(-uniform));
}

}  // namespace plancha

#include "checkpoint/quantise.h"

#include <algorithm>
#include <cmath>

#include "base/half.h"

namespace plancha {
namespace {

// NaN gives `low`.
int nearest(float value, int low, int high) {
  value = value > float(low) ? value : float(low);
  value = value < float(high) ? value : float(high);
  return int(value - float(low) + 0.5F) + low;
}

float inverse(float value) { return value == 0 ? 0 : 1 / value; }

// The value of the largest magnitude, with its sign.
float peak(std::span<const float> values) {
  const auto [low, high] = std::ranges::minmax(values);
  return -low > high ? low : high;
}

// Stores a float as f16 and returns what a reader will see.
float store_half(uint16_t& half, float value) { return f16_to_float(half = float_to_f16(value)); }

// weight = scale * level - minimum
struct Grid {
  float scale = 0, minimum = 0;
  int level(float weight, int low, int high) const {
    return nearest((weight + minimum) * inverse(scale), low, high);
  }
};

// Fits a grid of levels [kLow, kHigh] to a group of weights; one that starts at level 0 has a minimum.
// Rounds at several spacings, solves least squares for the levels that each gives, and keeps the best.
template <int kCount, int kLow, int kHigh>
Grid fit(const float* weights) {
  const auto [smallest, largest] = std::ranges::minmax(std::span(weights, kCount));
  const float shift = kLow == 0 ? -std::min(smallest, 0.0F) : 0;
  const float reach = kLow == 0 ? largest + shift : -peak(std::span(weights, kCount));
  if (reach == 0) return {0, shift};

  // Large weights matter more to a model than their squared error alone says.
  float squares = 0, total = 0, total_w = 0;
  for (int i = 0; i < kCount; ++i) squares += weights[i] * weights[i];
  const float typical = std::sqrt(squares / kCount);
  std::array<float, kCount> importance;
  for (int i = 0; i < kCount; ++i) {
    importance[i] = typical + std::abs(weights[i]);
    total += importance[i];
    total_w += importance[i] * weights[i];
  }

  Grid best;
  float best_gain = 0;
  for (int trial = -4; trial <= 4; ++trial) {
    const float to_level = (float(kLow == 0 ? kHigh : -kLow) + 0.25F * float(trial)) / reach;
    float total_l = 0, total_ll = 0, total_lw = 0;
#pragma omp simd reduction(+ : total_l, total_ll, total_lw)
    for (int i = 0; i < kCount; ++i) {
      const auto level = float(nearest((weights[i] + shift) * to_level, kLow, kHigh));
      total_l += importance[i] * level;
      total_ll += importance[i] * level * level;
      total_lw += importance[i] * level * weights[i];
    }
    Grid grid{total_lw * inverse(total_ll), 0};
    if (const float spread = total * total_ll - total_l * total_l; kLow == 0 && spread > 0) {
      const Grid shifted{(total * total_lw - total_l * total_w) / spread,
                         (total_l * total_lw - total_ll * total_w) / spread};
      if (shifted.minimum > 0) grid = shifted;
    }
    const float gain = grid.scale * total_lw - grid.minimum * total_w;  // the fall in squared error
    if (gain > best_gain) best_gain = gain, best = grid;
  }
  return best;
}

template <int kZero>
void quantise_centred(const float* weights, Block& block) {
  const Grid grid{store_half(block.scale, fit<32, -kZero, kZero - 1>(weights).scale)};
  for (int i = 0; i < 32; ++i) block.codes[i] = grid.level(weights[i], -kZero, kZero - 1) + kZero;
}

float nibble_error(Grid grid, const float* weights) {
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int i = 0; i < 32; ++i) {
    const float error = grid.scale * float(grid.level(weights[i], 0, 15)) - grid.minimum - weights[i];
    squares += error * error;
  }
  return squares;
}

}  // namespace

void quantise_q8_0(const float* weights, Block* block) {
  const Grid grid{store_half(block->scale, std::abs(peak({weights, 32})) / 127)};
  for (int i = 0; i < 32; ++i) block->codes[i] = grid.level(weights[i], -127, 127) + 128;
}

void quantise_q4_0(const float* weights, Block* block) { quantise_centred<8>(weights, *block); }
void quantise_q5_0(const float* weights, Block* block) { quantise_centred<16>(weights, *block); }

void quantise_q4_k(const float* weights, Block* blocks) {
  std::array<float, 8> scales, minimums;
  for (int b = 0; b < 8; ++b) {
    const Grid grid = fit<32, 0, 15>(weights + 32 * b);
    scales[b] = grid.scale, minimums[b] = grid.minimum;
  }
  const Grid of_scales{store_half(blocks->scale, peak(scales) / 63)},
      of_minimums{-store_half(blocks->offset, -peak(minimums) / 63)};
  for (int b = 0; b < 8; ++b) {
    // Rounding both to their nearest is often not the best of the four ways.
    int sub_scale = 0, sub_minimum = 0;
    float least = INFINITY;
    for (const float scale_shift : {-0.5F, 0.5F})
      for (const float minimum_shift : {-0.5F, 0.5F}) {
        const int scale = of_scales.level(scales[b] + scale_shift * of_scales.scale, 0, 63);
        const int minimum = of_minimums.level(minimums[b] + minimum_shift * of_minimums.scale, 0, 63);
        const float error = nibble_error({of_scales.scale * float(scale), of_minimums.scale * float(minimum)},
                                         weights + 32 * b);
        if (error < least) least = error, sub_scale = scale, sub_minimum = minimum;
      }
    blocks[b].sub_scale.fill(int8_t(sub_scale));
    blocks[b].sub_offset.fill(sub_minimum);
    const Grid grid{of_scales.scale * float(sub_scale), of_minimums.scale * float(sub_minimum)};
    for (int i = 0; i < 32; ++i) blocks[b].codes[i] = grid.level(weights[32 * b + i], 0, 15);
  }
}

void quantise_q6_k(const float* weights, Block* blocks) {
  std::array<float, 16> scales;
  for (int group = 0; group < 16; ++group) scales[group] = fit<16, -32, 31>(weights + 16 * group).scale;
  const Grid of_scales{store_half(blocks->scale, peak(scales) / -128)};
  for (int group = 0; group < 16; ++group) {
    const int sub_scale = of_scales.level(scales[group], -128, 127), b = group / 2;
    blocks[b].sub_scale[group % 2] = int8_t(sub_scale);
    const Grid grid{of_scales.scale * float(sub_scale)};
    for (int i = group % 2 * 16; i < group % 2 * 16 + 16; ++i)
      blocks[b].codes[i] = grid.level(weights[32 * b + i], -32, 31) + 32;
  }
}

}  // namespace plancha

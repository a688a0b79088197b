#include "checkpoint/quantise.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "base/error.h"
#include "base/half.h"

// Each pack_X writes one zeroed file block, laid out as format.cpp reads it.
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
float store_half(uint8_t* data, float value) {
  const uint16_t half = float_to_f16(value);
  std::memcpy(data, &half, sizeof half);
  return f16_to_float(half);
}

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

void pack_q8_0(const float* weights, uint8_t* data) {
  const Grid grid{store_half(data, std::abs(peak({weights, 32})) / 127)};
  for (int i = 0; i < 32; ++i) data[2 + i] = uint8_t(grid.level(weights[i], -127, 127));
}

// Q4_0 and Q5_0.
template <int kZero>
void pack_nibbles(const float* weights, uint8_t* data) {
  const Grid grid{store_half(data, fit<32, -kZero, kZero - 1>(weights).scale)};
  uint8_t* nibbles = data + (kZero == 16 ? 6 : 2);
  for (int i = 0; i < 32; ++i) {
    const int code = grid.level(weights[i], -kZero, kZero - 1) + kZero;
    nibbles[i % 16] |= (code & 15) << (i / 16 * 4);
    if (kZero == 16) data[2 + i / 8] |= code >> 4 << (i % 8);
  }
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

void pack_q4_k(const float* weights, uint8_t* data) {
  std::array<float, 8> scales, minimums;
  for (int b = 0; b < 8; ++b) {
    const Grid grid = fit<32, 0, 15>(weights + 32 * b);
    scales[b] = grid.scale, minimums[b] = grid.minimum;
  }
  const Grid of_scales{store_half(data, peak(scales) / 63)},
      of_minimums{store_half(data + 2, peak(minimums) / 63)};
  uint8_t* packed = data + 4;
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
    if (b < 4) {
      packed[b] = sub_scale, packed[b + 4] = sub_minimum;
    } else {
      packed[b + 4] = (sub_scale & 15) | (sub_minimum & 15) << 4;
      packed[b - 4] |= sub_scale >> 4 << 6, packed[b] |= sub_minimum >> 4 << 6;
    }
    const Grid grid{of_scales.scale * float(sub_scale), of_minimums.scale * float(sub_minimum)};
    for (int i = 0; i < 32; ++i)
      data[16 + b / 2 * 32 + i] |= grid.level(weights[32 * b + i], 0, 15) << (b % 2 * 4);
  }
}

void pack_q6_k(const float* weights, uint8_t* data) {
  std::array<float, 16> scales;
  for (int group = 0; group < 16; ++group) scales[group] = fit<16, -32, 31>(weights + 16 * group).scale;
  const Grid of_scales{store_half(data + 208, peak(scales) / -128)};
  for (int group = 0; group < 16; ++group) {
    const int sub_scale = of_scales.level(scales[group], -128, 127), b = group / 2;
    data[192 + group] = uint8_t(sub_scale);
    const Grid grid{of_scales.scale * float(sub_scale)};
    for (int i = group % 2 * 16; i < group % 2 * 16 + 16; ++i) {
      const int code = grid.level(weights[32 * b + i], -32, 31) + 32;
      data[b / 4 * 64 + b % 2 * 32 + i] |= (code & 15) << (b % 4 / 2 * 4);
      data[128 + b / 4 * 32 + i] |= code >> 4 << (b % 4 * 2);
    }
  }
}

template <auto kNarrow, auto kWiden>
bool store_halves(std::span<const float> weights, std::byte* data) {
  int overflows = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    const uint16_t stored = kNarrow(weights[i]);
    overflows += int(std::abs(kWiden(stored)) == INFINITY) - int(std::abs(weights[i]) == INFINITY);
    std::memcpy(data + i * sizeof stored, &stored, sizeof stored);
  }
  return overflows == 0;
}

bool all_below(std::span<const float> weights, float limit) {
  size_t below = 0;
  for (const float weight : weights) below += std::abs(weight) < limit;
  return below == weights.size();
}

}  // namespace

bool quantise(Format format, std::span<const float> weights, std::byte* data) {
  const auto pack_blocks = [&](void (*pack)(const float*, uint8_t*)) {
    const FormatInfo& layout = info(format);
    std::fill_n(data, stored_bytes(format, std::ssize(weights)), std::byte{});
    std::byte* to = data;
    for (size_t i = 0; i < weights.size(); i += layout.file_block_weights, to += layout.file_block_bytes)
      pack(&weights[i], reinterpret_cast<uint8_t*>(to));
    // Scales are f16, and none is far above its weights. Past 1e9 the search for them overflows too.
    if (all_below(weights, 1e4F)) return true;
    std::vector<float> read_back(weights.size());
    dequantise(format, data, read_back);
    return all_below(weights, 1e9F) && all_below(read_back, INFINITY);
  };
  // clang-format off
  switch (format) {
    case Format::kF32: std::ranges::copy(std::as_bytes(weights), data); return true;
    case Format::kF16: return store_halves<float_to_f16, f16_to_float>(weights, data);
    case Format::kBF16: return store_halves<float_to_bf16, bf16_to_float>(weights, data);
    case Format::kQ8_0: return pack_blocks(pack_q8_0);
    case Format::kQ4_0: return pack_blocks(pack_nibbles<8>);
    case Format::kQ5_0: return pack_blocks(pack_nibbles<16>);
    case Format::kQ4_K: return pack_blocks(pack_q4_k);
    case Format::kQ6_K: return pack_blocks(pack_q6_k);
    default: fail(ErrorKind::kUnsupported, "{} can be read but not written", info(format).name);
  }
  // clang-format on
}

}  // namespace plancha

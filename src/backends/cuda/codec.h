#pragma once

#include "backends/gpu/layout.h"

namespace plancha::cuda {

/// FormatInfo, as far as kernels need it.
struct Codec {
  uint8_t bits = 0, zero = 0;
  bool offset = false, two_level = false;
  bool split = false;  // a scale for each half of an item
  bool codebook = false, bfloat = false;
  Scaling scaling = Scaling::kHalf;
  uint8_t scale_items = 1;
  // These follow from the rest.
  Grid grid = {};
  uint8_t eight_bytes[gpu::kPlanes] = {};  // of eight items

  constexpr bool quantised() const { return bits <= 8; }
  constexpr bool is_float4() const { return scaling == Scaling::kPower || scaling == Scaling::kFloat8; }
  constexpr bool is_float8() const { return bits == 8 && scaling == Scaling::kFloat; }
  constexpr bool has_integer_levels() const { return quantised() && !is_float8(); }
  constexpr bool is_signed() const { return bits == 8 || (codebook && zero == 0); }
  /// Whether its codes can be used where they lie.
  constexpr bool is_nibble() const { return bits == 4 && !codebook; }
  constexpr int item_weights() const { return quantised() ? kBlockWeights : 8; }
  /// Those that share a number in the plane.
  constexpr int items(int plane) const {
    return plane == gpu::kSupers ? 8 : plane == gpu::kScales ? scale_items : 1;
  }
  /// Of one such number.
  constexpr int bytes(int plane) const {
    if (grid) return gpu::record_part(grid, plane);
    const int low = bits < 2 ? 4 : bits < 4 ? 8 : 16;
    if (plane <= gpu::kHigh) return plane == gpu::kLow ? low : item_weights() * bits / 8 - low;
    const int top = offset || scaling >= Scaling::kFloat ? 4 : scaling == Scaling::kPower ? 1 : 2;
    if (plane == gpu::kSupers) return two_level ? top : 0;
    return !quantised() ? 0 : !two_level ? top : offset || split ? 2 : 1;
  }
};

// clang-format off
constexpr Codec traits_of(Format format) {
  switch (format) {
    case Format::kF32:    return {32};
    case Format::kF16:    return {16};
    case Format::kBF16:   return {.bits = 16, .bfloat = true};
    case Format::kQ8_0:   return {8};
    case Format::kQ4_0:   return {4, 8};
    case Format::kQ4_1:   return {4, 0, true};
    case Format::kQ5_0:   return {5, 16};
    case Format::kQ5_1:   return {5, 0, true};
    case Format::kQ2_K:   return {2, 0, true, true, true};
    case Format::kQ3_K:   return {3, 4, false, true, true};
    case Format::kQ4_K:   return {4, 0, true, true};
    case Format::kQ5_K:   return {5, 0, true, true};
    case Format::kQ6_K:   return {6, 32, false, true, true};
    case Format::kIQ4_NL: return {.bits = 4, .codebook = true};
    case Format::kIQ4_XS: return {.bits = 4, .two_level = true, .codebook = true};
    case Format::kTQ2_0:  return {.bits = 2, .zero = 1, .scale_items = 4};
    case Format::kQ2_0:   return {.bits = 2, .zero = 1, .scale_items = 2};
    case Format::kQ1_0:   return {.bits = 1, .zero = 1, .scale_items = 4};
    case Format::kMXFP4:  return {.bits = 4, .codebook = true, .scaling = Scaling::kPower};
    case Format::kFP4:    return {4, 0, false, true, true, true, false, Scaling::kFloat8};
    case Format::kINT4:   return {.bits = 4, .offset = true, .scaling = Scaling::kZeroPoint, .scale_items = 4};
    case Format::kFP8:    return {.bits = 8, .scaling = Scaling::kFloat, .scale_items = 4};
    default: {
      const Grid grid = grid_of(format);
      return {3, uint8_t(gpu::zero_of(grid)), false, true, grid.sub_scales == 2, true};
    }
  }
}
// clang-format on
static_assert(kFormatCount == 30, "a new format needs its traits");

/// Kernels that know a format only as they run take this from their Matrix.
constexpr Codec codec_of(Format format) {
  Codec codec = traits_of(format);
  codec.grid = grid_of(format);
  for (int plane = 0; plane < gpu::kPlanes; ++plane)
    codec.eight_bytes[plane] = uint8_t(8 / codec.items(plane) * codec.bytes(plane));
  return codec;
}

/// Products have kernels of every size for these. The others make do with two, to spare the compiler.
constexpr bool has_every_tile(Format format) {
  return int(format) < kCommonFormatCount || format == Format::kMXFP4 || format >= Format::kINT4;
}

}  // namespace plancha::cuda

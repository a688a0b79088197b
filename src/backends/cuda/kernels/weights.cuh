#pragma once

#include "backends/cuda/kernels/common.cuh"

// The one decoder of the device layouts, which gpu/layout.h describes. Given a constant Codec, its branches
// fold away; loops that are not hot take one at run time.
namespace plancha::cuda {

/// FormatInfo, as far as kernels need it.
struct Codec {
  int bits, zero = 0;
  bool offset = false, two_level = false;
  bool split = false;  // a scale for each half of an item
  bool codebook = false, bfloat = false;

  constexpr bool quantised() const { return bits <= 8; }
  constexpr bool is_signed() const { return bits == 8 || codebook; }
  constexpr int item_weights() const { return quantised() ? kBlockWeights : 8; }
  /// Of an item; for kSupers, of eight.
  constexpr int bytes(int plane) const {
    const int low = bits < 4 ? 8 : 16;
    if (plane <= gpu::kHigh) return plane == gpu::kLow ? low : item_weights() * bits / 8 - low;
    if (plane == gpu::kSupers) return !two_level ? 0 : offset ? 4 : 2;
    return !quantised() ? 0 : two_level ? (offset || split ? 2 : 1) : offset ? 4 : 2;
  }
};

// clang-format off
constexpr Codec codec_of(Format format) {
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
    default:              return {.bits = 4, .two_level = true, .codebook = true};
  }
}
// clang-format on
static_assert(kFormatCount == 15, "a new format needs its Codec");

/// Calls `body` with the format as a constant. F32 is left out: Precision::kAuto never meets it.
template <int kFirst = int(Format::kF16), int kEnd = kFormatCount>
INLINE void with_format(Format format, const auto& body) {
  constexpr int kMiddle = (kFirst + kEnd) / 2;
  if constexpr (kFirst == kMiddle)
    body(std::integral_constant<Format, Format(kFirst)>());
  else if (int(format) < kMiddle)
    with_format<kFirst, kMiddle>(format, body);
  else
    with_format<kMiddle, kEnd>(format, body);
}

/// The matrix that a block works on.
INLINE const Matrix& matrix_of(const Matrices& all, int block) {
  return all.each[(all.count > 1 && block >= all.each[1].first_block) +
                  (all.count > 2 && block >= all.each[2].first_block)];
}

struct Item {
  uint4 low, high;
  uint32_t scales, super;
};

INLINE uint4 load_bytes(const char* plane, int bytes, uint32_t index) {
  if (bytes == 16) return at<uint4>(plane, index);
  if (bytes == 8) {
    const uint2 words = at<uint2>(plane, index);
    return {words.x, words.y};
  }
  if (bytes == 4) return {at<uint32_t>(plane, index)};
  if (bytes == 0) return {};
  uint32_t word = bytes == 2 ? at<uint16_t>(plane, index) : at<uint8_t>(plane, index);
  asm("" : "+r"(word));  // or two are packed into one register, which waits for both loads at once
  return {word};
}

INLINE Item load_item(Codec codec, const char* const (&planes)[gpu::kPlanes], uint32_t index,
                      uint32_t super) {
  const auto part = [&](int plane, uint32_t i) { return load_bytes(planes[plane], codec.bytes(plane), i); };
  return {part(gpu::kLow, index), part(gpu::kHigh, index), part(gpu::kScales, index).x,
          part(gpu::kSupers, super).x};
}

/// Within a group. Past the end of a row, it gives the row's last item.
INLINE int item_index(int row_items, int row, int item) {
  item = min(item, row_items - 1);
  return item / 4 * 32 + row * min(4, row_items - item / 4 * 4) + item % 4;
}

INLINE Item load_item(Codec codec, const Matrix& matrix, uint32_t group, int row, int item) {
  const uint32_t start = group * matrix.row_items;
  return load_item(codec, matrix.planes, start * 8 + item_index(matrix.row_items, row, item),
                   start + (min(item, matrix.row_items - 1) & ~7) + row);
}

INLINE uint32_t look_up(uint32_t codes) {
  constexpr auto kWords = __builtin_bit_cast(uint4, kIq4Codebook);
  const uint32_t nibbles = __byte_perm(codes | codes >> 4, 0, 0x4420);
  return __byte_perm(__byte_perm(kWords.x, kWords.y, nibbles & 0x7777),
                     __byte_perm(kWords.z, kWords.w, nibbles & 0x7777), 0x3210 | (nibbles & 0x8888) >> 1);
}

/// Weights 4i, 4i + 2, 4i + 1 and 4i + 3 as bytes: levels if the codec is signed, else codes.
INLINE uint32_t item_bytes(Codec codec, const Item& item, int i) {
  if (codec.bits == 8) return element(i < 4 ? item.low : item.high, i % 4);
  const uint32_t low = codec.bits < 4 ? element(item.low, i / 4) >> i % 4 * 2 & 0x03030303
                                      : element(item.low, i % 4) >> i / 4 * 4 & 0x0f0f0f0f;
  if (codec.codebook) return look_up(low);
  if (codec.bytes(gpu::kHigh) == 0) return low;
  const bool two = codec.bits == 6;
  const uint32_t word = element(item.high, two ? i / 4 : 0);
  const int from = two ? i % 4 * 2 : i, to = codec.bits == 3 ? 2 : 4;
  return low |
         ((from < to ? word << (to - from) : word >> (from - to)) & (two ? 0x03030303 : 0x01010101) << to);
}

/// For one half of an item: weight = x * level + y, where y counts only with an offset.
INLINE float2 item_scale(Codec codec, const Item& item, int half_index) {
  if (!codec.two_level) return from_halves(item.scales);
  const float2 super = from_halves(item.super);
  const uint32_t word = item.scales >> (codec.split ? 8 * half_index : 0);
  if (!codec.offset) return {super.x * float(int8_t(word)), 0};
  // A small integer in the last places of 2^23 is that float plus the integer: cheaper than a conversion.
  const auto field = [](uint32_t bits) { return __uint_as_float(bits | 0x4b000000) - 0x800000; };
  if (codec.split) return {super.x * field(word & 15), super.y * field(word >> 4 & 15)};
  return {super.x * field(word & 255), super.y * field(word >> 8)};
}

/// Weights 4i to 4i + 3.
INLINE float4 item_floats(Codec codec, const Item& item, int i) {
  if (codec.bits == 32) return as<float4>(i == 0 ? item.low : item.high);
  if (codec.bits == 16) {
    const uint2 words = i == 0 ? uint2{item.low.x, item.low.y} : uint2{item.low.z, item.low.w};
    if (!codec.bfloat) return from_halves(words);
    return as<float4>(uint4{words.x << 16, words.x & 0xffff0000, words.y << 16, words.y & 0xffff0000});
  }
  const uint32_t bytes = item_bytes(codec, item, i);
  const auto level = [&](int shift) { return float(int8_t(bytes >> shift) - codec.zero); };
  const float2 scale = item_scale(codec, item, i / 4);
  return float4{level(0), level(16), level(8), level(24)} * scale.x + (codec.offset ? scale.y : 0);
}

/// Weights 8i to 8i + 7 as f16.
INLINE uint4 item_halves(Codec codec, const Item& item, int i) {
  if (codec.bits == 16 && !codec.bfloat) return item.low;
  if (!codec.quantised()) return to_halves(item_floats(codec, item, 0), item_floats(codec, item, 1));
  const float2 scale = item_scale(codec, item, i / 2);
  const half2 factor = __float2half2_rn(scale.x), offset = __float2half2_rn(scale.y);
  // A code in the last places of 1024 is that number plus the code; so is one four places up in 64.
  const bool is_nibble = codec.bits == 4 && !codec.codebook, is_up = is_nibble && i >= 2;
  const uint32_t base = is_up ? 0x54005400 : 0x64006400;
  const half2 zero = as<half2>(base + (is_up ? 0x100010 : 0x10001) * (codec.is_signed() ? 128 : codec.zero));
  const auto pair = [&](int j) {
    uint32_t codes;
    if (is_nibble)
      asm("lop3.b32 %0, %1, %2, %3, 0xea;"  // a & b | c
          : "=r"(codes)
          : "r"(element(item.low, i % 2 * 2 + j / 2) >> j % 2 * 8), "r"(is_up ? 0xf000f0 : 0xf000f),
            "r"(base));
    else
      codes = __byte_perm(item_bytes(codec, item, 2 * i + j / 2) ^ (codec.is_signed() ? 0x80808080 : 0), 0x64,
                          j % 2 ? 0x4341 : 0x4240);
    const half2 levels = as<half2>(codes) - zero;
    return as<uint32_t>(codec.offset ? __hfma2(levels, factor, offset) : levels * factor);
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}

}  // namespace plancha::cuda

#pragma once

#include <span>

#include "backends/cuda/kernels/common.cuh"

// The one decoder of the device layouts, which gpu/layout.h describes. The format comes as a type, so that
// each loop is compiled without branches.
namespace plancha::cuda {

template <Format kFormat>
struct Fixed {
  static constexpr Format value = kFormat;
};

constexpr bool has_every_tile(const Matrices& all) {
  for (int i = 0; i < all.count; ++i)
    if (!has_every_tile(all.each[i].format)) return false;
  return true;
}

/// Calls `body` with the format as a Fixed. By default F32 is left out: Precision::kAuto never meets it.
template <bool kEveryTile = false, int kFirst = int(Format::kF16), int kEnd = kFormatCount>
INLINE void with_format(Format format, const auto& body) {
  constexpr int kMiddle = (kFirst + kEnd) / 2;
  if constexpr (kFirst == kMiddle) {
    if constexpr (!kEveryTile || has_every_tile(Format(kFirst))) body(Fixed<Format(kFirst)>());
  } else if (int(format) < kMiddle) {
    with_format<kEveryTile, kFirst, kMiddle>(format, body);
  } else {
    with_format<kEveryTile, kMiddle, kEnd>(format, body);
  }
}

/// The matrix that a block works on.
INLINE const Matrix& matrix_of(const Matrices& all, int block) {
  return all.each[(all.count > 1 && block >= all.each[1].first_block) +
                  (all.count > 2 && block >= all.each[2].first_block)];
}

/// The most that any of them needs of shared memory for a grid's points.
inline int table_bytes(std::span<const Matrix> matrices) {
  int bytes = 0;
  for (const Matrix& matrix : matrices) bytes = std::max(bytes, matrix.codec.grid.table_bytes());
  return bytes;
}

inline int table_bytes(const Matrices& all) { return table_bytes(std::span(all.each, all.count)); }

/// The whole block calls this, and a barrier must follow.
INLINE void stage_table(const Matrix& matrix, void* shared) {
#pragma unroll 1
  for (int i = threadIdx.x; i < matrix.codec.grid.table_bytes() / 16; i += blockDim.x)
    at<uint4>(shared, i) = at<uint4>(matrix.points, i);
}

struct Item {
  uint4 low, high;
  uint32_t scales, super;
  const uint32_t* points;
};

template <int kBytes>
INLINE uint4 load_bytes(const char* plane, uint32_t index) {
  if constexpr (kBytes == 16) {
    return at<uint4>(plane, index);
  } else if constexpr (kBytes == 8) {
    const uint2 words = at<uint2>(plane, index);
    return {words.x, words.y};
  } else if constexpr (kBytes == 4) {
    return {at<uint32_t>(plane, index)};
  } else if constexpr (kBytes == 0) {
    return {};
  } else {
    uint32_t word = at<std::conditional_t<kBytes == 2, uint16_t, uint8_t>>(plane, index);
    asm("" : "+r"(word));  // or two are packed into one register, which waits for both loads at once
    return {word};
  }
}

/// `points` are the matrix's, or their copy in shared memory.
template <Format kFormat>
INLINE Item load_item(Fixed<kFormat>, const char* const (&planes)[gpu::kPlanes], uint32_t index,
                      uint32_t super, const uint32_t* points) {
  constexpr Codec kCodec = codec_of(kFormat);
  return {load_bytes<kCodec.bytes(gpu::kLow)>(planes[gpu::kLow], index),
          load_bytes<kCodec.bytes(gpu::kHigh)>(planes[gpu::kHigh], index),
          load_bytes<kCodec.bytes(gpu::kScales)>(planes[gpu::kScales], index / kCodec.scale_items).x,
          load_bytes<kCodec.bytes(gpu::kSupers)>(planes[gpu::kSupers], super).x, points};
}

/// Within a group. Past the end of a row, it gives the row's last item.
INLINE int item_index(int row_items, int row, int item) {
  item = min(item, row_items - 1);
  return item / 4 * 32 + row * min(4, row_items - item / 4 * 4) + item % 4;
}

template <Format kFormat>
INLINE Item load_item(Fixed<kFormat> format, const Matrix& matrix, uint32_t group, int row, int item,
                      const uint32_t* points) {
  const uint32_t start = group * matrix.row_items;
  return load_item(format, matrix.planes, start * 8 + item_index(matrix.row_items, row, item),
                   start + (min(item, matrix.row_items - 1) & ~7) + row, points);
}

/// Unlike __byte_perm(), it spreads a byte's sign if its selector's top bit is set.
INLINE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  asm("prmt.b32 %0, %1, %2, %0;" : "+r"(selectors) : "r"(low), "r"(high));
  return selectors;
}

/// The same from a constant. Blocks are one thread high: unless half of the table is hidden so, the compiler
/// moves it to a new register for each use.
INLINE uint32_t pick_levels(uint32_t low, uint32_t high, uint32_t selectors) {
  return pick_bytes(low + threadIdx.y, high, selectors);
}

/// Nibble `h` of each byte, looked up in sixteen bytes, or only its low bits in the first eight.
template <bool kSixteen>
INLINE uint32_t look_up(uint4 table, uint32_t word, int h) {
  const uint32_t low = word & 0x77777777, sides = (word >> 1 & 0x44444444) | 0x32103210;
  const auto four = [&](int shift) {
    const uint32_t first = pick_levels(table.x, table.y, low >> shift);
    if constexpr (!kSixteen) return first;
    return pick_bytes(first, pick_levels(table.z, table.w, low >> shift), sides >> shift);
  };
  return __byte_perm(four(0), four(16), h == 0 ? 0x6420 : 0x7531);
}

/// Bytes `j` and `j + 2`, which are E4M3 floats, as f16 over 256.
INLINE half2 float8_pair(uint32_t bytes, int j) {
  return as<half2>(pick_bytes(bytes, 0, j == 0 ? 0xa280 : 0xb391) << 7 & 0xbf80bf80);
}

/// A grid's record from a bit on, as far as that word reaches or `bits` need.
template <Format kFormat>
INLINE uint32_t record_bits(Fixed<kFormat>, const Item& item, int start, int bits) {
  constexpr int kLow = codec_of(kFormat).bytes(gpu::kLow), kHigh = codec_of(kFormat).bytes(gpu::kHigh);
  const uint32_t next = kHigh == 4 ? item.high.x : item.high.x | item.scales << (kHigh == 2 ? 16 : 0);
  const uint4 words = {item.low.x, kLow == 8 ? item.low.y : next, next, item.scales};
  const uint32_t first = element(words, start / 32);
  return start % 32 + bits > 32 ? __funnelshift_r(first, element(words, start / 32 + 1), start % 32)
                                : first >> start % 32;
}

// gpu/layout.cpp describes the points. No level is 0, so adding 1 to its complement never carries.
template <Format kFormat>
INLINE uint32_t grid_bytes(Fixed<kFormat> format, const Item& item, int i) {
  constexpr Grid kGrid = grid_of(kFormat);
  constexpr int kBits = kGrid.index_bits, kSignBits = kGrid.sign_bits;
  const uint32_t index = record_bits(format, item, (kGrid.point_weights == 4 ? i : i / 2) * kBits, kBits);
  const uint32_t point = item.points[index % (1 << kBits)];
  if constexpr (kSignBits == 0) {
    return point;
  } else {
    uint32_t signs = record_bits(format, item, kGrid.signs_start(), kSignBits);
    if constexpr (kGrid.shifts()) {
      return (point >> i % 2 * 2 & 0x18181818) | (~signs >> i / 2 % kSignBits & 1) * 0x02020202;
    } else {
      if constexpr (kSignBits == 28) {
        uint32_t parity = signs ^ signs << 16;
        parity ^= parity << 8;
        signs ^= (parity ^ parity << 4) & 0xf0000000;
      }
      signs = signs >> (i / 2 + i % 2 * 4) & 0x01010101;
      if constexpr (kGrid.point_weights == 4) return (point ^ signs * 255) + signs;
      return ((point >> i % 2 * 2 & 0x33333333) ^ (signs * 239 + 0x08080808)) + signs;
    }
  }
}

/// Weights 4i, 4i + 2, 4i + 1 and 4i + 3 as bytes: levels if the codec is signed, else codes.
template <Format kFormat>
INLINE uint32_t item_bytes(Fixed<kFormat> format, const Item& item, int i) {
  constexpr Codec kCodec = codec_of(kFormat);
  constexpr int kBits = kCodec.bits;
  if constexpr (bool(kCodec.grid)) {
    return grid_bytes(format, item, i);
  } else if constexpr (kCodec.codebook) {
    constexpr auto kLevels = __builtin_bit_cast(uint4, kCodec.is_float4() ? kFp4Codebook : kIq4Codebook);
    return look_up<true>(kLevels, element(item.low, i / 2), i % 2);
  } else if constexpr (kBits == 8) {
    return element(i < 4 ? item.low : item.high, i % 4);
  } else if constexpr (kBits == 1) {
    return (i == 0 ? item.low.x << 1 : item.low.x >> (i - 1)) & 0x02020202;
  } else {
    const uint32_t low = kBits < 4 ? element(item.low, i / 4) >> i % 4 * 2 & 0x03030303
                                   : element(item.low, i % 4) >> i / 4 * 4 & 0x0f0f0f0f;
    if constexpr (kCodec.bytes(gpu::kHigh) == 0) return low;
    constexpr bool kTwo = kBits == 6;
    const uint32_t word = element(item.high, kTwo ? i / 4 : 0);
    const int from = kTwo ? i % 4 * 2 : i, to = kBits == 3 ? 2 : 4;
    return low |
           ((from < to ? word << (to - from) : word >> (from - to)) & (kTwo ? 0x03030303 : 0x01010101) << to);
  }
}

/// For one half of an item: weight = x * level + y, where y counts only with an offset.
template <Format kFormat>
INLINE float2 item_scale(Fixed<kFormat> format, const Item& item, int half_index) {
  constexpr Codec kCodec = codec_of(kFormat);
  // A small integer in the last places of 2^23 is that float plus the integer: cheaper than a conversion.
  const auto field = [](uint32_t bits) { return __uint_as_float(bits | 0x4b000000) - 0x800000; };
  const float2 top = from_halves(kCodec.two_level ? item.super : item.scales);
  const uint32_t word = item.scales >> (kCodec.split ? 8 * half_index : 0);
  if constexpr (bool(kCodec.grid)) {
    constexpr int kBits = kCodec.grid.sub_scale_bits, kStart = kCodec.grid.sub_scale_start(0);
    constexpr float kUnit = kCodec.grid.unit();
    const uint32_t stored =
        record_bits(format, item, kStart + (kCodec.split ? half_index * kBits : 0), kBits);
    return {top.x * fmaf(field(stored % (1 << kBits)), 2 * kUnit, kUnit), 0};
  } else if constexpr (kCodec.scaling == Scaling::kPower) {
    return {__uint_as_float((max(word, 1U) - 1) << 23), 0};  // subnormals read as 0
  } else if constexpr (kCodec.scaling == Scaling::kFloat) {
    return {__uint_as_float(word), 0};
  } else if constexpr (kCodec.scaling == Scaling::kFloat8) {
    return {__uint_as_float(item.super) * 256 * __low2float(float8_pair(item.scales, half_index)), 0};
  } else if constexpr (kCodec.scaling == Scaling::kZeroPoint) {
    return {top.x, top.x * top.y};
  } else if constexpr (!kCodec.two_level) {
    return top;
  } else if constexpr (!kCodec.offset) {
    return {top.x * float(int8_t(word)), 0};
  } else if constexpr (kCodec.split) {
    return {top.x * field(word & 15), top.y * field(word >> 4 & 15)};
  } else {
    return {top.x * field(word & 255), top.y * field(word >> 8)};
  }
}

/// Weights 4i to 4i + 3 of FP8, in units of 256 scales.
template <Format kFormat>
INLINE uint2 float8_halves(Fixed<kFormat> format, const Item& item, int i) {
  const uint32_t bytes = item_bytes(format, item, i);
  return {as<uint32_t>(float8_pair(bytes, 0)), as<uint32_t>(float8_pair(bytes, 1))};
}

/// Weights 4i to 4i + 3.
template <Format kFormat>
INLINE float4 item_floats(Fixed<kFormat> format, const Item& item, int i) {
  constexpr Codec kCodec = codec_of(kFormat);
  if constexpr (kCodec.bits == 32) {
    return as<float4>(i == 0 ? item.low : item.high);
  } else if constexpr (kCodec.bits == 16) {
    const uint2 words = i == 0 ? uint2{item.low.x, item.low.y} : uint2{item.low.z, item.low.w};
    if constexpr (!kCodec.bfloat) return from_halves(words);
    return as<float4>(uint4{words.x << 16, words.x & 0xffff0000, words.y << 16, words.y & 0xffff0000});
  } else if constexpr (kCodec.is_float8()) {
    return from_halves(float8_halves(format, item, i)) * (256 * item_scale(format, item, 0).x);
  } else {
    constexpr int kZero = kCodec.zero;
    const uint32_t bytes = item_bytes(format, item, i);
    const auto level = [&](int shift) { return float(int8_t(bytes >> shift) - kZero); };
    const float2 scale = item_scale(format, item, i / 4);
    return float4{level(0), level(16), level(8), level(24)} * scale.x + (kCodec.offset ? scale.y : 0);
  }
}

/// The same from any matrix, where speed matters less than the size of the code.
inline __device__ __noinline__ float4 load_floats(Matrix matrix, int group, int row, int item, int i) {
  float4 weights;
  with_format<false, 0>(matrix.format, [&](auto format) {
    weights = item_floats(format, load_item(format, matrix, group, row, item, matrix.points), i);
  });
  return weights;
}

/// The levels of weights 4i to 4i + 3 as f16.
template <Format kFormat>
INLINE uint2 level_halves(Fixed<kFormat> format, const Item& item, int i) {
  constexpr Codec kCodec = codec_of(kFormat);
  if constexpr (kCodec.is_float8()) {
    return float8_halves(format, item, i);
  } else if constexpr (kCodec.is_float4()) {
    // These levels need only an f16's upper byte.
    const uint32_t word = element(item.low, i / 2);
    const uint32_t bytes =
        look_up<false>({0x42403c00, 0x4a484644}, word, i % 2) | (word << (i % 2 == 0 ? 4 : 0) & 0x80808080);
    return {__byte_perm(bytes, 0, 0x2404), bytes & 0xff00ff00};
  } else {
    // A code in the last places of 1024 is that number plus the code; so is one four places up in 64.
    constexpr int kZero = kCodec.is_signed() ? 128 : kCodec.zero;
    constexpr bool kNibble = kCodec.is_nibble();
    const bool is_up = kNibble && i >= 4;
    const uint32_t base = is_up ? 0x54005400 : 0x64006400;
    const half2 zero = as<half2>(base + (is_up ? 0x100010 : 0x10001) * kZero);
    uint32_t codes[2];
    if constexpr (kNibble) {
      UNROLLED (j, 2)
        asm("lop3.b32 %0, %1, %2, %3, 0xea;"  // a & b | c
            : "=r"(codes[j])
            : "r"(element(item.low, i % 4) >> j * 8), "r"(is_up ? 0xf000f0 : 0xf000f), "r"(base));
    } else {
      const uint32_t bytes = item_bytes(format, item, i) ^ (kZero == 128 ? 0x80808080 : 0);
      codes[0] = __byte_perm(bytes, 0x64, 0x4240), codes[1] = __byte_perm(bytes, 0x64, 0x4341);
    }
    return {as<uint32_t>(as<half2>(codes[0]) - zero), as<uint32_t>(as<half2>(codes[1]) - zero)};
  }
}

/// Weights 8i to 8i + 7 as f16.
template <Format kFormat>
INLINE uint4 item_halves(Fixed<kFormat> format, const Item& item, int i) {
  constexpr Codec kCodec = codec_of(kFormat);
  if constexpr (kFormat == Format::kF16) {
    return item.low;
  } else if constexpr (!kCodec.quantised()) {
    return to_halves(item_floats(format, item, 0), item_floats(format, item, 1));
  } else {
    constexpr bool kOffset = kCodec.offset;
    constexpr float kUnit = kCodec.is_float8() ? 256 : 1;
    const float2 scale = item_scale(format, item, i / 2);
    const half2 factor = __float2half2_rn(kUnit * scale.x), offset = __float2half2_rn(scale.y);
    const auto scaled = [&](uint32_t levels) {
      if constexpr (kOffset) return as<uint32_t>(__hfma2(as<half2>(levels), factor, offset));
      return as<uint32_t>(as<half2>(levels) * factor);
    };
    const uint2 first = level_halves(format, item, 2 * i), second = level_halves(format, item, 2 * i + 1);
    return {scaled(first.x), scaled(first.y), scaled(second.x), scaled(second.y)};
  }
}

}  // namespace plancha::cuda

#pragma once

#include <bit>

#include "checkpoint/blocks.h"
#include "checkpoint/grids.h"

// The bytes of the IQ formats of up to three bits, in which an index picks the levels of four or eight
// weights from a grid. Unpacked, each weight has a code of its own.
namespace plancha::blocks {

// A code's top bit is its sign. Levels are multiplied up to whole numbers, and the scale divided.
inline constexpr Codebook kIq3SCodebook = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};
inline constexpr Codebook kIq3XxsCodebook = {2,  6,  10,  14,  18,  22,  26,  31,
                                             -2, -6, -10, -14, -18, -22, -26, -31};
inline constexpr Codebook kIq2Codebook = {8, 25, 43, 0, -8, -25, -43};
// -1, 0 and 1 in eighths, shifted up by one, and then down.
inline constexpr Codebook kIq1Codebook = {-7, 1, 9, 0, -9, -1, 7};

// Each point's digits, one in each byte of a word.
template <class Word, const std::string_view& kPoints>
constexpr auto kGrid = [] {
  constexpr int kHalf = sizeof(Word) / 2, kBase = kHalf == 2 ? 8 : 3;
  std::array<Word, kPoints.size() / 2> grid{};
  for (size_t at = 0; at < kPoints.size(); ++at)
    for (int i = 0, number = kPoints[at] - '('; i < kHalf; ++i, number /= kBase)
      grid[at / 2] |= Word(number % kBase) << 8 * (at % 2 * kHalf + i);
  return grid;
}();

constexpr uint64_t kOnes = 0x0101010101010101;

// Weights 8i to 8i + 7. Each bit of `signs` becomes bit `top` of a code.
inline void set_eight(Block& block, int i, uint64_t digits, uint8_t signs = 0, int top = 2) {
  digits |= (((signs * kOnes & 0x8040201008040201) + 0x7f * kOnes) >> 7 & kOnes) << top;
  std::memcpy(&block.codes[8 * i], &digits, 8);
}

// Seven signs, and an eighth that makes the negative ones even.
inline uint8_t even_signs(uint32_t bits) { return (bits & 127) | std::popcount(bits & 127) << 7; }

// A sub-scale of n in the file stands for 2n + 1.
inline void set_odd_scales(Block& block, float scale, uint32_t first, uint32_t second) {
  block.float_scale = scale;
  block.sub_scale = {int8_t(2 * first + 1), int8_t(2 * second + 1)};
}

inline float half_at(Data data) { return f16_to_float(load<uint16_t>(data)); }

// scale 2, indexes 64, their ninth bits 8, signs 32, 4-bit sub-scales 4
inline void unpack_iq3_s(Data data, Block* blocks) {
  for (int b = 0; b < 8; ++b) {
    const int sub_scale = data[106 + b / 2] >> (b % 2 * 4) & 15;
    set_odd_scales(blocks[b], half_at(data), sub_scale, sub_scale);
    const auto point = [&](int i) -> uint64_t {
      return kGrid<uint32_t, kIq3SPoints>[data[2 + 8 * b + i] | (data[66 + b] >> i & 1) << 8];
    };
    for (int i = 0; i < 4; ++i)
      set_eight(blocks[b], i, point(2 * i) | point(2 * i + 1) << 32, data[74 + 4 * b + i], 3);
  }
}

// scale 2, indexes 64, then for each Block four sevens of signs and a 4-bit sub-scale 32
inline void unpack_iq3_xxs(Data data, Block* blocks) {
  for (int b = 0; b < 8; ++b) {
    const auto word = load<uint32_t>(data + 66 + 4 * b);
    set_odd_scales(blocks[b], half_at(data) / 2, word >> 28, word >> 28);
    const auto point = [&](int i) -> uint64_t { return kGrid<uint32_t, kIq3XxsPoints>[data[2 + 8 * b + i]]; };
    for (int i = 0; i < 4; ++i)
      set_eight(blocks[b], i, point(2 * i) | point(2 * i + 1) << 32, even_signs(word >> 7 * i), 3);
  }
}

// scale 2, indexes 32, signs 32, the indexes' top two bits 8, 4-bit sub-scales 8
inline void unpack_iq2_s(Data data, Block* blocks) {
  for (int b = 0; b < 8; ++b) {
    set_odd_scales(blocks[b], half_at(data) / 8, data[74 + b] & 15, data[74 + b] >> 4);
    for (int i = 0; i < 4; ++i) {
      const int index = data[2 + 4 * b + i] | (data[66 + b] >> 2 * i & 3) << 8;
      set_eight(blocks[b], i, kGrid<uint64_t, kIq2SPoints>[index], data[34 + 4 * b + i]);
    }
  }
}

// scale 2, 9-bit indexes each with seven signs 64, 4-bit sub-scales 8
inline void unpack_iq2_xs(Data data, Block* blocks) {
  for (int b = 0; b < 8; ++b) {
    set_odd_scales(blocks[b], half_at(data) / 8, data[66 + b] & 15, data[66 + b] >> 4);
    for (int i = 0; i < 4; ++i) {
      const auto word = load<uint16_t>(data + 2 + 8 * b + 2 * i);
      set_eight(blocks[b], i, kGrid<uint64_t, kIq2XsPoints>[word & 511], even_signs(word >> 9));
    }
  }
}

// scale 2, then for each Block four indexes, four sevens of signs and a 4-bit sub-scale 64
inline void unpack_iq2_xxs(Data data, Block* blocks) {
  for (int b = 0; b < 8; ++b) {
    const auto word = load<uint32_t>(data + 6 + 8 * b);
    set_odd_scales(blocks[b], half_at(data) / 8, word >> 28, word >> 28);
    for (int i = 0; i < 4; ++i)
      set_eight(blocks[b], i, kGrid<uint64_t, kIq2XxsPoints>[data[2 + 8 * b + i]], even_signs(word >> 7 * i));
  }
}

// scale 2, indexes 32, then for each Block their top three bits, a 3-bit sub-scale and a shift 16
inline void unpack_iq1_s(Data data, Block* blocks) {
  for (int b = 0; b < 8; ++b) {
    const auto word = load<uint16_t>(data + 34 + 2 * b);
    // The levels shifted down mirror those shifted up, so a negative sub-scale spares a bit a weight.
    const bool down = word >> 15;
    const int sub_scale = 2 * (word >> 12 & 7) + 1;
    set_scales(blocks[b], 0, 0, down ? -sub_scale : sub_scale);
    blocks[b].float_scale = half_at(data) / 8;
    for (int i = 0; i < 4; ++i) {
      const uint64_t digits = kGrid<uint64_t, kIq1SPoints>[data[2 + 4 * b + i] | (word >> 3 * i & 7) << 8];
      set_eight(blocks[b], i, down ? 2 * kOnes - digits : digits);
    }
  }
}

// indexes 32, for each its top three bits and a shift 16, then four words of four 3-bit sub-scales and a
// nibble of the scale 8
inline void unpack_iq1_m(Data data, Block* blocks) {
  uint16_t scale = 0;
  for (int i = 0; i < 4; ++i) scale |= data[49 + 2 * i] >> 4 << 4 * i;
  for (int b = 0; b < 8; ++b) {
    const int sub_scales = load<uint16_t>(data + 48 + b / 2 * 2) >> (b % 2 * 6);
    set_odd_scales(blocks[b], f16_to_float(scale) / 8, sub_scales & 7, sub_scales >> 3 & 7);
    for (int i = 0; i < 4; ++i) {
      const int nibble = data[32 + 2 * b + i / 2] >> (i % 2 * 4);
      set_eight(blocks[b], i, kGrid<uint64_t, kIq1SPoints>[data[4 * b + i] | (nibble & 7) << 8],
                nibble & 8 ? 255 : 0);
    }
  }
}

}  // namespace plancha::blocks

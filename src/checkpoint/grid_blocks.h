#pragma once

#include <bit>

#include "checkpoint/blocks.h"
#include "checkpoint/grid.h"
#include "checkpoint/grids.h"

// The bytes of the grid formats, for format.cpp. Each read_X takes Block `b` of a file block, whose fields
// are listed above it with their sizes in bytes.
namespace plancha::blocks {

// A code's top bit is its sign. Levels are multiplied up to whole numbers, and the scale divided.
inline constexpr Codebook kIq3SCodebook = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};
inline constexpr Codebook kIq3XxsCodebook = {2,  6,  10,  14,  18,  22,  26,  31,
                                             -2, -6, -10, -14, -18, -22, -26, -31};
inline constexpr Codebook kIq2Codebook = {8, 25, 43, 0, -8, -25, -43};
// -1, 0 and 1 in eighths, shifted up by one, and then down.
inline constexpr Codebook kIq1Codebook = {-7, 1, 9, 0, -9, -1, 7};

/// A Record's fields, with all of its signs.
struct GridBlock {
  uint16_t scale;
  std::array<uint32_t, 2> sub_scales;
  uint32_t signs;
  std::array<uint32_t, 8> indexes;
};

template <int kPointWeights, const std::string_view& kText>
constexpr auto kPoints = [] {
  constexpr size_t kHalf = kPointWeights / 2, kBase = kHalf == 2 ? 8 : 3;
  std::array<uint32_t, kText.size() / 2> points{};
  for (size_t at = 0; at < kText.size(); ++at) {
    for (size_t i = 0, number = kText[at] - '('; i < kHalf; ++i, number /= kBase) {
      const size_t digit = at % 2 * kHalf + i;
      points[at / 2] |= number % kBase << (digit % 4 * 8 + digit / 4 * 4);
    }
  }
  return points;
}();

// An index's four digits in base 3.
constexpr auto kTernaryPoints = [] {
  std::array<uint32_t, 128> points{};
  for (int i = 0; i < 81; ++i) points[i] = i % 3 | i / 3 % 3 << 8 | i / 9 % 3 << 16 | i / 27 << 24;
  return points;
}();

// The signs of weights 8i to 8i + 7, in their places.
inline uint32_t eight_signs(uint32_t bits, int i) {
  const auto spread = [](uint32_t four) { return (four & 15) * 0x204081 & 0x01010101; };
  return (spread(bits) | spread(bits >> 4) << 4) << i;
}

// Seven signs, and an eighth that makes the negative ones even.
inline uint32_t seven_signs(uint32_t bits, int i) {
  return eight_signs((bits & 127) | std::popcount(bits & 127) << 7, i);
}

// scale 2, indexes 64, their ninth bits 8, signs 32, 4-bit sub-scales 4
inline GridBlock read_iq3_s(Data data, int b) {
  GridBlock block{load<uint16_t>(data), {data[106 + b / 2] >> (b % 2 * 4) & 15U}};
  for (int i = 0; i < 8; ++i) block.indexes[i] = data[2 + 8 * b + i] | (data[66 + b] >> i & 1) << 8;
  for (int i = 0; i < 4; ++i) block.signs |= eight_signs(data[74 + 4 * b + i], i);
  return block;
}

// scale 2, indexes 64, then for each Block four sevens of signs and a 4-bit sub-scale 32
inline GridBlock read_iq3_xxs(Data data, int b) {
  const auto word = load<uint32_t>(data + 66 + 4 * b);
  GridBlock block{load<uint16_t>(data), {word >> 28}};
  for (int i = 0; i < 8; ++i) block.indexes[i] = data[2 + 8 * b + i];
  for (int i = 0; i < 4; ++i) block.signs |= seven_signs(word >> 7 * i, i);
  return block;
}

// scale 2, indexes 32, signs 32, the indexes' top two bits 8, 4-bit sub-scales 8
inline GridBlock read_iq2_s(Data data, int b) {
  GridBlock block{load<uint16_t>(data), {data[74 + b] % 16U, data[74 + b] / 16U}};
  for (int i = 0; i < 4; ++i) {
    block.indexes[i] = data[2 + 4 * b + i] | (data[66 + b] >> 2 * i & 3) << 8;
    block.signs |= eight_signs(data[34 + 4 * b + i], i);
  }
  return block;
}

// scale 2, 9-bit indexes each with seven signs 64, 4-bit sub-scales 8
inline GridBlock read_iq2_xs(Data data, int b) {
  GridBlock block{load<uint16_t>(data), {data[66 + b] % 16U, data[66 + b] / 16U}};
  for (int i = 0; i < 4; ++i) {
    const auto word = load<uint16_t>(data + 2 + 8 * b + 2 * i);
    block.indexes[i] = word & 511;
    block.signs |= seven_signs(word >> 9, i);
  }
  return block;
}

// scale 2, then for each Block four indexes, four sevens of signs and a 4-bit sub-scale 64
inline GridBlock read_iq2_xxs(Data data, int b) {
  const auto word = load<uint32_t>(data + 6 + 8 * b);
  GridBlock block{load<uint16_t>(data), {word >> 28}};
  for (int i = 0; i < 4; ++i) {
    block.indexes[i] = data[2 + 8 * b + i];
    block.signs |= seven_signs(word >> 7 * i, i);
  }
  return block;
}

// scale 2, indexes 32, then for each Block their top three bits, a 3-bit sub-scale and a shift 16
inline GridBlock read_iq1_s(Data data, int b) {
  const uint32_t word = load<uint16_t>(data + 34 + 2 * b);
  GridBlock block{load<uint16_t>(data), {word >> 12 & 7}, word >> 15};
  for (int i = 0; i < 4; ++i) block.indexes[i] = data[2 + 4 * b + i] | (word >> 3 * i & 7) << 8;
  return block;
}

// indexes 32, for each its top three bits and a shift 16, then four words of four 3-bit sub-scales and a
// nibble of the scale 8
inline GridBlock read_iq1_m(Data data, int b) {
  const uint32_t sub_scales = load<uint16_t>(data + 48 + b / 2 * 2) >> (b % 2 * 6);
  GridBlock block{0, {sub_scales & 7, sub_scales >> 3 & 7}};
  for (int i = 0; i < 4; ++i) {
    const int nibble = data[32 + 2 * b + i / 2] >> (i % 2 * 4);
    block.scale |= data[49 + 2 * i] >> 4 << 4 * i;
    block.indexes[i] = data[4 * b + i] | (nibble & 7) << 8;
    block.signs |= (nibble >> 3 & 1) << i;
  }
  return block;
}

// runs of 32, 16 and 4 bytes, each byte a fraction of five ternary digits (four in the last run); scale 2
inline GridBlock read_tq1_0(Data data, int b) {
  GridBlock block{load<uint16_t>(data + 52)};
  for (int i = 0; i < 8; ++i) {
    const int weight = 32 * b + 4 * i, start = weight < 160 ? 0 : weight < 240 ? 32 : 48;
    const int run = start == 0 ? 32 : start == 32 ? 16 : 4, within = weight - 5 * start;
    const int power = std::array{1, 3, 9, 27, 81}[within / run];
    for (int j = 3; j >= 0; --j)
      block.indexes[i] = 3 * block.indexes[i] + (uint8_t(data[start + within % run + j] * power) * 3 >> 8);
  }
  return block;
}

template <Format kFormat, auto kRead, const auto& kTable>
struct GridReader {
  static constexpr Grid kGrid = grid_of(kFormat);
  static_assert(sizeof kTable == kGrid.table_bytes());

  static void unpack(Data data, Block* blocks) {
    for (int b = 0; b < 8; ++b) {
      const GridBlock from = kRead(data, b);
      Block& block = blocks[b];
      block.float_scale = f16_to_float(from.scale) * kGrid.unit();
      for (int half = 0; half < 2; ++half)
        block.sub_scale[half] = int8_t(2 * from.sub_scales[half % kGrid.sub_scales] + 1);
      for (size_t i = 0; i < 8; ++i) {
        const uint32_t point =
            kGrid.point_weights == 4 ? kTable[from.indexes[i]] : kTable[from.indexes[i / 2]] >> i % 2 * 4;
        const uint32_t signs = kGrid.shifts()
                                   ? (from.signs >> (kGrid.sign_bits == 1 ? 0 : i / 2) & 1) * 0x01010101
                                   : from.signs >> (i / 2 + i % 2 * 4) & 0x01010101;
        const uint32_t codes = (point & 0x0f0f0f0f) | signs << (kGrid.point_weights == 4 ? 3 : 2);
        std::memcpy(&block.codes[4 * i], &codes, 4);
      }
    }
  }

  static void read(Data data, Record* records, bool paired) {
    for (int b = 0; b < 8; ++b) {
      const GridBlock from = kRead(data, b);
      Record& record = records[b] = {.scale = from.scale};
      const auto put = [&](int start, uint64_t bits) {
        record.words[start / 32] |= bits << start % 32;
        if (start < 96) record.words[start / 32 + 1] |= bits << start % 32 >> 32;
      };
#pragma GCC unroll 8
      for (int i = 0; i < kBlockWeights / kGrid.point_weights; ++i)
        put(i * kGrid.index_bits, from.indexes[i]);
      put(kGrid.signs_start(), (paired ? paired_bytes(from.signs) : from.signs) % (1ULL << kGrid.sign_bits));
      for (int i = 0; i < kGrid.sub_scales; ++i) put(kGrid.sub_scale_start(i), from.sub_scales[i]);
    }
  }
};

}  // namespace plancha::blocks

#pragma once

#include "checkpoint/format.h"

// In a grid format, an index picks the levels of four or eight weights, a *point*, from a table. A code for
// each weight would take up to twice the room, so back ends keep the indexes. They get each Block as a
// *record*: a string of bits with its indexes, then its signs, then its sub-scales.
namespace plancha {

/// FormatInfo::points has a word for each index, with digit 4h + j of its point in nibble h of byte j.
/// weight = scale * unit * (2 * sub-scale + 1) * level(digit of the point, with its sign as the top bit)
struct Grid {
  uint8_t point_weights = 0;  // 0 for a format that is no grid
  uint8_t index_bits = 0;
  /// 32: weight 8g + 4h + j has bit 8j + 4h + g. 28: the last four are left out, and make each eight even.
  /// 4 or 1: a bit for each eight weights, or for all. It shifts their levels, and does not negate them.
  uint8_t sign_bits = 0;
  uint8_t sub_scale_bits = 0, sub_scales = 1;
  uint8_t unit_shift = 0;  // unit = 2^-unit_shift

  constexpr explicit operator bool() const { return point_weights != 0; }
  constexpr bool shifts() const { return sign_bits == 1 || sign_bits == 4; }
  constexpr float unit() const { return 1 / float(1 << unit_shift); }
  constexpr int signs_start() const { return kBlockWeights / point_weights * index_bits; }
  /// For one half of a Block.
  constexpr int sub_scale_start(int half) const {
    return signs_start() + sign_bits + half % sub_scales * sub_scale_bits;
  }
  constexpr int record_bytes() const { return (sub_scale_start(1) + sub_scale_bits + 7) / 8; }
  constexpr int table_bytes() const { return point_weights == 0 ? 0 : 4 << index_bits; }
};

// clang-format off
constexpr Grid grid_of(Format format) {
  switch (format) {
    case Format::kIQ3_S:   return {4,  9, 32, 4};
    case Format::kIQ3_XXS: return {4,  8, 28, 4, 1, 1};
    case Format::kIQ2_S:   return {8, 10, 32, 4, 2, 3};
    case Format::kIQ2_XS:  return {8,  9, 28, 4, 2, 3};
    case Format::kIQ2_XXS: return {8,  8, 28, 4, 1, 3};
    case Format::kIQ1_S:   return {8, 11,  1, 3, 1, 3};
    case Format::kIQ1_M:   return {8, 11,  4, 3, 2, 3};
    case Format::kTQ1_0:   return {4,  7};  // the file has no grid, but its digits are as costly to part
    default:               return {};
  }
}
// clang-format on

struct Record {
  std::array<uint32_t, 4> words;
  uint16_t scale;  // an f16, which eight records share
};

/// `records` covers whole file blocks. If `paired`, bytes 1 and 2 of the signs change places.
void read_records(Format format, const std::byte* data, std::span<Record> records, bool paired);

/// Bytes 1 and 2 change places, so that a mask takes two neighbouring weights as a pair of f16.
constexpr uint32_t paired_bytes(uint32_t word) {
  return (word & 0xff0000ff) | (word << 8 & 0xff0000) | (word >> 8 & 0xff00);
}

}  // namespace plancha

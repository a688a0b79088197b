#include "backends/gpu/layout.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

#include "base/arithmetic.h"
#include "base/half.h"

namespace plancha::gpu {
namespace {

constexpr int kSuperItems = 8;

int item_index(const Layout& layout, int row, int item) {
  const int tile = item / 4;
  return tile * 32 + row * std::min(4, layout.row_items - tile * 4) + item % 4;
}

constexpr int low_bytes(int bits) { return bits < 2 ? 4 : bits < 4 ? 8 : 16; }

// The scale and offset that are no sub-scales.
int top_bytes(const FormatInfo& format) { return format.scale_bytes() + (format.offset ? 2 : 0); }
uint32_t top_word(const FormatInfo& format, const Block& block) {
  return format.has_float_scale() ? std::bit_cast<uint32_t>(block.float_scale)
                                  : block.scale | uint32_t(block.offset) << 16;
}

int scale_bytes(const FormatInfo& format) {
  if (!format.quantised()) return 0;
  if (format.two_level) return format.offset || format.group == 16 ? 2 : 1;
  return top_bytes(format);
}

uint32_t scale_word(const FormatInfo& format, const Block& block) {
  if (!format.two_level) return top_word(format, block);
  const uint32_t first = uint8_t(block.sub_scale[0]), second = uint8_t(block.sub_scale[1]);
  if (!format.offset) return first | second << 8;
  if (format.group == kBlockWeights) return first | block.sub_offset[0] << 8;
  return first | block.sub_offset[0] << 4 | second << 8 | block.sub_offset[1] << 12;
}

// The inverse of item_bytes() in the kernels: the low plane's words, then the high plane's. Eight neighbours
// share a word if they are to be looked up together.
template <int kBits>
std::array<uint32_t, 8> code_words(const FormatInfo& format, const Block& block) {
  std::array<uint32_t, 8> words{};
#pragma GCC unroll 8
  for (size_t i = 0; i < 8; ++i) {
    uint32_t codes = 0;
    std::memcpy(&codes, &block.codes[4 * i], 4);
    codes = paired_bytes(codes);
    if (kBits == 8) words[i] = format.float8_codes ? codes : codes ^ 0x80808080;
    if (kBits == 1) words[0] |= codes << i;
    if (kBits == 2 || kBits == 3) words[i / 4] |= (codes & 0x03030303) << i % 4 * 2;
    if (kBits == 4 && format.codebook)
      words[i / 2] |= codes << i % 2 * 4;
    else if (kBits >= 4 && kBits < 8)
      words[i % 4] |= (codes & 0x0f0f0f0f) << i / 4 * 4;
    if (kBits == 3) words[2] |= (codes >> 2 & 0x01010101) << i;
    if (kBits == 5) words[4] |= (codes >> 4 & 0x01010101) << i;
    if (kBits == 6) words[4 + i / 4] |= (codes >> 4 & 0x03030303) << i % 4 * 2;
  }
  return words;
}

template <int kBits>
void pack_blocks(const Layout& layout, const std::byte* source, int row,
                 const std::array<std::byte*, kPlanes>& group) {
  constexpr size_t kLowBytes = low_bytes(kBits), kHighBytes = size_t(4) * kBits - kLowBytes;
  const FormatInfo& format = info(layout.format);
  const size_t scales = scale_bytes(format), supers = top_bytes(format);
  thread_local std::vector<Block> blocks;
  blocks.resize(layout.row_items);
  unpack(layout.format, source, blocks);
  for (int item = 0; item < layout.row_items; ++item) {
    const Block& block = blocks[item];
    const size_t index = item_index(layout, row, item);
    const auto words = code_words<kBits>(format, block);
    std::memcpy(group[kLow] + index * kLowBytes, words.data(), kLowBytes);
    std::memcpy(group[kHigh] + index * kHighBytes, words.data() + kLowBytes / 4, kHighBytes);
    const uint32_t word = scale_word(format, block), super = top_word(format, block);
    const size_t place = index >> std::countr_zero(unsigned(format.scale_blocks));
    for (size_t i = 0; i < scales; ++i) group[kScales][place * scales + i] = std::byte(word >> 8 * i);
    if (format.two_level && item % kSuperItems == 0)
      std::memcpy(group[kSupers] + (item + row) * supers, &super, supers);
  }
}

void pack_records(const Layout& layout, const std::byte* source, int row,
                  const std::array<std::byte*, kPlanes>& group) {
  thread_local std::vector<Record> records;
  records.resize(layout.row_items);
  read_records(layout.format, source, records, true);
  for (int plane = 0, start = 0; plane < kSupers; ++plane) {
    const int bytes = record_part(grid_of(layout.format), plane);
    const auto copy = [&]<size_t kBytes>() {
      for (int item = 0; bytes == kBytes && item < layout.row_items; ++item)
        std::memcpy(group[plane] + item_index(layout, row, item) * kBytes,
                    std::as_bytes(std::span(records[item].words)).data() + start, kBytes);
    };
    copy.operator()<1>(), copy.operator()<2>(), copy.operator()<4>(), copy.operator()<8>();
    start += bytes;
  }
  for (int item = 0; item < layout.row_items; item += kSuperItems)
    std::memcpy(group[kSupers] + size_t(2) * (item + row), &records[item].scale, 2);
}

void pack_floats(const Layout& layout, const std::byte* source, int row,
                 const std::array<std::byte*, kPlanes>& group) {
  const int64_t bytes = stored_bytes(layout.format, layout.width);
  const int planes = layout.format == Format::kF32 ? 2 : 1;
  for (int64_t piece = 0; piece * 16 < bytes; ++piece) {
    std::byte* target = group[piece % planes] + int64_t(16) * item_index(layout, row, int(piece / planes));
    if (piece * 16 + 16 <= bytes)
      std::memcpy(target, source + piece * 16, 16);
    else
      std::memcpy(target, source + piece * 16, bytes - piece * 16);
  }
}

bool pack_narrowed(const Layout& layout, const std::byte* source, int row,
                   const std::array<std::byte*, kPlanes>& group) {
  thread_local std::vector<float> floats;
  thread_local std::vector<uint16_t> halves;
  floats.resize(layout.width);
  halves.resize(layout.width);
  dequantise(Format::kF32, source, floats);
  std::transform(floats.begin(), floats.end(), halves.begin(), [](float x) { return float_to_f16(x); });
  pack_floats(layout, reinterpret_cast<const std::byte*>(halves.data()), row, group);
  return std::count_if(halves.begin(), halves.end(), [](uint16_t x) { return (x & 0x7fff) == 0x7c00; }) == 0;
}

}  // namespace

// A point of four is its levels. Those of a point of eight differ in so few bits that a byte holds two:
// IQ2's 8, 25 and 43 in 0x33, and IQ1's 2, 10 and 18 in 0x18. The second four lie two bits up.
std::vector<uint32_t> grid_table(Format format) {
  const FormatInfo& about = info(format);
  const Grid grid = grid_of(format);
  const uint32_t mask = grid.point_weights == 4 ? 0xff : grid.shifts() ? 0x18 : 0x33;
  std::vector<uint32_t> table;
  for (const uint32_t point : about.points) {
    uint32_t word = 0;
    for (int i = 0; i < grid.point_weights; ++i) {
      const uint32_t digit = point >> (i % 4 * 8 + i / 4 * 4) & 15;
      const uint32_t level = about.codebook ? (*about.codebook)[digit] + zero_of(grid) : digit;
      word |= (level & mask) << (i % 4 * 8 + i / 4 * 2);
    }
    table.push_back(paired_bytes(word));
  }
  return table;
}

Layout::Layout(Format format, int width) : format(format), width(width) {
  const FormatInfo& about = info(format);
  item_weights = about.quantised() ? kBlockWeights : 8;
  row_items = ceil_div(width, item_weights);
  const int64_t items = int64_t(kGroupRows) * row_items;
  if (const Grid grid = grid_of(format)) {
    for (int plane = 0; plane < kPlanes; ++plane)
      group_bytes[plane] = items / (plane == kSupers ? kSuperItems : 1) * record_part(grid, plane);
    return;
  }
  group_bytes[kLow] = items * low_bytes(about.bits);
  group_bytes[kHigh] = items * item_weights * about.bits / 8 - group_bytes[kLow];
  group_bytes[kScales] = items / about.scale_blocks * scale_bytes(about);
  group_bytes[kSupers] = about.two_level ? items / kSuperItems * top_bytes(about) : 0;
}

int64_t Layout::plane_start(int plane, int64_t groups) const {
  return groups * std::accumulate(group_bytes.begin(), group_bytes.begin() + plane, int64_t(0));
}

bool pack_row(const Layout& layout, Format source_format, const std::byte* source, int row,
              const std::array<std::byte*, kPlanes>& group) {
  if (source_format != layout.format) return pack_narrowed(layout, source, row, group);
  const int bits = info(layout.format).bits;
  const auto pack = grid_of(layout.format) ? pack_records
                    : bits == 1            ? pack_blocks<1>
                    : bits == 2            ? pack_blocks<2>
                    : bits == 3            ? pack_blocks<3>
                    : bits == 4            ? pack_blocks<4>
                    : bits == 5            ? pack_blocks<5>
                    : bits == 6            ? pack_blocks<6>
                    : bits == 8            ? pack_blocks<8>
                                           : pack_floats;
  pack(layout, source, row, group);
  return true;
}

}  // namespace plancha::gpu

#pragma once

#include <array>

#include "checkpoint/grid.h"
#include "checkpoint/tensor.h"

// How matrices lie in a GPU's memory. An *item* is what one thread loads at a time: 32 quantised weights of a
// row, or 8 floats. Rows come in groups of eight, and a group is a run of *tiles* of 8 rows x 4 items, row by
// row; the last tile may be narrower. So 32 threads read 512 consecutive bytes, in a matrix-vector product
// and as a tensor core's operand alike. Each part of an item lies in a plane of its own, which keeps loads
// aligned.
namespace plancha::gpu {

constexpr int kGroupRows = 8;

enum Plane {
  kLow,     // the first 16 bytes of floats or 8-bit levels, or the low 4, 2 or 1 bits of each code
  kHigh,    // the rest
  kScales,  // scale and offset, of an item or of a tile's row; or the small numbers under a two-level scale
  kSupers,  // scale and offset of eight items, by pair of tiles and then row
  kPlanes,
};

/// An item of a grid format is its Record, cut into the first three planes: the bytes that this one has.
constexpr int record_part(Grid grid, int plane) {
  const int low = grid.record_bytes() < 8 ? 4 : 8, rest = grid.record_bytes() - low;
  const int high = rest >= 4 ? 4 : rest == 3 ? 2 : 0;
  return plane == kLow ? low : plane == kHigh ? high : plane == kScales ? rest - high : 2;
}

/// Kernels decode a grid's levels with this added. If it is 0 they are signed.
constexpr int zero_of(Grid grid) { return grid.shifts() ? 9 : grid.sign_bits == 0 ? 1 : 0; }

/// A grid's points as the kernels want them. They follow the planes of each matrix.
std::vector<uint32_t> grid_table(Format format);

struct Layout {
  Layout(Format format, int width);

  Format format;
  int width;
  int item_weights, row_items;
  std::array<int64_t, kPlanes> group_bytes{};

  int tiles() const { return (row_items + 3) / 4; }
  int64_t bytes(int64_t groups) const { return plane_start(kPlanes, groups); }
  int64_t plane_start(int plane, int64_t groups) const;
};

/// Writes one row of a group, whose place in each plane is given. `source` is in the layout's format, or in
/// F32 for an F16 layout. Returns false if a weight is too large for F16.
bool pack_row(const Layout& layout, Format source_format, const std::byte* source, int row,
              const std::array<std::byte*, kPlanes>& group);

}  // namespace plancha::gpu

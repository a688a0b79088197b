// What the matrix product kernels share: arguments, the stream of weights, split sums and the output.
// Workgroups are numbered (token tile, row tile, part of the width), so that neighbours share weights.
#include "common.glsl"
#include "rows.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS;
  uvec2 matrix;
  Words4 source;  // prepared
  CachedFloats row_scales;
  Floats result, residual;
  FixedFloats bias;
  Floats2 parts;
  Rows rows;
  uint items, groups, tokens, columns, stride, layer_offset, first_row_tile;
};
#define ROW_TILE (first_row_tile + gl_WorkGroupID.y)

#include "sync.glsl"
#include "weights.glsl"
#include "epilogue.glsl"

layout(constant_id = 30) const uint TILE_ROWS = 64;
layout(constant_id = 31) const uint TILE_TOKENS = 64;
layout(constant_id = 32) const uint ROW_WORKERS = 1;  // threads or subgroups across the tile's rows
layout(constant_id = 33) const bool ROW_SCALES = false;
layout(constant_id = 34) const bool SPLIT = false;
layout(constant_id = 35) const bool WHOLE = false;
layout(constant_id = 60) const uint PASS_TOKENS = 8;

#ifdef INT8_DOT
const uint CHUNK_SLABS = 2;
#else
const uint CHUNK_SLABS = 4;
#endif
const uint CHUNKS = CEIL_DIV(WIDTH, 128);
const uint CHUNK_ITEMS = QUANTISED ? 1 : 4;

uint first_chunk() { return SPLIT ? gl_WorkGroupID.z * CHUNKS / gl_NumWorkGroups.z : 0; }
uint end_chunk() { return SPLIT ? (gl_WorkGroupID.z + 1) * CHUNKS / gl_NumWorkGroups.z : CHUNKS; }

// Past the ends of the matrix this repeats a tile, which meets zeros or makes sums that nobody stores.
uint tile_of(uint local_group, uint chunk, uint i) {
  const uint group = min(ROW_TILE * (TILE_ROWS / 8) + local_group, groups - 1);
  return group * TILES + min(min(chunk, end_chunk() - 1) * CHUNK_ITEMS + i, TILES - 1);
}

// Item i of a chunk, in group g of the `count` that a team has from `first` on. In a matrix with no ragged
// edge they all lie at fixed distances from one address.
Item load_chunk_item(uint first, const uint g, const uint count, uint chunk, const uint i) {
  if (!WHOLE) return load_item(cursor_at(tile_of(first + g, chunk, i), THREAD % 32), 0);
  const uint group = min(ROW_TILE * (TILE_ROWS / 8) + first, groups - count);
  return load_item(cursor_at(group * TILES + min(chunk, end_chunk() - 1) * CHUNK_ITEMS, THREAD % 32), g * TILES + i);
}

Item settle_chunk_item(Item item, uint local_group, uint chunk) {
  return settle(item, tile_of(local_group, chunk, 0), THREAD % 32);
}

// Pieces from one eight tokens to the next, and to the tile's first in a slab. The buffer has whole tiles.
const uint EIGHT_PIECES = CHUNKS * CHUNK_SLABS * 32;
uint source_piece(uint slab) { return gl_WorkGroupID.x * (TILE_TOKENS / 8) * EIGHT_PIECES + slab * 32; }

// What the matrix product kernels share: arguments, the stream of weights, split sums and the output.
// Workgroups are numbered (token tile, row tile, part of the width), so that neighbours share weights.
#include "common.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS;
  uvec2 matrix;
  Words4 source;  // prepared
  CachedFloats row_scales;
  Floats result, residual;
  FixedFloats bias;
  Floats2 parts;
  uint items, groups, tokens, columns, stride;
};

#include "sync.glsl"
#include "weights.glsl"
#include "epilogue.glsl"

layout(constant_id = 30) const uint TILE_ROWS = 64;
layout(constant_id = 31) const uint TILE_TOKENS = 64;
layout(constant_id = 32) const uint ROW_WORKERS = 1;  // threads or subgroups across the tile's rows
layout(constant_id = 33) const bool ROW_SCALES = false;
layout(constant_id = 34) const bool SPLIT = false;

#ifdef INT8_DOT
const uint CHUNK_SLABS = 2;
#else
const uint CHUNK_SLABS = 4;
#endif
const uint CHUNKS = CEIL_DIV(WIDTH, 128);
const uint CHUNK_ITEMS = QUANTISED ? 1 : 4;

uint first_chunk() { return SPLIT ? gl_WorkGroupID.z * CHUNKS / gl_NumWorkGroups.z : 0; }
uint end_chunk() { return SPLIT ? (gl_WorkGroupID.z + 1) * CHUNKS / gl_NumWorkGroups.z : CHUNKS; }

// Past the ends of the matrix this repeats an item, which meets zeros or makes sums that nobody stores.
uint tile_of(uint local_group, uint chunk, uint i) {
  const uint group = min(gl_WorkGroupID.y * (TILE_ROWS / 8) + local_group, groups - 1);
  return group * TILES + min(min(chunk, end_chunk() - 1) * CHUNK_ITEMS + i, TILES - 1);
}

Item load_chunk_item(uint local_group, uint chunk, uint i) {
  return load_item(cursor_at(tile_of(local_group, chunk, i), THREAD % 32), 0);
}

Item settle_chunk_item(Item item, uint local_group, uint chunk) {
  return settle(item, tile_of(local_group, chunk, 0), THREAD % 32);
}

// Where the tile's `eight`-th eight tokens start in a slab, counted in pieces.
uint source_piece(uint eight, uint slab) {
  return (min(gl_WorkGroupID.x * (TILE_TOKENS / 8) + eight, (tokens - 1) / 8) * CHUNKS * CHUNK_SLABS + slab) * 32;
}

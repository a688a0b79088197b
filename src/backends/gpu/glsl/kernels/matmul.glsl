// What the matrix product kernels share: arguments, the stream of weights, split sums and the output.
// Workgroups are numbered (token tile, row tile, part of the width), so that neighbours share weights.
// Over a stack of experts a token tile is one of the sorted lists, and the first two swap, so that the
// workgroups that run at one time share a few experts and their few rows.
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
  CachedWords lists;
  uint items, groups, tokens, columns, stride, layer_offset, first_y;
};
#define ROW_TILE (ROUTED ? gl_WorkGroupID.x : first_y + gl_WorkGroupID.y)
#define TOKEN_TILE (ROUTED ? first_y + gl_WorkGroupID.y : gl_WorkGroupID.x)

#include "sync.glsl"
#include "routes.glsl"
#include "stack.glsl"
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

// Item i of a chunk, in group g of the `count` that a team has from `first` on. If it has them all, and every
// chunk has all its tiles, they lie at fixed distances from one address.
Item load_chunk_item(uint first, const uint g, const uint count, uint chunk, const uint i) {
  if (!WHOLE) return load_item(tile_of(first + g, chunk, i), THREAD % 32);
  const uint group = min(ROW_TILE * (TILE_ROWS / 8) + first, groups - count);
  return load_item(cursor_at(group * TILES + min(chunk, end_chunk() - 1) * CHUNK_ITEMS, THREAD % 32), i, g);
}

uint tile_tokens;  // that are in use

// Comes first. Returns false, with nothing left to do, if the tile's list is empty.
bool open_tile() {
  tile_tokens = min(TILE_TOKENS, tokens - TOKEN_TILE * TILE_TOKENS);
  if (!ROUTED) return true;
  await_inputs();
  const uint heading = lists.at[list_start(TOKEN_TILE, TILE_TOKENS)];
  expert = min(heading >> 16, EXPERTS - 1), tile_tokens = min(heading & 0xffff, TILE_TOKENS);
  if (tile_tokens == 0) publish_outputs();
  return tile_tokens != 0;
}

// The row of the result that a place in the tile is for; past the tile's tokens, any that exists.
uint token_at(uint slot) {
  if (!ROUTED) return min(TOKEN_TILE * TILE_TOKENS + slot, tokens - 1);
  return min(lists.at[list_start(TOKEN_TILE, TILE_TOKENS) + 1 + min(slot, tile_tokens - 1)], tokens - 1);
}

// Pieces from one eight tokens to the next, and to the first of a place in the tile. The buffer has whole tiles.
const uint EIGHT_PIECES = CHUNKS * CHUNK_SLABS * 32;
uint source_piece(uint slot) {
  const uint token = ROUTED ? token_at(slot) / SOURCE_PAIRS : TOKEN_TILE * TILE_TOKENS + slot;
  return token / 8 * EIGHT_PIECES + token % 8 * 4;
}

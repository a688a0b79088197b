#version 460
// Flash attention over the paged cache. A workgroup takes TILE_TOKENS tokens of TILE_HEADS heads that share
// their keys. A team of LANES threads holds QUERIES of them, each thread a share of the dimensions.
// Tiles of one token divide the keys, among KEY_TEAMS and over workgroups along z. Wide heads divide
// their values into SLICES, a workgroup each. JOINT slices share a workgroup instead, divide the queries' and
// keys' dimensions too, and add up their scores; such a workgroup may take only a part of a tile.
#include "common.glsl"
#include "rows.glsl"

// step.h has the host's copy.
struct Tile {
  uint first_row, tokens, first_index;
  uint keys, pages, source_keys, source_pages;  // page tables are offsets into `tables`
  uint block_end;
};
layout(buffer_reference, buffer_reference_align = 16) readonly buffer Tiles { Tile at[]; };

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS;
  Floats source, result;
  Floats4 parts;
  Tiles tiles;
  FixedWords2 tables;
  Rows rows;
  FixedFloats query_norm, key_norm, relative_bias, sinks;
  FreshFloats gate;
  uint rotations, query_rotations;  // offsets into `tables`
  uint layer_offset;
};

layout(constant_id = 39) const bool STORES = false;  // does rope_store's work too, for spans of one token
#define FRESH (OVERLAP && STORES)
#include "sync.glsl"
#include "rope.glsl"
#include "prepared.glsl"

layout(constant_id = 30) const uint TILE_TOKENS = 1;
layout(constant_id = 31) const uint TILE_HEADS = 1;
layout(constant_id = 32) const uint LANES = 4;
layout(constant_id = 33) const uint QUERIES = 1;
layout(constant_id = 34) const uint KEY_TEAMS = 1;
layout(constant_id = 35) const uint STEP_KEYS = 16;
layout(constant_id = 36) const uint MASK = 0;
layout(constant_id = 37) const uint WINDOW = 0;
layout(constant_id = 38) const uint REACH = 0;        // of the relative bias; 0 for none
layout(constant_id = 40) const uint PREPARED_FOR = 0;
layout(constant_id = 41) const uint RADIUS = 0;
layout(constant_id = 42) const bool SEES_BLOCKS = false;
layout(constant_id = 43) const uint SCALE = 0;  // this and the next are floats' bits
layout(constant_id = 44) const uint SOFT_CAP = 0;
layout(constant_id = 45) const bool SINKS = false;
layout(constant_id = 46) const bool GATE = false;
layout(constant_id = 47) const uint SLICES = 1;
layout(constant_id = 48) const bool JOINT = false;
layout(constant_id = 49) const uint HEAD_WORKGROUPS = 1;  // along x: for slices, or for parts of a tile

const uint CAUSAL = 0, CROSS = 2;
const uint QUERY_TEAMS = THREADS / LANES / (JOINT ? SLICES : KEY_TEAMS);
const uint VALUE_PIECES = DIM / 8 / LANES / SLICES, PIECES = VALUE_PIECES * (JOINT ? 1 : SLICES);
const float LOG2_E = 1.4426950409;
// Scores are in bits. The reference that is taken off them may lag this far behind the largest, which
// spares most rescalings of the sums.
const uint SLACK = EIGHT_BIT ? 0 : 8;

struct Piece {
  vec4 low, high;
};

Tile tile;
uint kv_head, first_head, first_key, end_key;
float reference[QUERIES], total[QUERIES];

uint query_of(uint q) { return THREAD / LANES % QUERY_TEAMS * QUERIES + q; }
uint token_of(uint q) { return min(query_of(q) / TILE_HEADS, tile.tokens - 1); }
uint head_of(uint q) { return first_head + query_of(q) % TILE_HEADS; }
uint key_team() { return JOINT ? 0 : THREAD / LANES / QUERY_TEAMS; }
uint dimension_of(uint piece) { return (piece * LANES + THREAD % LANES) * 8; }
uint slice() { return JOINT ? THREAD / LANES / QUERY_TEAMS : gl_WorkGroupID.x % SLICES; }
uint value_piece(uint p) { return slice() * VALUE_PIECES + p; }

uvec2 page_of(uint key) {
  return tables.at[(MASK == CROSS ? tile.source_pages : tile.pages) + min(key, end_key - 1) / PAGE_TOKENS];
}

float biased(float score, uint q, uint key) {
  const float cap = uintBitsToFloat(SOFT_CAP) * LOG2_E;
  if (SOFT_CAP != 0) score = cap * exact_tanh(score * (1 / cap));
  if (REACH == 0) return score;
  const int distance = clamp(int(key - tile.first_index - token_of(q)), -int(REACH), int(REACH));
  return score + LOG2_E * relative_bias.at[head_of(q) * (2 * REACH + 1) + uint(int(REACH) + distance)];
}

// Of the keys that the query with this cache index sees.
uint end_seen(uint own) {
  if (MASK == CAUSAL) return SEES_BLOCKS ? max(own + 1, tile.block_end) : own + 1;
  return RADIUS != 0 ? own + RADIUS + 1 : ~0u;
}

float masked(float score, uint q, uint key) {
  const uint own = tile.first_index + token_of(q);
  const bool hidden = key >= end_key || key >= end_seen(own) || (WINDOW != 0 && key + WINDOW <= own);
  return hidden ? -INFINITY : score;
}

vec4 load_query_vector(uint q, uint d) {
  const uint start = (tile.first_row + token_of(q)) * SOURCE_STRIDE + head_of(q) * HEAD_DIM;
  vec4 x = vec4(0);
  if (HEAD_DIM % 4 == 0 && d < HEAD_DIM) x = uintBitsToFloat(CachedWords4(source).at[(start + d) / 4]);
  UNROLLED(i, HEAD_DIM % 4 == 0 ? 0 : 4) if (d + i < HEAD_DIM) x[i] = source.at[start + d + i];
  return x;
}

// A key past the end repeats the last one, so that stale memory is never read.
Piece load_cached(CachedWords4 head, bool is_value, uint key, uint d) {
  key = min(key, end_key - 1) % PAGE_TOKENS;
  const uint index = cache_place(is_value, key, d) / 8;
  if (NUMBER_BYTES == 4) return Piece(uintBitsToFloat(head.at[2 * index]), uintBitsToFloat(head.at[2 * index + 1]));
  if (EIGHT_BIT) {
    const uvec2 bytes = CachedWords2(head).at[index];
    const float scale = CachedFloats(head).at[scale_place(is_value, key)];
    return Piece((unpackUnorm4x8(bytes.x).xzyw * 255 - 128) * scale, (unpackUnorm4x8(bytes.y).xzyw * 255 - 128) * scale);
  }
  const uvec4 words = head.at[index];
  return Piece(unpack_halves(words.xy), unpack_halves(words.zw));
}

// `d` counts from the slice's start. The sums and their total are relative to the score `peak`.
void store_vector(uint token, uint head, uint d, vec4 sums, float peak, float sum) {
  const uint stride = CEIL_DIV(HEADS * HEAD_DIM, 4) * 4;
  d += slice() * (DIM / SLICES);
  const uint row = tile.first_row + token, column = head * HEAD_DIM + d;
  if (d >= HEAD_DIM) return;
  vec4 x = sums * (1 / (SINKS ? sum + exp2(min(sinks.at[head] * LOG2_E - peak, 120)) : sum));
  UNROLLED(i, GATE ? 4 : 0) x[i] *= sigmoid(gate.at[row * stride + column + i]);
  if (PREPARED_FOR != 0)  // a mean of f16 values is within f16's range
    Words2(result).at[prepared_piece(row, column, HEADS * HEAD_DIM, PREPARED_FOR) * 2 + column / 4 % 2] = pack_halves(x);
  else if (HEAD_DIM % 4 == 0)
    Floats4(result).at[(row * stride + column) / 4] = x;
  else
    UNROLLED(i, 4) if (d + i < HEAD_DIM) result.at[row * stride + column + i] = x[i];
}

#ifdef MATRIX
#include "attention_matrix.glsl"
#else
#ifdef FRAGMENTS
#include "attention_fragments.glsl"
#else
#include "attention_floats.glsl"
#endif
#include "attention_input.glsl"
#include "attention_output.glsl"
#endif

void find_keys() {
  end_key = MASK == CROSS ? tile.source_keys : min(tile.keys, end_seen(tile.first_index + tile.tokens - 1));
  if (STORES) --end_key;  // the token's own key is not in the cache yet
  first_key = WINDOW != 0 ? max(tile.first_index + 1, WINDOW) - WINDOW : 0;
  if (first_key < end_key) first_key -= first_key % STEP_KEYS;
  const uint share = CEIL_DIV(end_key - first_key, gl_NumWorkGroups.z * STEP_KEYS) * STEP_KEYS;
  first_key += gl_WorkGroupID.z * share;
  end_key = min(end_key, first_key + share);
}

void main() {
  tile = tiles.at[gl_WorkGroupID.y];
  if (JOINT) {
    const uint before = gl_WorkGroupID.x % HEAD_WORKGROUPS * TILE_TOKENS;
    if (before >= tile.tokens) {
      await_inputs();
      publish_outputs();
      return;
    }
    tile.first_row += before, tile.first_index += before, tile.tokens = min(tile.tokens - before, TILE_TOKENS);
  }
  first_head = gl_WorkGroupID.x / HEAD_WORKGROUPS * TILE_HEADS;
  kv_head = first_head / (HEADS / KV_HEADS);
  find_keys();
#ifdef MATRIX
  await_inputs();
  attend_tile();
#else
  if (STORES) {  // the cached keys are older than this step, so their loads start before the wait
    start_walk();
    rotate_and_store();
  } else {
    await_inputs();
    start_walk();
  }
  load_queries();
  walk_keys();
  if (TILE_TOKENS == 1) merge_and_store(); else store_from_registers();
#endif
  publish_outputs();
}

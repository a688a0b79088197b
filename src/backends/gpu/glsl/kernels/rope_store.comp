#version 460
// A subgroup for each head of each token, from FIRST_HEAD on: queries that need no change stay where they are.
#include "common.glsl"
#include "rows.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS;
  Floats source, result;
  Rows rows;
  FixedFloats tables, query_norm, key_norm;
  uint rotations, query_rotations;  // offsets into `tables`
  uint tokens, stride, layer_offset;
};

#define FRESH OVERLAP
#include "sync.glsl"
#include "rope.glsl"

layout(constant_id = 30) const uint FIRST_HEAD = 0;
layout(constant_id = 31) const uint BATCH = 1;  // heads that a subgroup loads before it stores one
layout(constant_id = 32) const uint HEAD_COUNT = 1;

void main() {
  const uint first = ((gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x) * SUBGROUPS + THREAD / SUBGROUP) * BATCH;
  await_inputs();
  const bool stores = !is_void();
  vec2 x[BATCH][LANE_PAIRS];
  UNROLLED(b, BATCH) {
    const uint row = min((first + b) / HEAD_COUNT, tokens - 1), head = FIRST_HEAD + (first + b) % HEAD_COUNT;
    vec4 factors[LANE_PAIRS];
    load_factors(row, head, factors);
    load_head(row, head, factors, x[b]);
  }
  UNROLLED(b, BATCH) {
    const uint row = (first + b) / HEAD_COUNT, head = FIRST_HEAD + (first + b) % HEAD_COUNT;
    if (row < tokens && head >= HEADS && stores) store_head(rows.at[row], head, x[b]);
    UNROLLED(i, FIRST_HEAD < HEADS ? LANE_PAIRS : 0) UNROLLED(side, 2) {
      if (row < tokens && head < HEADS && has_element(i, side))
        result.at[row * stride + head * HEAD_DIM + element_of(i, side)] = x[b][i][side];
    }
  }
  publish_outputs();
}

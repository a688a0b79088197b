// Q/K norm and RoPE on the way to the cache.
#include "cache.glsl"
layout(constant_id = 16) const bool ROTATE = false;
layout(constant_id = 17) const bool QUERY_NORM = false;
layout(constant_id = 18) const bool KEY_NORM = false;
layout(constant_id = 19) const bool VALUE_NORM = false;
layout(constant_id = 13) const bool ROTATE_QUERIES = false;
layout(constant_id = 14) const uint EPSILON = 0;  // a float's bits
layout(constant_id = 15) const uint SOURCE_STRIDE = 0;

const uint HALF_DIM = CEIL_DIV(HEAD_DIM, 2), LANE_PAIRS = CEIL_DIV(HALF_DIM, SUBGROUP);

// A subgroup holds one head: each lane has elements d and d + HALF_DIM, for LANE_PAIRS values of d.
uint pair_of(uint i) { return i * SUBGROUP + THREAD % SUBGROUP; }
bool has_element(uint i, uint side) { return pair_of(i) < HALF_DIM && pair_of(i) + side * HALF_DIM < HEAD_DIM; }
uint element_of(uint i, uint side) { return min(pair_of(i) + side * HALF_DIM, HEAD_DIM - 1); }

// Cosine, sine and the two norm weights. `head` counts queries, then keys, then values.
void load_factors(uint row, uint head, out vec4 factors[LANE_PAIRS]) {
  UNROLLED(i, LANE_PAIRS) {
    factors[i] = vec4(1, 0, 1, 1);
    UNROLLED(side, 2) {
      if (head < HEADS ? ROTATE_QUERIES : ROTATE && head < HEADS + KV_HEADS)
        factors[i][side] = FixedFloats(tables).at[(head < HEADS ? query_rotations : rotations) + row * HEAD_DIM + element_of(i, side)];
      if (QUERY_NORM && head < HEADS) factors[i][2 + side] = query_norm.at[element_of(i, side)];
      if (KEY_NORM && head - HEADS < KV_HEADS) factors[i][2 + side] = key_norm.at[element_of(i, side)];
    }
  }
}

void load_head(uint row, uint head, vec4 factors[LANE_PAIRS], out vec2 x[LANE_PAIRS]) {
  float squares = 0;
  UNROLLED(i, LANE_PAIRS) UNROLLED(side, 2) {
    const uint index = row * SOURCE_STRIDE + head * HEAD_DIM + element_of(i, side);
    x[i][side] = FRESH ? FreshFloats(source).at[index] : source.at[index];
  }
  UNROLLED(i, LANE_PAIRS) UNROLLED(side, 2) if (!has_element(i, side)) x[i][side] = 0;
  UNROLLED(i, LANE_PAIRS) squares += dot(x[i], x[i]);
  const bool normed = (QUERY_NORM && head < HEADS) || (KEY_NORM && head - HEADS < KV_HEADS) ||
                      (VALUE_NORM && head >= HEADS + KV_HEADS);
  const float scale = normed ? inversesqrt(subgroupAdd(squares) / HEAD_DIM + uintBitsToFloat(EPSILON)) : 1;
  UNROLLED(i, LANE_PAIRS) {
    x[i] *= scale * factors[i].zw;
    if (ROTATE_QUERIES) x[i] = x[i] * factors[i].x + vec2(-x[i].y, x[i].x) * factors[i].y;
  }
}

void store_head(Row row, uint head, vec2 x[LANE_PAIRS]) {
  const bool is_value = head >= HEADS + KV_HEADS;
  const uvec2 address = head_address(row.page, (head - HEADS) % KV_HEADS);
  if (EIGHT_BIT) {
    float peak = 1e-20;
    UNROLLED(i, LANE_PAIRS) peak = any(isnan(x[i])) ? INFINITY : max(peak, max(abs(x[i].x), abs(x[i].y)));
    peak = subgroupMax(peak);
    UNROLLED(i, LANE_PAIRS) x[i] *= 127 / peak;
    if (THREAD % SUBGROUP == 0) Floats(address).at[scale_place(is_value, row.index % PAGE_TOKENS)] = peak / 127;
  }
  UNROLLED(i, LANE_PAIRS) UNROLLED(side, 2) {
    if (has_element(i, side)) store_in_cache(address, is_value, row.index % PAGE_TOKENS, element_of(i, side), x[i][side]);
  }
  for (uint d = HEAD_DIM + THREAD % SUBGROUP; d < DIM; d += SUBGROUP)
    store_in_cache(address, is_value, row.index % PAGE_TOKENS, d, 0);
}

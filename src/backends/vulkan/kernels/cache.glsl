// Q/K norm, RoPE and the cache's layout. In a page, each head of a layer has 32 keys, then 32 values, of DIM
// numbers each: one after the other, or in blocks of 16 that are laid out as tensor-core operands.
// 8-bit numbers are levels plus 128, each four in the order 0, 2, 1, 3; the keys' and values' scales follow them.
layout(constant_id = 10) const uint HEAD_DIM = 64;
layout(constant_id = 11) const uint DIM = 64;  // padded with zeros
layout(constant_id = 12) const uint HEADS = 1;
layout(constant_id = 13) const uint KV_HEADS = 1;
layout(constant_id = 14) const uint NUMBER_BYTES = 2;
layout(constant_id = 15) const bool FRAGMENT_ORDER = false;
layout(constant_id = 16) const bool ROTATE = false;
layout(constant_id = 17) const bool QUERY_NORM = false;
layout(constant_id = 18) const bool KEY_NORM = false;

const uint PAGE_TOKENS = 32, HEAD_BYTES = 2 * PAGE_TOKENS * DIM * NUMBER_BYTES;
const bool EIGHT_BIT = NUMBER_BYTES == 1;
const uint HALF_DIM = CEIL_DIV(HEAD_DIM, 2), LANE_PAIRS = CEIL_DIV(HALF_DIM, SUBGROUP);

uvec2 head_address(uvec2 page, uint kv_head) {
  return advance(page, layer_offset + kv_head * (HEAD_BYTES + (EIGHT_BIT ? 2 * PAGE_TOKENS * 4 : 0)));
}

uint scale_place(bool is_value, uint key) { return HEAD_BYTES / 4 + (is_value ? PAGE_TOKENS : 0) + key; }

// In fragment order, lane t of a team meets keys 4t to 4t + 3 of a block, and dimensions 8t to 8t + 7 of 32.
uint cache_place(bool is_value, uint key, uint d) {
  const uint start = is_value ? PAGE_TOKENS * DIM : 0;
  if (!FRAGMENT_ORDER) return start + key * DIM + d;
  const uint k = key % 16, block = start + key / 16 * 16 * DIM + d / 32 * 512;
  if (!is_value) return block + k / 2 % 2 * 256 + (k / 4 * 2 + k % 2) * 32 + d % 32;
  return block + d / 4 % 2 * 256 + (d % 32 / 8 * 2 + d % 2) * 32 + k / 4 * 8 + d / 2 % 2 * 4 + k % 4;
}

void store_in_cache(uvec2 address, bool is_value, uint key, uint d, float x) {
  const uint place = cache_place(is_value, key, d);
  if (NUMBER_BYTES == 4) Floats(address).at[place] = x;
  if (NUMBER_BYTES == 2) Halves(address).at[place] = float16_t(x);
  if (EIGHT_BIT) {  // other tokens share the word, and not every device can store a byte
    const uint shift = place % 2 * 16 + place / 2 % 2 * 8;
    atomicAnd(Words(address).at[place / 4], ~(255u << shift), gl_ScopeQueueFamily, 0, 0);
    atomicOr(Words(address).at[place / 4], (uint(x + 128.5) & 255u) << shift, gl_ScopeQueueFamily, 0, 0);
  }
}

// A subgroup holds one head: each lane has elements d and d + HALF_DIM, for LANE_PAIRS values of d.
uint pair_of(uint i) { return i * SUBGROUP + THREAD % SUBGROUP; }
bool has_element(uint i, uint side) { return pair_of(i) < HALF_DIM && pair_of(i) + side * HALF_DIM < HEAD_DIM; }
uint element_of(uint i, uint side) { return min(pair_of(i) + side * HALF_DIM, HEAD_DIM - 1); }

// Cosine, sine and the two norm weights. `head` counts queries, then keys, then values.
void load_factors(uint row, uint head, out vec4 factors[LANE_PAIRS]) {
  UNROLLED(i, LANE_PAIRS) {
    factors[i] = vec4(1, 0, 1, 1);
    UNROLLED(side, 2) {
      if (ROTATE && head < HEADS + KV_HEADS) factors[i][side] = rotations.at[row * HEAD_DIM + element_of(i, side)];
      if (QUERY_NORM && head < HEADS) factors[i][2 + side] = query_norm.at[element_of(i, side)];
      if (KEY_NORM && head - HEADS < KV_HEADS) factors[i][2 + side] = key_norm.at[element_of(i, side)];
    }
  }
}

void load_head(uint row, uint head, vec4 factors[LANE_PAIRS], out vec2 x[LANE_PAIRS]) {
  float squares = 0;
  UNROLLED(i, LANE_PAIRS) UNROLLED(side, 2) {
    const uint index = row * source_stride + head * HEAD_DIM + element_of(i, side);
    x[i][side] = FRESH ? FreshFloats(source).at[index] : source.at[index];
  }
  UNROLLED(i, LANE_PAIRS) UNROLLED(side, 2) if (!has_element(i, side)) x[i][side] = 0;
  UNROLLED(i, LANE_PAIRS) squares += dot(x[i], x[i]);
  const bool normed = (QUERY_NORM && head < HEADS) || (KEY_NORM && head - HEADS < KV_HEADS);
  const float scale = normed ? inversesqrt(subgroupAdd(squares) / HEAD_DIM + epsilon) : 1;
  UNROLLED(i, LANE_PAIRS) {
    x[i] *= scale * factors[i].zw;
    if (ROTATE) x[i] = x[i] * factors[i].x + vec2(-x[i].y, x[i].x) * factors[i].y;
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

// The walk over the keys on tensor cores. A subgroup's eight teams share each step; keys and values go from
// the cache straight into operand registers, a step ahead of their use.
#include "fragments.glsl"

const uint BLOCKS = STEP_KEYS / 16, BLOCK_LOADS = DIM / 16, KEY_LOADS = 2 * PIECES, VALUE_LOADS = 2 * VALUE_PIECES;
const bool KEYS_AHEAD = KEY_LOADS <= (QUERIES == 1 ? 16 : 8);  // as far as registers allow

uvec4 queries[2][PIECES], keys[BLOCKS][KEY_LOADS], values[BLOCKS][VALUE_LOADS];
Fragment products[BLOCKS * 2], running[VALUE_PIECES * 4];
vec4 scales[2][BLOCKS];
uvec2 this_page, next_page;

void start_query(const uint q, const uint p, Piece query) {
  if (q == 0) queries[1][p] = uvec4(0);
  queries[q][p] = uvec4(pack_halves(query.low), pack_halves(query.high));
}

void start_sums(const uint q, const uint p, Piece sums) {
  UNROLLED(n, q == 0 ? 4 : 0) running[p * 4 + n] = Fragment(0.0);
  UNROLLED(i, 8) running[p * 4 + i / 2][q * 2 + i % 2] = i < 4 ? sums.low[i % 4] : sums.high[i % 4];
}

Piece read_sums(const uint q, const uint p) {
  Piece sums;
  UNROLLED(i, 4) {
    sums.low[i] = running[p * 4 + i / 2][q * 2 + i % 2];
    sums.high[i] = running[p * 4 + 2 + i / 2][q * 2 + i % 2];
  }
  return sums;
}

uvec4 load_operands(uvec2 step, uint i) {
  return EIGHT_BIT ? uvec4(CachedWords2(step).at[i * 32], 0, 0) : CachedWords4(step).at[i * 32];
}

void load_step(uvec2 page, const bool is_value, uint first) {
  const uvec2 head = head_address(page, kv_head);
  const uint start = cache_place(is_value, first % PAGE_TOKENS, 0) + (is_value || JOINT ? slice() * VALUE_LOADS * 256 : 0);
  const uvec2 step = advance(head, (start + THREAD % 32 * 8) * NUMBER_BYTES);
  UNROLLED(b, BLOCKS) {
    UNROLLED(i, KEY_LOADS) if (!is_value) keys[b][i] = load_operands(step, b * BLOCK_LOADS + i);
    UNROLLED(i, VALUE_LOADS) if (is_value) values[b][i] = load_operands(step, b * BLOCK_LOADS + i);
  }
  UNROLLED(b, EIGHT_BIT ? BLOCKS : 0)
    scales[uint(is_value)][b] = uintBitsToFloat(CachedWords4(head).at[scale_place(is_value, first % PAGE_TOKENS + b * 16) / 4 + THREAD % 4]);
}

// One of the two operands in a load. 8-bit levels come divided by 128, so that their scales stay in f16's range.
uvec2 operand(uvec4 loaded, const uint i) {
  if (!EIGHT_BIT) return i == 0 ? loaded.xy : loaded.zw;
  const uvec2 halves = uvec2(loaded[i], loaded[i] >> 8) & 0x00ff00ffu | 0x48004800u;  // 8 + byte / 128
  return uvec2(packFloat2x16(unpackFloat2x16(halves.x) - 9.0hf), packFloat2x16(unpackFloat2x16(halves.y) - 9.0hf));
}

float scale_of(const bool is_value, const uint i) { return EIGHT_BIT ? 128 * scales[uint(is_value)][i / 4][i % 4] : 1; }

void start_walk() {
  const uint first = first_key + key_team() * STEP_KEYS;
  if (first >= end_key) return;
  this_page = page_of(first);
  next_page = page_of(first + KEY_TEAMS * STEP_KEYS);
  if (KEYS_AHEAD) load_step(this_page, false, first);
  load_step(this_page, true, first);
}

uint key_of(uint first, uint i) { return first + i / 4 * 16 + THREAD % 4 * 4 + i % 4; }

// Stale memory may hold NaN, which a weight of zero would not hide.
void clear_values_past_end(uint first) {
  UNROLLED(b, BLOCKS) {
    const uvec4 live = uvec4(lessThan(key_of(first, b * 4) + uvec4(0, 1, 2, 3), uvec4(end_key))) * 0xffffu;
    UNROLLED(i, EIGHT_BIT ? 0 : VALUE_LOADS) values[b][i] &= (live.xz | live.yw << 16).xyxy;
    if (EIGHT_BIT) scales[1][b] = mix(vec4(0), scales[1][b], bvec4(live));
  }
}

shared vec4 slice_scores[JOINT ? 2 * BLOCKS * 2 * THREADS : 1];  // [side][fragment][thread]

// Steps take turns on two sides, so one barrier is enough.
void add_slices(uint side) {
  const uint start = side * BLOCKS * 2 * THREADS, apart = THREADS / SLICES;
  UNROLLED(n, BLOCKS * 2)
    slice_scores[start + n * THREADS + THREAD] = vec4(products[n][0], products[n][1], products[n][2], products[n][3]);
  barrier();
  UNROLLED(n, BLOCKS * 2) {
    vec4 sum = slice_scores[start + n * THREADS + THREAD % apart];
    UNROLLED(s, SLICES - 1) sum += slice_scores[start + n * THREADS + (s + 1) * apart + THREAD % apart];
    UNROLLED(i, 4) products[n][i] = sum[i];
  }
}

void walk_keys() {
  UNROLLED(q, QUERIES) if (THREAD % 4 != 0) total[q] = 0;  // each lane keeps a share until the end
  const uint first_token = THREAD / 32 % (QUERY_TEAMS / 8) * 8 * QUERIES / TILE_HEADS;
  const uint first_own = tile.first_index + first_token, last_own = first_own + 8 * QUERIES - 1;
#ifdef EMULATED
  const uint stop = end_key;
#else
  const uint stop = JOINT ? end_key : first_token >= tile.tokens ? 0 : min(end_key, end_seen(last_own));
#endif

  for (uint first = first_key + key_team() * STEP_KEYS; first < stop; first += KEY_TEAMS * STEP_KEYS) {
    if (!KEYS_AHEAD) load_step(this_page, false, first);
    UNROLLED(n, BLOCKS * 2) products[n] = Fragment(0.0);
    UNROLLED(p, PIECES) {
      const uvec4 upper = queries[0][p], lower = queries[1][p];
      UNROLLED(n, BLOCKS * 2) products[n] = multiply_add(uvec4(upper.xy, lower.xy), operand(keys[n / 2][p * 2 + n % 2], 0), products[n]);
      UNROLLED(n, BLOCKS * 2) products[n] = multiply_add(uvec4(upper.zw, lower.zw), operand(keys[n / 2][p * 2 + n % 2], 1), products[n]);
    }
    float key_scales[BLOCKS * 4];
    UNROLLED(i, BLOCKS * 4) key_scales[i] = scale_of(false, i);
    const uint next = first + KEY_TEAMS * STEP_KEYS;
    this_page = next_page;
    if (KEYS_AHEAD && next < stop) load_step(this_page, false, next);
    if (next < stop) next_page = page_of(next + KEY_TEAMS * STEP_KEYS);
    if (JOINT) add_slices(first / STEP_KEYS % 2);

    float scores[2][BLOCKS * 4], peaks[QUERIES];
    UNROLLED(q, 2) UNROLLED(i, BLOCKS * 4)
      scores[q][i] = q < QUERIES ? biased(products[i / 2][q * 2 + i % 2] * key_scales[i], q, key_of(first, i)) : 0;
    const uint last = first + STEP_KEYS - 1;
    if (last >= end_key || last >= end_seen(first_own) || (WINDOW != 0 && first + WINDOW <= last_own)) {
      UNROLLED(q, QUERIES) UNROLLED(i, BLOCKS * 4) scores[q][i] = masked(scores[q][i], q, key_of(first, i));
      if (last >= end_key) clear_values_past_end(first);
    }
    bool rises = false;
    UNROLLED(q, QUERIES) {
      peaks[q] = reference[q];
      UNROLLED(i, BLOCKS * 4) peaks[q] = max(peaks[q], scores[q][i]);
      rises = rises || peaks[q] > reference[q] + SLACK;
    }
    if (subgroupAny(rises)) {
      UNROLLED(q, QUERIES) {
        const float peak = team_max(peaks[q], 4), kept = exp2(reference[q] - peak);
        UNROLLED(n, VALUE_PIECES * 4) UNROLLED(i, 2) running[n][q * 2 + i] *= kept;
        total[q] *= kept, reference[q] = peak;
      }
    }
    UNROLLED(q, QUERIES) UNROLLED(i, BLOCKS * 4) {
      const float weight = exp2(scores[q][i] - reference[q]);
      total[q] += weight, scores[q][i] = weight * scale_of(true, i);
    }

    UNROLLED(b, BLOCKS) {
      uvec4 weights;
      UNROLLED(i, 4) weights[i] = packHalf2x16(vec2(scores[i / 2][b * 4 + i % 2 * 2], scores[i / 2][b * 4 + i % 2 * 2 + 1]));
      UNROLLED(n, VALUE_PIECES * 4)
        running[n] = multiply_add(weights, operand(values[b][n / 2], n % 2), running[n]);
    }
    if (next < stop) load_step(this_page, true, next);
  }
  UNROLLED(q, QUERIES) total[q] = team_sum(total[q], 4);
}

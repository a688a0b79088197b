// The end of a matrix product. Sums leave through shared memory, PASS_TOKENS at a time, so that each thread
// gets four neighbouring outputs and whole cache lines are written. The kernel gives put_pass(), leaving()
// and gather_parts().
#include "cache.glsl"
#include "prepared.glsl"
layout(constant_id = 61) const bool ALIGNED = true;    // rows of the output are whole vectors
layout(constant_id = 62) const uint PREPARED_FOR = 0;  // not 0: write f16 for a matrix with items of this size
layout(constant_id = 63) const bool STORES = false;    // columns past the queries go to a 16-bit cache, as they are
layout(constant_id = 64) const uint LAST_COLUMNS = 0;  // past a multiple of 128, if PREPARED_FOR

const uint ACROSS_TILE = TILE_ROWS / (GATED ? 8 : 4);  // vectors of outputs
const uint PASS_VECTORS = CEIL_DIV(PASS_TOKENS * ACROSS_TILE, THREADS);  // a thread

const uint FIRST_VALUE = (HEADS + KV_HEADS) * HEAD_DIM;
const bool VALUES_APART = STORES && FRAGMENT_ORDER;

vec4 load_vector(Floats from, uint token, uint column) {
  if (ALIGNED) return Floats4(from).at[(token * stride + column) / 4];
  vec4 x;
  UNROLLED(i, 4) x[i] = from.at[token * stride + min(column + i, columns - 1)];
  return x;
}

// The threads with a row's last columns also write the zeros that pad it.
void store_prepared(uint token, uint column, uvec2 halves) {
  const bool pads = LAST_COLUMNS != 0 && column + LAST_COLUMNS >= columns;
  do {
    Words2(result).at[prepared_piece(token, column, columns, PREPARED_FOR) * 2 + column / 4 % 2] = halves;
    halves = uvec2(0), column += LAST_COLUMNS;
  } while (pads && column < columns - LAST_COLUMNS + 128);
}

void store_vector(uint token, uint column, vec4 x) {
  if (PREPARED_FOR != 0)
    store_prepared(token, column, pack_halves(x));
  else if (ALIGNED)
    Floats4(result).at[(token * stride + column) / 4] = x;
  else
    UNROLLED(i, 4) if (column + i < columns) result.at[token * stride + column + i] = x[i];
}

uvec2 cache_head(uvec2 page, uint column) { return head_address(page, (column / HEAD_DIM - HEADS) % KV_HEADS); }

// In fragment order a value's neighbours in memory are other tokens', so here neighbouring threads take those.
void store_values(uint first_token) {
  const uint slot = THREAD % PASS_TOKENS, token = first_token + slot;
  if (token >= tokens) return;
  const Row about = rows.at[token];
  const float scale = ROW_SCALES ? row_scales.at[token] : 1;
  UNROLLED(i, PASS_VECTORS) {
    const uint vector = (i * THREADS + THREAD) / PASS_TOKENS, column = ROW_TILE * TILE_ROWS + vector * 4;
    if (vector >= ACROSS_TILE || column < FIRST_VALUE || column >= columns) continue;
    const vec4 x = leaving(slot, vector) * scale + (BIAS ? FixedFloats4(bias).at[column / 4] : vec4(0));
    UNROLLED(j, 4) store_in_cache(cache_head(about.page, column), true, about.index % PAGE_TOKENS, column % HEAD_DIM + j, x[j]);
  }
}

void store_cached_vector(uvec2 page, uint index, uint column, vec4 x) {
  const uint place = cache_place(column >= FIRST_VALUE, index % PAGE_TOKENS, column % HEAD_DIM);
  Words2(cache_head(page, column)).at[place / 4] = pack_halves(vec4(storable(x.x), storable(x.y), storable(x.z), storable(x.w)));
}

void store_tile() {
  const uint across = THREAD % ACROSS_TILE, vector = GATED ? across / 2 * 4 + across % 2 : across;
  const uint row = ROW_TILE * TILE_ROWS + vector * 4, column = column_of(row);
  const bool has_columns = column < (VALUES_APART ? FIRST_VALUE : columns), stores = STORES && !is_void();
  const bool to_cache = stores && column >= HEADS * HEAD_DIM;
  vec4 biases[2];
  UNROLLED(i, 2) biases[i] = BIAS && has_columns && (i == 0 || GATED) ? FixedFloats4(bias).at[expert * groups * 2 + row / 4 + 2 * i] : vec4(0);

  float peak = 0;
  [[dont_unroll]] for (uint first = 0; first < tile_tokens; first += PASS_TOKENS) {
    vec4 residuals[PASS_VECTORS];
    float scales[PASS_VECTORS];
    uvec3 places[PASS_VECTORS];
    UNROLLED(i, PASS_VECTORS) {
      const uint token = token_at(first + (i * THREADS + THREAD) / ACROSS_TILE);
      if (RESIDUAL) residuals[i] = load_vector(residual, token, has_columns ? column : 0);
      if (STORES) places[i] = uvec3(rows.at[token].page, rows.at[token].index);
      scales[i] = ROW_SCALES ? row_scales.at[token / SOURCE_PAIRS] : 1;
      if (ROUTED) places[i].x = token;
    }
    put_pass(first);
    barrier();
    UNROLLED(i, PASS_VECTORS) {
      const uint slot = (i * THREADS + THREAD) / ACROSS_TILE, token = ROUTED ? places[i].x : TOKEN_TILE * TILE_TOKENS + first + slot;
      if (slot >= PASS_TOKENS || first + slot >= tile_tokens || !has_columns) continue;
      vec4 x = leaving(slot, vector) * scales[i] + biases[0];
      UNROLLED(j, 4) x[j] = activate(x[j]);
      const vec4 up = GATED ? leaving(slot, vector + 2) * scales[i] + biases[1] : vec4(0);
      UNROLLED(j, GATED ? 4 : 0) x[j] *= up_factor(up[j]);
      if (MULTIPLY) x *= load_vector(result, token, column);
      if (RESIDUAL) x += residuals[i];
      peak = max(peak, largest(abs(x)));
      if (to_cache)
        store_cached_vector(places[i].xy, places[i].z, column, x);
      else
        store_vector(token, column, x);
    }
    if (VALUES_APART && stores && (ROW_TILE + 1) * TILE_ROWS > FIRST_VALUE) store_values(TOKEN_TILE * TILE_TOKENS + first);
    if (PASS_TOKENS == TILE_TOKENS) break;
  }
  if (PREPARED_FOR != 0 && peak > 65504) report_fault(FAULT_RANGE);
}

void finish_tile() {
  if (!SPLIT || gather_parts()) store_tile();
  publish_outputs();
}

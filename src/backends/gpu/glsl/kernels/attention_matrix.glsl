// A wide tile on cooperative matrices of the device's own size, whose elements may lie anywhere. A subgroup
// has ROWS queries. A page of keys and values is staged for all; scores pass through shared memory to the
// threads, which make them weights.
layout(constant_id = 60) const uint M = 16;
layout(constant_id = 61) const uint N = 16;
layout(constant_id = 62) const uint K = 16;

const uint ROWS = SUBGROUP / LANES, DOWN = ROWS / M, VALUE_DIM = DIM / SLICES;
// In pieces of 16 bytes. The odd one spreads rows over the banks.
const uint KEY_STRIDE = DIM / 8 + 1, VALUE_STRIDE = VALUE_DIM / 8 + 1, SCORE_STRIDE = 9, WEIGHT_STRIDE = 5;
const uint VALUES_START = PAGE_TOKENS * KEY_STRIDE;
const uint KEY_COPIES = CEIL_DIV(PAGE_TOKENS * DIM / 8, THREADS), VALUE_COPIES = CEIL_DIV(PAGE_TOKENS * VALUE_DIM / 8, THREADS);
const uint HELD = 8 / LANES;  // of a row's eight vectors in `scores`, those that a thread has

shared uvec4 staged[VALUES_START + PAGE_TOKENS * VALUE_STRIDE];  // the queries pass through first
shared vec4 scores[TILE_TOKENS * SCORE_STRIDE];
shared uvec4 weights[TILE_TOKENS * WEIGHT_STRIDE];

#define Left coopmat<float16_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
const int BY_ROWS = gl_CooperativeMatrixLayoutRowMajor, BY_COLUMNS = gl_CooperativeMatrixLayoutColumnMajor;

Left queries[DOWN][DIM / K];
Sums running[DOWN][VALUE_DIM / N];
uvec4 next_keys[KEY_COPIES], next_values[VALUE_COPIES];

uint first_row(const uint d) { return THREAD / SUBGROUP * ROWS + d * M; }
uint own_vector(const uint i) { return query_of(0) * SCORE_STRIDE + THREAD % LANES * HELD + i; }

void load_queries() {
  const float scale = uintBitsToFloat(SCALE) * LOG2_E;
  UNROLLED(part, SLICES) {
    UNROLLED(i, VALUE_DIM / 8 / LANES) {
      const uint piece = i * LANES + THREAD % LANES, d = part * VALUE_DIM + piece * 8;
      staged[query_of(0) * VALUE_STRIDE + piece] =
          uvec4(pack_halves(load_query_vector(0, d) * scale), pack_halves(load_query_vector(0, d + 4) * scale));
    }
    subgroupBarrier();
    UNROLLED(d, DOWN) UNROLLED(k, VALUE_DIM / K)
      coopMatLoad(queries[d][part * (VALUE_DIM / K) + k], staged, first_row(d) * VALUE_STRIDE + k * K / 8, VALUE_STRIDE, BY_ROWS);
    subgroupBarrier();
  }
}

uvec4 load_halves(CachedWords4 head, const bool is_value, uint key, uint d) {
  if (!EIGHT_BIT) return head.at[cache_place(is_value, min(key, end_key - 1) % PAGE_TOKENS, d) / 8];
  const Piece piece = load_cached(head, is_value, key, d);
  return uvec4(pack_halves(piece.low), pack_halves(piece.high));
}

void fetch_page(uint first) {
  CachedWords4 head = CachedWords4(head_address(page_of(first), kv_head));
  UNROLLED(i, KEY_COPIES) {
    const uint piece = i * THREADS + THREAD;
    next_keys[i] = load_halves(head, false, first + piece / (DIM / 8) % PAGE_TOKENS, piece % (DIM / 8) * 8);
  }
  UNROLLED(i, VALUE_COPIES) {
    const uint piece = i * THREADS + THREAD;
    next_values[i] = load_halves(head, true, first + piece / (VALUE_DIM / 8) % PAGE_TOKENS, slice() * VALUE_DIM + piece % (VALUE_DIM / 8) * 8);
  }
}

void stage_page() {
  barrier();
  UNROLLED(i, KEY_COPIES) {
    const uint piece = i * THREADS + THREAD, key = piece / (DIM / 8);
    if (key < PAGE_TOKENS) staged[piece + key] = next_keys[i];
  }
  UNROLLED(i, VALUE_COPIES) {
    const uint piece = i * THREADS + THREAD, key = piece / (VALUE_DIM / 8);
    if (key < PAGE_TOKENS) staged[VALUES_START + piece + key] = next_values[i];
  }
  barrier();
}

void score_page() {
  UNROLLED(n, PAGE_TOKENS / N) {
    Sums products[DOWN];
    UNROLLED(d, DOWN) products[d] = Sums(0.0);
    UNROLLED(k, DIM / K) {
      Right keys;
      coopMatLoad(keys, staged, n * N * KEY_STRIDE + k * K / 8, KEY_STRIDE, BY_COLUMNS);
      UNROLLED(d, DOWN) products[d] = coopMatMulAdd(queries[d][k], keys, products[d]);
    }
    UNROLLED(d, DOWN) coopMatStore(products[d], scores, first_row(d) * SCORE_STRIDE + n * N / 4, SCORE_STRIDE, BY_ROWS);
  }
  subgroupBarrier();
}

// Nobody knows which rows a thread's elements are in, so the factors come as a matrix too.
void rescale() {
  UNROLLED(d, DOWN) {
    Sums factors;
    coopMatLoad(factors, scores, first_row(d) * SCORE_STRIDE, SCORE_STRIDE, BY_ROWS);
    UNROLLED(n, VALUE_DIM / N) running[d][n] = running[d][n] * factors;
  }
}

void weigh_page(uint first, bool all_seen) {
  const uint first_own = first + THREAD % LANES * HELD * 4;
  vec4 x[HELD];
  UNROLLED(i, HELD) x[i] = scores[own_vector(i)];
  UNROLLED(i, HELD) UNROLLED(j, 4) x[i][j] = biased(x[i][j], 0, first_own + i * 4 + j);
  if (!all_seen) UNROLLED(i, HELD) UNROLLED(j, 4) x[i][j] = masked(x[i][j], 0, first_own + i * 4 + j);
  float peak = reference[0];
  UNROLLED(i, HELD) peak = max(peak, largest(x[i]));
  const bool rises = subgroupAny(peak > reference[0] + SLACK);
  if (rises) {
    peak = team_max(peak, LANES);
    const float kept = exp2(reference[0] - peak);
    UNROLLED(i, HELD) scores[own_vector(i)] = vec4(kept);
    total[0] *= kept, reference[0] = peak;
  }
  UNROLLED(i, HELD) x[i] = exp2(x[i] - reference[0]), total[0] += dot(x[i], vec4(1));
  UNROLLED(i, HELD / 2)
    weights[query_of(0) * WEIGHT_STRIDE + THREAD % LANES * (HELD / 2) + i] = uvec4(pack_halves(x[2 * i]), pack_halves(x[2 * i + 1]));
  subgroupBarrier();
  if (rises) rescale();
}

void add_values() {
  UNROLLED(k, PAGE_TOKENS / K) {
    Left shares[DOWN];
    UNROLLED(d, DOWN) coopMatLoad(shares[d], weights, first_row(d) * WEIGHT_STRIDE + k * K / 8, WEIGHT_STRIDE, BY_ROWS);
    UNROLLED(n, VALUE_DIM / N) {
      Right values;
      coopMatLoad(values, staged, VALUES_START + k * K * VALUE_STRIDE + n * N / 8, VALUE_STRIDE, BY_ROWS);
      UNROLLED(d, DOWN) running[d][n] = coopMatMulAdd(shares[d], values, running[d][n]);
    }
  }
}

void store_results() {
  const float sum = team_sum(total[0], LANES);
  UNROLLED(part, VALUE_DIM / 32) {
    subgroupBarrier();
    UNROLLED(d, DOWN) UNROLLED(n, 32 / N)
      coopMatStore(running[d][part * (32 / N) + n], scores, first_row(d) * SCORE_STRIDE + n * N / 4, SCORE_STRIDE, BY_ROWS);
    subgroupBarrier();
    UNROLLED(i, HELD) if (query_of(0) < tile.tokens)
      store_vector(token_of(0), head_of(0), part * 32 + (THREAD % LANES * HELD + i) * 4, scores[own_vector(i)], reference[0], sum);
  }
}

void attend_tile() {
  fetch_page(first_key);
  load_queries();
  UNROLLED(d, DOWN) UNROLLED(n, VALUE_DIM / N) running[d][n] = Sums(0.0);
  reference[0] = -1e30, total[0] = 0;
  const uint first_own = tile.first_index + first_row(0), last_own = first_own + ROWS - 1;
  const uint all_see = min(end_key, end_seen(first_own));
  // Every subgroup takes every page: on lavapipe a subgroup's barrier is the workgroup's.
  for (uint first = first_key; first < end_key; first += PAGE_TOKENS) {
    stage_page();
    if (first + PAGE_TOKENS < end_key) fetch_page(first + PAGE_TOKENS);
    score_page();
    weigh_page(first, first + PAGE_TOKENS <= all_see && (WINDOW == 0 || first + WINDOW > last_own));
    add_values();
  }
  store_results();
}

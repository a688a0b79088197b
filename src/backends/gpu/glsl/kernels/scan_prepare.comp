#version 460
// A workgroup writes the record of one chunk of one head.
#include "common.glsl"
#include "scan_chunk.glsl"

// In pieces of 16 bytes. The odd one spreads rows over the banks.
const uint ROW_STRIDE = DIM / 8 + 1, SUM_STRIDE = CHUNK / 4 + 1, SOLVED_STRIDE = CHUNK / 8 + 1;
const uint SUBGROUP_VECTORS = 16 * CHUNK / 4;

shared uvec4 rows[2 * CHUNK * ROW_STRIDE];       // Q and later V, then K
shared vec4 sums[2 * CHUNK * SUM_STRIDE];        // 16 rows for each subgroup
shared uvec4 solved[2 * CHUNK * SOLVED_STRIDE];  // what multiplies V for U, then K for -W
shared float rates[CHUNK], logs[CHUNK];          // of the decay since the chunk's start

uvec2 chunk;
Words2 record;

void put_four(uint piece, uint side, uvec2 words) { rows[piece][2 * side] = words.x, rows[piece][2 * side + 1] = words.y; }

// A token past the end neither writes nor decays.
void find_gates() {
  const uint token = chunk.x + THREAD % CHUNK, index = TAPS - 1 + min(token, chunk.y - 1);
  const float b = read_input(index, HEAD_CHANNELS), a = read_input(index, HEAD_CHANNELS + 1);
  if (THREAD < CHUNK) {
    rates[THREAD] = token < chunk.y ? sigmoid(b) : 0;
    sums[THREAD / 4][THREAD % 4] = token < chunk.y ? decay_rate.at[PIECE] * softplus(a + decay_bias.at[PIECE]) : 0;
  }
  barrier();
  float sum = 0;
  UNROLLED(t, CHUNK) sum += t <= THREAD ? sums[t / 4][t % 4] : 0;
  if (THREAD < CHUNK) logs[THREAD] = sum;
  if (THREAD == CHUNK - 1) record.at[DECAY] = uvec2(floatBitsToUint(exp(sum)));
  barrier();
}

// A subgroup's tokens of the queries, keys or values.
void convolve(uint part) {
  const uint first = chunk.x + WORKER * OWN_TOKENS;
  vec4 x[ROUNDS][OWN_TOKENS];
  UNROLLED(round, ROUNDS) {
    const uint d = (round * LANES + THREAD % LANES) * 4;
    const bool exists = d < (part < 2 ? KEY_DIM : VALUE_DIM);
    const uint i = exists ? part * KEY_DIM + d : 0, column = column_of(i);
    vec4 inputs[TAPS - 1 + OWN_TOKENS], taps[TAPS];
    UNROLLED(t, TAPS - 1 + OWN_TOKENS) inputs[t] = read_vector(first + t - (TAPS - 1), column);
    UNROLLED(tap, TAPS) UNROLLED(e, 4) taps[tap][e] = convolution.at[(column + e) * TAPS + tap];
    if (first < TAPS - 1 + span.accepted) UNROLLED(t, OWN_TOKENS)
      if (first + t < TAPS - 1 + span.accepted) UNROLLED(e, 4) inputs[t][e] = history(first + t, i + e);
    UNROLLED(t, OWN_TOKENS) {
      vec4 sum = vec4(0);
      UNROLLED(tap, TAPS) sum += inputs[t + tap] * taps[tap];
      x[round][t] = exists ? silu(sum) : vec4(0);
    }
  }
  UNROLLED(t, OWN_TOKENS) {
    const uint row = WORKER * OWN_TOKENS + t;
    float scale = 1;
    if (part < 2) {
      float squares = 0;
      UNROLLED(round, ROUNDS) squares += dot(x[round][t], x[round][t]);
      scale = inversesqrt(team_sum(squares, LANES) + 1e-6);
    }
    const float decay = exp(part == 0 ? logs[row] : logs[CHUNK - 1] - logs[row]);
    UNROLLED(round, ROUNDS) if (THREAD % SUBGROUP < LANES) {
      const uint vector = round * LANES + THREAD % LANES;
      put_four((part % 2 * CHUNK + row) * ROW_STRIDE + vector / 2, vector % 2, pack_halves(x[round][t] * scale));
      if (part < 2) record.at[record_place(QUERIES + part * CHUNK + row, vector * 4)] = pack_halves(x[round][t] * (scale * decay));
    }
  }
}

void store_sums(Sums products, const uint d, const uint n) {
  coopMatStore(products, sums, (WORKER * 16 + d * M) * SUM_STRIDE + n * N / 4, SUM_STRIDE, BY_ROWS);
}

// Q K^T becomes P in the record, and K K^T becomes A in `sums`.
void score() {
  UNROLLED(d, 16 / M) UNROLLED(n, CHUNK / N) {
    Sums products = Sums(0.0);
    [[dont_unroll]] for (uint k = 0; k < DIM / 32; ++k) UNROLLED(step, 32 / K) {
      Left left;
      Right keys;
      coopMatLoad(left, rows, (WORKER * 16 + d * M) * ROW_STRIDE + k * 4 + step * K / 8, ROW_STRIDE, BY_ROWS);
      coopMatLoad(keys, rows, (CHUNK + n * N) * ROW_STRIDE + k * 4 + step * K / 8, ROW_STRIDE, BY_COLUMNS);
      products = coopMatMulAdd(left, keys, products);
    }
    store_sums(products, d, n);
  }
  barrier();
  UNROLLED(round, SUBGROUP_VECTORS / SUBGROUP) {
    const uint vector = round * SUBGROUP + THREAD % SUBGROUP, row = WORKER * 16 + vector / 8, i = row % CHUNK, j = vector % 8 * 4;
    vec4 x = sums[row * SUM_STRIDE + vector % 8];
    UNROLLED(e, 4) x[e] = j + e <= i ? x[e] * exp(logs[i] - logs[j + e]) : 0;
    if (row < CHUNK) record.at[score_place(i, j)] = pack_halves(x); else sums[row * SUM_STRIDE + vector % 8] = x * rates[i];
  }
}

// A thread has a column of the inverse of I + A, which it writes as a row.
void solve() {
  float inverse[CHUNK];
  UNROLLED(i, CHUNK) {
    vec4 sum = vec4(0);
    UNROLLED(j, i) sum[j % 4] += sums[(CHUNK + i) * SUM_STRIDE + j / 4][j % 4] * inverse[j];
    inverse[i] = float(i == THREAD) - dot(sum, vec4(1));
  }
  UNROLLED(kind, 2) {
    const float factor = rates[THREAD] * (kind == 0 ? 1 : -exp(logs[THREAD]));
    UNROLLED(piece, CHUNK / 8) {
      uvec4 words;
      UNROLLED(e, 4) words[e] = packHalf2x16(vec2(inverse[8 * piece + 2 * e], inverse[8 * piece + 2 * e + 1]) * factor);
      solved[(kind * CHUNK + THREAD) * SOLVED_STRIDE + piece] = words;
    }
  }
}

void multiply_solved() {
  const uint kind = WORKER / 2, down = WORKER % 2 * 16;
  Left factors[16 / M][CHUNK / K];
  UNROLLED(d, 16 / M) UNROLLED(k, CHUNK / K)
    coopMatLoad(factors[d][k], solved, (kind * CHUNK + k * K) * SOLVED_STRIDE + (down + d * M) / 8, SOLVED_STRIDE, BY_COLUMNS);
  [[dont_unroll]] for (uint first = 0; first < DIM; first += 32) {
    UNROLLED(d, 16 / M) UNROLLED(n, 32 / N) {
      Sums products = Sums(0.0);
      UNROLLED(k, CHUNK / K) {
        Right columns;
        coopMatLoad(columns, rows, (kind * CHUNK + k * K) * ROW_STRIDE + (first + n * N) / 8, ROW_STRIDE, BY_ROWS);
        products = coopMatMulAdd(factors[d][k], columns, products);
      }
      store_sums(products, d, n);
    }
    subgroupBarrier();
    UNROLLED(round, SUBGROUP_VECTORS / SUBGROUP) {
      const uint vector = round * SUBGROUP + THREAD % SUBGROUP;
      record.at[record_place((kind == 0 ? CHANGES : RECALLS) + down + vector / 8, first + vector % 8 * 4)] =
          pack_halves(sums[(WORKER * 16 + vector / 8) * SUM_STRIDE + vector % 8]);
    }
    subgroupBarrier();
  }
}

void main() {
  chunk = find_chunk();
  record = Words2(record_of(gl_WorkGroupID.y));
  find_gates();
  [[dont_unroll]] for (uint part = 0; part < 3; ++part) {
    if (part == 2) barrier(), score();
    convolve(part);
  }
  barrier();
  if (THREAD < CHUNK) solve();
  barrier();
  multiply_solved();
}

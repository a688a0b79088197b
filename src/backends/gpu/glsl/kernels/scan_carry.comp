#version 460
// A workgroup takes 32 columns of one head's matrix through a span's chunks. A subgroup has 32 of its rows, and
// multiplies 16 rows of -W or of Q by all of it. Operands come straight from the next record.
#include "common.glsl"
#include "scan_chunk.glsl"

const uint SUM_STRIDE = 9, HALF_STRIDE = 5;  // in pieces of 16 bytes; the odd one spreads rows over the banks
const uint PIECES = CEIL_DIV(16 * 4, SUBGROUP);  // that a thread has of 16 rows

shared vec4 sums[4 * 16 * SUM_STRIDE];
shared uvec4 halves[(DIM + CHUNK) * HALF_STRIDE];  // the matrix, then the chunk's changes

Sums matrix[32 / M][32 / N];
Left readers[16 / M][DIM / K], keys[32 / M][CHUNK / K], scores[16 / M][CHUNK / K];
uvec4 values[PIECES];
float decay;

#define FIRST_COLUMN (gl_WorkGroupID.z * 32)
uint own_row(const uint i) { return (i * SUBGROUP + THREAD % SUBGROUP) / 4; }
uint change_place(const uint i) { return record_place(CHANGES + WORKER % 2 * 16 + own_row(i), FIRST_COLUMN + THREAD % 4 * 8) / 2; }

uint matrix_place(const uint d, const uint n) {
  const uint key = WORKER * 32 + d * M;
  return (key / 16 * VALUES + FIRST_COLUMN + n * N) * 16 + key % 16;
}

void fetch_readers(CachedWords4 record) {
  UNROLLED(d, 16 / M) UNROLLED(k, DIM / K) coopMatLoad(readers[d][k], record.at, record_place(WORKER * 16 + d * M, k * K) / 2, 2, BY_ROWS);
}

void fetch_rest(CachedWords4 record) {
  UNROLLED(k, CHUNK / K) {
    UNROLLED(d, 32 / M) coopMatLoad(keys[d][k], record.at, record_place(DECAYED_KEYS + k * K, WORKER * 32 + d * M) / 2, 2, BY_COLUMNS);
    UNROLLED(d, 16 / M) coopMatLoad(scores[d][k], record.at, score_place(WORKER % 2 * 16 + d * M, k * K) / 2, 2, BY_ROWS);
  }
  if (WORKER < 2) UNROLLED(i, PIECES) values[i] = record.at[change_place(i)];
  decay = uintBitsToFloat(record.at[DECAY / 2].x);
}

// Sums become f16 through shared memory, 16 rows at a time: no device need have matrices of f16 sums.
void put_sums(Sums products, const uint d, const uint n) {
  coopMatStore(products, sums, (WORKER * 16 + d * M) * SUM_STRIDE + n * N / 4, SUM_STRIDE, BY_ROWS);
}

vec4 own_sums(const uint i, const uint side) { return sums[(WORKER * 16 + own_row(i)) * SUM_STRIDE + THREAD % 4 * 2 + side]; }
uvec4 own_halves(const uint i) { return uvec4(pack_halves(own_sums(i, 0)), pack_halves(own_sums(i, 1))); }

void take_chunk(uvec2 record, CachedWords4 next) {
  UNROLLED(part, 2) {
    UNROLLED(d, 16 / M) UNROLLED(n, 32 / N) put_sums(matrix[part * (16 / M) + d][n], d, n);
    subgroupBarrier();
    UNROLLED(i, PIECES) halves[(WORKER * 32 + part * 16 + own_row(i)) * HALF_STRIDE + THREAD % 4] = own_halves(i);
    subgroupBarrier();
  }
  barrier();

  Sums found[16 / M][32 / N];
  Right columns;
  UNROLLED(d, 16 / M) UNROLLED(n, 32 / N) found[d][n] = Sums(0.0);
  UNROLLED(k, DIM / K) UNROLLED(n, 32 / N) {
    coopMatLoad(columns, halves, k * K * HALF_STRIDE + n * N / 8, HALF_STRIDE, BY_ROWS);
    UNROLLED(d, 16 / M) found[d][n] = coopMatMulAdd(readers[d][k], columns, found[d][n]);
  }
  fetch_readers(next);
  UNROLLED(d, 16 / M) UNROLLED(n, 32 / N) put_sums(found[d][n], d, n);
  subgroupBarrier();
  if (WORKER < 2) UNROLLED(i, PIECES)
    halves[(DIM + WORKER * 16 + own_row(i)) * HALF_STRIDE + THREAD % 4] =
        uvec4(pack_halves(own_sums(i, 0) + unpack_halves(values[i].xy)), pack_halves(own_sums(i, 1) + unpack_halves(values[i].zw)));
  barrier();

  UNROLLED(d, 32 / M) UNROLLED(n, 32 / N) matrix[d][n] = matrix[d][n] * decay;
  UNROLLED(k, CHUNK / K) UNROLLED(n, 32 / N) {
    coopMatLoad(columns, halves, (DIM + k * K) * HALF_STRIDE + n * N / 8, HALF_STRIDE, BY_ROWS);
    UNROLLED(d, 32 / M) matrix[d][n] = coopMatMulAdd(keys[d][k], columns, matrix[d][n]);
    UNROLLED(d, 16 / M) found[d][n] = coopMatMulAdd(scores[d][k], columns, found[d][n]);
  }
  fetch_rest(next);
  UNROLLED(d, 16 / M) UNROLLED(n, 32 / N) put_sums(found[d][n], d, n);
  subgroupBarrier();
  if (WORKER >= 2) UNROLLED(i, PIECES) Words4(record).at[change_place(i)] = own_halves(i);
  subgroupBarrier();
}

void main() {
  span = spans.at[gl_WorkGroupID.y];
  const bool has_rows = WORKER * 32 < KEYS, keeps = span.write_state != 0 && !is_void();
  UNROLLED(d, 32 / M) UNROLLED(n, 32 / N) {
    matrix[d][n] = Sums(0.0);
    if (has_rows && span.read_state != 0) coopMatLoad(matrix[d][n], Floats(piece_in(span.read_state)).at, matrix_place(d, n), 16, BY_COLUMNS);
  }
  fetch_readers(CachedWords4(record_of(span.first_chunk)));
  fetch_rest(CachedWords4(record_of(span.first_chunk)));
  [[dont_unroll]] for (uint chunk = 0; chunk < span.chunks; ++chunk) {
    take_chunk(record_of(span.first_chunk + chunk), CachedWords4(record_of(span.first_chunk + min(chunk + 1, span.chunks - 1))));
    if (keeps && has_rows && chunk == (decided() - 1) / CHUNK) {
      Floats kept = Floats(piece_in(span.write_state));
      UNROLLED(d, 32 / M) UNROLLED(n, 32 / N) coopMatStore(matrix[d][n], kept.at, matrix_place(d, n), 16, BY_COLUMNS);
    }
  }
}

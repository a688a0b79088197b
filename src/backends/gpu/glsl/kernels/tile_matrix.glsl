// matmul_tiled's products on cooperative matrices of M rows, N tokens and K columns, whose elements may lie
// anywhere. A subgroup has DOWN x ACROSS of them.
layout(constant_id = 40) const uint M = 16;
layout(constant_id = 41) const uint N = 16;
layout(constant_id = 42) const uint K = 16;

const uint DOWN = TILE_ROWS / ROW_WORKERS / M, ACROSS = TILE_TOKENS / (SUBGROUPS / ROW_WORKERS) / N;
const uint STRIDE = 5;  // a row's four pieces, and one that spreads rows over the banks
// Products are read out through shared memory, 16 rows by N tokens at a time.
const uint BLOCK_PAIRS = 8 * N / SUBGROUP, BLOCKS_DOWN = DOWN * M / 16;
const uint PAIRS = ACROSS * BLOCKS_DOWN * BLOCK_PAIRS;

shared uvec4 staged_weights[TILE_ROWS * STRIDE], staged_inputs[TILE_TOKENS * STRIDE];
shared float unpacking[SUBGROUPS * 16 * N];
coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator> products[ACROSS][DOWN];

#define Piece uvec4
Piece load_piece(uint index) { return source.at[index]; }
void stage_piece(uint token, Piece piece) { staged_inputs[token * STRIDE + THREAD % 4] = piece; }
void stage_weights(uint row, Item item, const uint slab) {
  staged_weights[row * STRIDE + THREAD % 4] = item_halves(item, slab);
}

uint first_row() { return THREAD / SUBGROUP % ROW_WORKERS * DOWN * M; }
uint first_token() { return THREAD / SUBGROUP / ROW_WORKERS * ACROSS * N; }

uvec2 place(uint i) {
  const uint block = i / BLOCK_PAIRS, pair = i % BLOCK_PAIRS * SUBGROUP + THREAD % SUBGROUP;
  return uvec2(first_token() + block / BLOCKS_DOWN * N + pair / 8, first_row() + block % BLOCKS_DOWN * 16 + pair % 8);
}

void clear_products() {
  UNROLLED(a, ACROSS) UNROLLED(d, DOWN) products[a][d] = coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>(0.0);
}

void multiply_step(uint k) {
  coopmat<float16_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA> w[DOWN];
  coopmat<float16_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB> x;
  UNROLLED(d, DOWN)
    coopMatLoad(w[d], staged_weights, (first_row() + d * M) * STRIDE + k * K / 8, STRIDE, gl_CooperativeMatrixLayoutRowMajor);
  UNROLLED(a, ACROSS) {
    coopMatLoad(x, staged_inputs, (first_token() + a * N) * STRIDE + k * K / 8, STRIDE, gl_CooperativeMatrixLayoutColumnMajor);
    UNROLLED(d, DOWN) products[a][d] = coopMatMulAdd(w[d], x, products[a][d]);
  }
}

// Only lavapipe has K = 8, and it takes many seconds to compile that many products in a row.
void multiply_slab() {
  UNROLLED(k, K == 8 ? 0 : 32 / K) multiply_step(k);
  [[dont_unroll]] for (uint k = 0; K == 8 && k < 4; ++k) multiply_step(k);
}

void read_products(out vec2 sums[PAIRS]) {
  const uint base = THREAD / SUBGROUP * 16 * N;
  UNROLLED(a, ACROSS) UNROLLED(block, BLOCKS_DOWN) {
    subgroupBarrier();
    UNROLLED(d, 16 / M)
      coopMatStore(products[a][block * 16 / M + d], unpacking, base + d * M, 16, gl_CooperativeMatrixLayoutColumnMajor);
    subgroupBarrier();
    UNROLLED(i, BLOCK_PAIRS) {
      const uint pair = i * SUBGROUP + THREAD % SUBGROUP, at = base + pair / 8 * 16 + pair % 8;
      sums[(a * BLOCKS_DOWN + block) * BLOCK_PAIRS + i] = vec2(unpacking[at], unpacking[at + 8]);
    }
  }
}

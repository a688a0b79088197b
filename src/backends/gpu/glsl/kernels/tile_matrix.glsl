// matmul_tiled's products on cooperative matrices of M rows, N tokens and K columns, whose elements may lie
// anywhere. A subgroup has DOWN x ACROSS of them.
layout(constant_id = 40) const uint M = 16;
layout(constant_id = 41) const uint N = 16;
layout(constant_id = 42) const uint K = 16;
layout(constant_id = 43) const uint SIDES = 1;

const uint DOWN = TILE_ROWS / ROW_WORKERS / M, ACROSS = TILE_TOKENS / (SUBGROUPS / ROW_WORKERS) / N;
const uint STRIDE = 5;  // a row's four pieces, and one that spreads rows over the banks
const uint SIDE_PIECES = (TILE_ROWS + TILE_TOKENS) * STRIDE, PASS_STRIDE = TILE_ROWS / 4 + 1;

#define Sums coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
Sums products[ACROSS][DOWN];
// Each side has the weights' rows, then the tokens. In the end the sums leave through it.
shared uvec4 staged[SIDES * SIDE_PIECES > PASS_TOKENS * PASS_STRIDE ? SIDES * SIDE_PIECES : PASS_TOKENS * PASS_STRIDE];

uint weights_at(uint row) { return side * SIDE_PIECES + row * STRIDE; }
uint inputs_at(uint token) { return weights_at(TILE_ROWS + token); }

#define Piece uvec4
Piece load_piece(uint index) { return source.at[index]; }
void stage_piece(uint token, Piece piece) { staged[inputs_at(token) + THREAD % 4] = piece; }
void stage_weights(uint row, Item item, const uint slab) {
  staged[weights_at(row) + THREAD % 4] = item_halves(item, slab);
}

uint first_row() { return THREAD / SUBGROUP % ROW_WORKERS * DOWN * M; }
uint first_token() { return THREAD / SUBGROUP / ROW_WORKERS * ACROSS * N; }

void clear_products() { UNROLLED(a, ACROSS) UNROLLED(d, DOWN) products[a][d] = Sums(0.0); }

void multiply_step(uint k) {
  coopmat<float16_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA> w[DOWN];
  coopmat<float16_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB> x;
  UNROLLED(d, DOWN)
    coopMatLoad(w[d], staged, weights_at(first_row() + d * M) + k * K / 8, STRIDE, gl_CooperativeMatrixLayoutRowMajor);
  UNROLLED(a, ACROSS) {
    coopMatLoad(x, staged, inputs_at(first_token() + a * N) + k * K / 8, STRIDE, gl_CooperativeMatrixLayoutColumnMajor);
    UNROLLED(d, DOWN) products[a][d] = coopMatMulAdd(w[d], x, products[a][d]);
  }
}

// Only lavapipe has K = 8, and it takes many seconds to compile that many products in a row.
void multiply_slab() {
  UNROLLED(k, K == 8 ? 0 : 32 / K) multiply_step(k);
  [[dont_unroll]] for (uint k = 0; K == 8 && k < 4; ++k) multiply_step(k);
}

void read_products() {}

vec4 leaving(uint slot, uint vector) { return uintBitsToFloat(staged[slot * PASS_STRIDE + vector]); }

void put_pass(uint first) {
  barrier();
  UNROLLED(a, ACROSS) if ((first_token() + a * N) / PASS_TOKENS == first / PASS_TOKENS) {
    const uint start = (first_token() + a * N) % PASS_TOKENS * PASS_STRIDE + first_row() / 4;
    UNROLLED(d, DOWN) coopMatStore(products[a][d], staged, start + d * M / 4, PASS_STRIDE, gl_CooperativeMatrixLayoutColumnMajor);
  }
}

// Parts are added in a fixed order, so the result does not depend on which comes last.
bool gather_parts() {
  const uint tile = gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x, count = gl_NumWorkGroups.z;
  const uint part_floats = TILE_ROWS * TILE_TOKENS, first = tile * count * part_floats + THREAD / SUBGROUP * (part_floats / SUBGROUPS);
  Floats all = Floats(parts);
  UNROLLED(i, ACROSS * DOWN)
    coopMatStore(products[i / DOWN][i % DOWN], all.at, first + gl_WorkGroupID.z * part_floats + i * M * N, N, gl_CooperativeMatrixLayoutRowMajor);
  if (!arrives_last(tile, count)) return false;
  clear_products();
  for (uint part = 0; part < count; ++part) UNROLLED(i, ACROSS * DOWN) {
    Sums addend;
    coopMatLoad(addend, all.at, first + part * part_floats + i * M * N, N, gl_CooperativeMatrixLayoutRowMajor);
    products[i / DOWN][i % DOWN] += addend;
  }
  return true;
}

// matmul_tiled's products in float32. A thread has the same row of GROUPS groups, for TOKENS tokens.
const uint TOKEN_WORKERS = THREADS / ROW_WORKERS;
const uint GROUPS = TILE_ROWS / ROW_WORKERS, TOKENS = TILE_TOKENS / TOKEN_WORKERS;
const uint PAIRS = GROUPS / 2 * TOKENS;

// [vector of the slab][row or token]; the padding spreads a row's four writers over the banks.
shared vec4 staged_weights[8][TILE_ROWS + 1], staged_inputs[8][TILE_TOKENS + 1];
float products[TOKENS][GROUPS];

struct Piece {
  uvec4 first, second;
};

Piece load_piece(uint index) { return Piece(source.at[2 * index], source.at[2 * index + 1]); }

void stage_piece(uint token, Piece piece) {
  staged_inputs[THREAD % 4 * 2][token] = uintBitsToFloat(piece.first);
  staged_inputs[THREAD % 4 * 2 + 1][token] = uintBitsToFloat(piece.second);
}

void stage_weights(uint row, Item item, const uint slab) {
  UNROLLED(i, 2) staged_weights[THREAD % 4 * 2 + i][row] = item_floats(item, 2 * slab + i);
}

uint row_of(uint g) { return (THREAD / 8 / TOKEN_WORKERS * GROUPS + g) * 8 + THREAD % 8; }
uint token_of(uint t) { return t * TOKEN_WORKERS + THREAD / 8 % TOKEN_WORKERS; }
uvec2 place(uint i) { return uvec2(token_of(i / (GROUPS / 2)), row_of(i % (GROUPS / 2) * 2)); }

void clear_products() { UNROLLED(t, TOKENS) UNROLLED(g, GROUPS) products[t][g] = 0; }

void multiply_slab() {
  [[dont_unroll]] for (uint vector = 0; vector < 8; ++vector) {
    vec4 w[GROUPS];
    UNROLLED(g, GROUPS) w[g] = staged_weights[vector][row_of(g)];
    UNROLLED(t, TOKENS) {
      const vec4 x = staged_inputs[vector][token_of(t)];
      UNROLLED(i, 4) UNROLLED(g, GROUPS) products[t][g] = fma(w[g][i], x[i], products[t][g]);
    }
  }
}

void read_products(out vec2 sums[PAIRS]) {
  UNROLLED(t, TOKENS) UNROLLED(g, GROUPS) sums[t * (GROUPS / 2) + g / 2][g % 2] = products[t][g];
}

// matmul_tiled's products in float32.
#include "tile_threads.glsl"

// [vector of the slab][row or token]; the padding spreads a row's four writers over the banks.
shared vec4 staged_weights[8][TILE_ROWS + 1], staged_inputs[8][TILE_TOKENS + 1];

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

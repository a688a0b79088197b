// matmul_tiled's products of quantised weights and 8-bit inputs. A piece is 16 numbers and their scales.
#include "int8.glsl"
#include "tile_threads.glsl"

// [piece of the slab][row or token]
shared uvec4 staged_weights[4][TILE_ROWS + 2], staged_inputs[4][TILE_TOKENS + 2];
shared vec2 weight_scales[4][TILE_ROWS + 4], input_scales[4][TILE_TOKENS + 4];

struct Piece {
  uvec4 bytes;
  vec2 scale_and_sum;
};

Piece load_piece(uint index) { return Piece(source.at[index], Floats2(row_scales).at[index]); }

void stage_piece(uint token, Piece piece) {
  staged_inputs[THREAD % 4][token] = piece.bytes, input_scales[THREAD % 4][token] = piece.scale_and_sum;
}

void stage_weights(uint row, Item item, const uint slab) {
  uvec4 bytes;
  UNROLLED(i, 4) bytes[i] = item_bytes(item, 4 * slab + i);
  const vec2 scale = item_scale(item, slab);
  staged_weights[THREAD % 4][row] = bytes;
  weight_scales[THREAD % 4][row] = vec2(scale.x, (OFFSET ? scale.y : 0) - ZERO * scale.x);
}

void multiply_slab() {
  [[dont_unroll]] for (uint piece = 0; piece < 4; ++piece) {
    uvec4 w[GROUPS];
    vec2 scales[GROUPS];
    UNROLLED(g, GROUPS) w[g] = staged_weights[piece][row_of(g)], scales[g] = weight_scales[piece][row_of(g)];
    UNROLLED(t, TOKENS) {
      const uvec4 x = staged_inputs[piece][token_of(t)];
      const vec2 scale_and_sum = input_scales[piece][token_of(t)];
      UNROLLED(g, GROUPS) {
        int product = 0;
        UNROLLED(i, 4) product += dot_bytes(w[g][i], x[i]);
        products[t][g] = fma(float(product) * scale_and_sum.x, scales[g].x, products[t][g]);
        if (!SIGNED) products[t][g] = fma(scale_and_sum.y, scales[g].y, products[t][g]);
      }
    }
  }
}

// matmul_tiled's products in plain registers. A thread has the same row of GROUPS groups, for TOKENS tokens.
const uint TOKEN_WORKERS = THREADS / ROW_WORKERS;
const uint GROUPS = TILE_ROWS / ROW_WORKERS, TOKENS = TILE_TOKENS / TOKEN_WORKERS;
const uint PAIRS = GROUPS / 2 * TOKENS;
const uint SIDES = 1;

float products[TOKENS][GROUPS];

uint row_of(uint g) { return (THREAD / 8 / TOKEN_WORKERS * GROUPS + g) * 8 + THREAD % 8; }
uint token_of(uint t) { return t * TOKEN_WORKERS + THREAD / 8 % TOKEN_WORKERS; }
uvec2 place(uint i) { return uvec2(token_of(i / (GROUPS / 2)), row_of(i % (GROUPS / 2) * 2)); }

void clear_products() { UNROLLED(t, TOKENS) UNROLLED(g, GROUPS) products[t][g] = 0; }

#include "matmul_sums.glsl"

void read_products() {
  UNROLLED(t, TOKENS) UNROLLED(g, GROUPS) sums[t * (GROUPS / 2) + g / 2][g % 2] = products[t][g];
}

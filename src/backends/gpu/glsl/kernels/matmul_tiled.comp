#version 460
// A matrix product with both operands in shared memory, a slab at a time. It multiplies with cooperative
// matrices of the device's own size (MATRIX), with 8-bit dot products (INT8_DOT), or in float32 on any device.
#include "matmul.glsl"

const uint TEAMS = THREADS / 32, TEAM_GROUPS = TILE_ROWS / 8 / TEAMS;
const uint COPIES = CEIL_DIV(TILE_TOKENS * 4, THREADS);

uint side;  // of the staging memory, if it has two: a slab then needs only one barrier

#ifdef MATRIX
#include "tile_matrix.glsl"
#elif defined(INT8_DOT)
#include "tile_int8.glsl"
#else
#include "tile_floats.glsl"
#endif
#include "matmul_output.glsl"

Piece fetched[COPIES];
uint first_pieces[COPIES];

void find_pieces() { UNROLLED(i, COPIES) first_pieces[i] = source_piece((i * THREADS + THREAD) / 4 % TILE_TOKENS) + THREAD % 4; }
void fetch(uint slab) { UNROLLED(i, COPIES) fetched[i] = load_piece(first_pieces[i] + slab * 32); }

void main() {
  if (!open_tile()) return;
  const uint first = first_chunk(), end = end_chunk(), first_group = THREAD / 32 * TEAM_GROUPS;
  Item pending[CHUNK_ITEMS][TEAM_GROUPS];
  UNROLLED(i, CHUNK_ITEMS) UNROLLED(g, TEAM_GROUPS) pending[i][g] = load_chunk_item(first_group, g, TEAM_GROUPS, first, i);
  load_codebook();
  if (!ROUTED) await_inputs();
  find_pieces();
  fetch(first * CHUNK_SLABS);

  clear_products();
  if (CODEBOOK && SIDES > 1) barrier();
  [[dont_unroll]] for (uint chunk = first; chunk < end; ++chunk) {
    UNROLLED(slab, CHUNK_SLABS) {
      side = slab % SIDES;
      if (SIDES == 1) barrier();
      UNROLLED(g, TEAM_GROUPS) {
        const Item item = settle(pending[slab % CHUNK_ITEMS][g], chunk, THREAD % 32);
        stage_weights((first_group + g) * 8 + THREAD % 32 / 4, item, QUANTISED ? slab : 0);
        if (!QUANTISED || slab == CHUNK_SLABS - 1)
          pending[slab % CHUNK_ITEMS][g] = load_chunk_item(first_group, g, TEAM_GROUPS, chunk + 1, slab % CHUNK_ITEMS);
      }
      UNROLLED(i, COPIES) if (i * THREADS + THREAD < TILE_TOKENS * 4) stage_piece((i * THREADS + THREAD) / 4, fetched[i]);
      fetch(min(chunk * CHUNK_SLABS + slab + 1, end * CHUNK_SLABS - 1));
      barrier();
      multiply_slab();
    }
  }
  read_products();
  finish_tile();
}

#version 460
// A matrix product on tensor cores, from two tokens up. Each subgroup decodes its own rows straight into
// the operand registers; only the input passes through shared memory.
#include "matmul.glsl"
#include "fragments.glsl"

layout(constant_id = 40) const uint STAGE_SLABS = 4;  // between two barriers: 1, 2 or 4

const uint GROUPS = TILE_ROWS / 8 / ROW_WORKERS;                   // a subgroup's, of eight rows
const uint EIGHTS = TILE_TOKENS / 8 / (THREADS / 32 / ROW_WORKERS);  // a subgroup's, of eight tokens
const uint STAGE_PIECES = TILE_TOKENS * 4 * STAGE_SLABS, COPIES = CEIL_DIV(STAGE_PIECES, THREADS);
const uint PAIRS = GROUPS * EIGHTS;
const uint AHEAD = LESSER(CHUNK_ITEMS, STAGE_SLABS);  // items that a group has pending

shared uvec4 staged[2][STAGE_PIECES];  // [eight tokens][slab][lane]
uvec4 fetched[COPIES];

uint first_group() { return THREAD / 32 % ROW_WORKERS * GROUPS; }
uint first_eight() { return ROW_WORKERS == THREADS / 32 ? 0 : THREAD / 32 / ROW_WORKERS * EIGHTS; }

uvec2 place(uint i) {
  return uvec2((first_eight() + i / GROUPS) * 8 + THREAD % 4 * 2 + i % 2,
               first_group() * 8 + i % GROUPS / 2 * 16 + THREAD % 32 / 4);
}

#include "matmul_sums.glsl"
#include "matmul_output.glsl"

const uint RUN = STAGE_SLABS * 32;  // pieces of eight tokens; THREADS is a multiple of it
uint first_pieces[COPIES];

void find_pieces() {
  const uint piece = THREAD % STAGE_PIECES;
  UNROLLED(i, ROUTED ? COPIES : 1)
    first_pieces[i] = source_piece((piece / RUN + i * (THREADS / RUN)) * 8 + piece % 32 / 4) + piece % RUN / 32 * 32 + piece % 4;
}

void fetch(uint slab) {
  UNROLLED(i, COPIES) {
    Words4 first = Words4(advance(uvec2(source), (first_pieces[ROUTED ? i : 0] + slab * 32) * 16));
    fetched[i] = first.at[ROUTED ? 0 : i * (THREADS / RUN) * EIGHT_PIECES];
  }
}

void stage_fetched(uint side) {
  UNROLLED(i, COPIES) {
    if (STAGE_PIECES % THREADS == 0 || i * THREADS + THREAD < STAGE_PIECES) staged[side][i * THREADS + THREAD] = fetched[i];
  }
  barrier();
}

void main() {
  if (!open_tile()) return;
  const uint first = first_chunk(), end = end_chunk();
  Item pending[AHEAD][GROUPS], current[GROUPS];
  UNROLLED(i, AHEAD) UNROLLED(g, GROUPS) pending[i][g] = load_chunk_item(first_group(), g, GROUPS, first, i);
  load_codebook();
  if (!ROUTED) await_inputs();
  find_pieces();
  fetch(first * 4);
  stage_fetched(0);

  Fragment products[EIGHTS][GROUPS / 2];
  UNROLLED(e, EIGHTS) UNROLLED(r, GROUPS / 2) products[e][r] = Fragment(0.0);
  [[dont_unroll]] for (uint chunk = first; chunk < end; ++chunk) {
    UNROLLED(slab, 4) {
      const uint side = STAGE_SLABS == 4 ? (chunk - first) % 2 : slab / STAGE_SLABS % 2;
      if (slab % STAGE_SLABS == 0) fetch(min(chunk * 4 + slab + STAGE_SLABS, end * 4 - STAGE_SLABS));
      UNROLLED(g, slab < CHUNK_ITEMS ? GROUPS : 0) {
        current[g] = settle(pending[slab % AHEAD][g], chunk, THREAD % 32);
        pending[slab % AHEAD][g] = load_chunk_item(first_group(), g, GROUPS, chunk + (slab + AHEAD) / CHUNK_ITEMS, (slab + AHEAD) % CHUNK_ITEMS);
      }
      uvec4 w[GROUPS];
      UNROLLED(g, GROUPS) w[g] = item_halves(current[g], slab);
      UNROLLED(e, EIGHTS) {
        const uvec4 x = staged[side][((first_eight() + e) * STAGE_SLABS + slab % STAGE_SLABS) * 32 + THREAD % 32];
        UNROLLED(r, GROUPS / 2) products[e][r] = multiply_add(uvec4(w[2 * r].xy, w[2 * r + 1].xy), x.xy, products[e][r]);
        UNROLLED(r, GROUPS / 2) products[e][r] = multiply_add(uvec4(w[2 * r].zw, w[2 * r + 1].zw), x.zw, products[e][r]);
      }
      if (slab % STAGE_SLABS == STAGE_SLABS - 1) stage_fetched(side ^ 1);
    }
  }

  UNROLLED(e, EIGHTS) UNROLLED(g, GROUPS)
    sums[e * GROUPS + g] = vec2(products[e][g / 2][g % 2], products[e][g / 2][g % 2 + 2]);
  finish_tile();
}

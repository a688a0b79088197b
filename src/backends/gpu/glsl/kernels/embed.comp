#version 460
// Looks up one table, or a part of its rows, and writes or adds the result. A workgroup a token.
#include "common.glsl"
#include "rows.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS;
  uvec2 matrix;
  Rows rows;
  Words sampled;
  Floats4 result;
  uint items, first_row, row_count, tokens;
  float scale;
};

#include "sync.glsl"
#include "weights.glsl"

layout(constant_id = 30) const uint TABLE = 0;  // tokens, or to be added: positions, token types

void main() {
  const uint token = gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x, vectors = CEIL_DIV(WIDTH, 4);
  const Row about = rows.at[min(token, tokens - 1)];
  load_codebook();
  barrier();
  await_inputs();
  uint row = TABLE == 0 ? uint(about.token) : TABLE == 1 ? about.position : about.token_type;
  if (TABLE == 0 && about.token < 0) row = sampled.at[-1 - about.token];
  row -= first_row;
  for (uint i = THREAD; token < tokens && row < row_count && i < ROW_ITEMS; i += THREADS) {
    const uint tile = row / 8 * TILES + i / 4, lane = row % 8 * 4 + i % 4;
    const Item item = settle(load_item(tile, lane), tile % TILES, lane);
    UNROLLED(j, ITEM_WEIGHTS / 4) {
      const uint vector = i * (ITEM_WEIGHTS / 4) + j, index = token * vectors + vector;
      if (vector < vectors) result.at[index] = item_floats(item, j) * scale + (TABLE == 0 ? vec4(0) : result.at[index]);
    }
  }
  publish_outputs();
}

// The gated delta rule for long spans, on cooperative matrices; docs/architecture.md has the algebra. A workgroup is
// four subgroups. A record holds -W, Q decayed from the chunk's start, K decayed to its end, and U, which the results
// replace: each CHUNK x DIM in 16 x 16 tiles. Then come P, and the whole chunk's decay.
#include "scan_piece.glsl"

layout(constant_id = 40) const uint M = 16;
layout(constant_id = 41) const uint N = 16;
layout(constant_id = 42) const uint K = 16;

const uint CHUNK = 32, DIM = 128, RECORD_BYTES = 69 * 512;
const uint RECALLS = 0, QUERIES = CHUNK, DECAYED_KEYS = 2 * CHUNK, CHANGES = 3 * CHUNK, SCORES = 4 * CHUNK;  // rows
const uint DECAY = 68 * 64;
// A subgroup's lanes share a token's 32 vectors, and a subgroup has 8 of a chunk's tokens.
const uint LANES = LESSER(SUBGROUP, 32), ROUNDS = 32 / LANES, OWN_TOKENS = 8;

#define WORKER (THREAD / SUBGROUP)
#define Left coopmat<float16_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
const int BY_ROWS = gl_CooperativeMatrixLayoutRowMajor, BY_COLUMNS = gl_CooperativeMatrixLayoutColumnMajor;

uvec2 record_of(uint chunk) { return advance(uvec2(records), (chunk * VALUE_HEADS + PIECE) * RECORD_BYTES); }

// In fours of numbers. P's second row of tiles lies beside its first.
uint record_place(uint row, uint column) { return (row / 16 * (DIM / 16) + column / 16) * 64 + row % 16 * 4 + column % 16 / 4; }
uint score_place(uint row, uint column) { return record_place(SCORES + row % 16, row / 16 * CHUNK + column); }

vec4 silu(vec4 x) { return x * vec4(sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w)); }
vec4 read_vector(uint token, uint column) { return Floats4(source).at[(row_of(token) * SOURCE_STRIDE + column) / 4]; }

// Finds the span of the chunk along the grid's y, and returns its tokens: [x, y).
uvec2 find_chunk() {
  uint index = 0;
  while (spans.at[index].first_chunk + spans.at[index].chunks <= gl_WorkGroupID.y) ++index;
  span = spans.at[index];
  const uint first = (gl_WorkGroupID.y - span.first_chunk) * CHUNK;
  return first < decided() ? uvec2(first, min(first + CHUNK, decided())) : uvec2(decided(), span_tokens());
}

#version 460
// A workgroup norms and gates the results of one chunk of one head.
#include "common.glsl"
#include "scan_chunk.glsl"

void main() {
  const uvec2 chunk = find_chunk();
  Words2 record = Words2(record_of(gl_WorkGroupID.y));
  vec4 x[OWN_TOKENS][ROUNDS], gates[OWN_TOKENS][ROUNDS];
  UNROLLED(t, OWN_TOKENS) UNROLLED(round, ROUNDS) {
    const uint row = WORKER * OWN_TOKENS + t, vector = round * LANES + THREAD % LANES;
    x[t][round] = within(unpack_halves(record.at[record_place(CHANGES + row, vector * 4)]), vector, VALUE_DIM) * inversesqrt(float(KEY_DIM));
    gates[t][round] = read_vector(chunk.x + row, CHANNELS + PIECE * VALUE_DIM + min(vector * 4, VALUE_DIM - 4));
  }
  UNROLLED(t, OWN_TOKENS) {
    const uint token = chunk.x + WORKER * OWN_TOKENS + t;
    float squares = 0;
    UNROLLED(round, ROUNDS) squares += dot(x[t][round], x[t][round]);
    squares = team_sum(squares, LANES);
    const bool wanted = token >= span.accepted && token < chunk.y && THREAD % SUBGROUP < LANES;
    // Whatever passed f16's range on the way has left this infinite, or no number.
    if (wanted && (floatBitsToUint(squares) & 0x7f800000u) == 0x7f800000u) report_fault(FAULT_RANGE);
    UNROLLED(round, ROUNDS) {
      const uint vector = round * LANES + THREAD % LANES;
      if (wanted && vector < VALUE_DIM / 4)
        Floats4(result).at[(row_of(token) * STRIDE + PIECE * VALUE_DIM) / 4 + vector] =
            x[t][round] * inversesqrt(squares / VALUE_DIM + epsilon) * FixedFloats4(norm).at[vector] * silu(gates[t][round]);
    }
  }
  keep_history(span.write_state != 0 && chunk.y == span_tokens() && !is_void());
}

#version 460
// The Scan op, a token at a time. A workgroup takes one piece of one span's state.
#include "common.glsl"
#include "scan_piece.glsl"
#include "scan_delta.glsl"

void gate_convolution() {
  await_inputs();
  UNROLLED(round, CEIL_DIV(RUN_CHANNELS, THREADS)) {
    const uint i = round * THREADS + THREAD, channel = column_of(i);
    for (uint token = span.accepted + gl_WorkGroupID.z; token < span_tokens(); token += gl_NumWorkGroups.z) {
      float sum = 0;
      UNROLLED(tap, TAPS) sum += read_input(token + tap, i) * convolution.at[channel * TAPS + tap];
      if (PIECE * RUN_CHANNELS + i < CHANNELS) result.at[row_of(token) * STRIDE + channel] = sum * read_source(token, CHANNELS + channel);
    }
  }
  keep_history(span.write_state != 0 && gl_WorkGroupID.z == 0 && !is_void());
}

void main() {
  span = spans.at[gl_WorkGroupID.y];
  if (RECURRENT) follow_delta_rule(); else gate_convolution();
  publish_outputs();
}

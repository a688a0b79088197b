#version 460
// The Scan op. A workgroup takes one piece of one span's state. Its *tokens* are the accepted guesses and then
// the span's rows; its *inputs* are those with the convolution's tail before them.
#include "common.glsl"

// step.h has the host's copy.
struct Span {
  uint first_row, rows, accepted, guesses;
  uint read_state, write_state;  // offsets into `tables`; 0 for none
  uvec2 unused;
};
layout(buffer_reference, buffer_reference_align = 16) readonly buffer Spans { Span at[]; };

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS;
  Floats source, result;
  Spans spans;
  FixedWords2 tables;
  FixedFloats convolution, decay_rate, decay_bias, norm;
  uint first_slot;
  float epsilon;
};

#include "sync.glsl"

layout(constant_id = 30) const uint TAPS = 4;
layout(constant_id = 31) const uint CHANNELS = 1;
layout(constant_id = 32) const uint KEY_HEADS = 0;
layout(constant_id = 33) const uint VALUE_HEADS = 0;
layout(constant_id = 34) const uint KEY_DIM = 0;
layout(constant_id = 35) const uint VALUE_DIM = 0;
layout(constant_id = 36) const bool TILED = false;
layout(constant_id = 37) const uint PAGE_SLOTS = 1;
layout(constant_id = 38) const uint SLOT_BYTES = 0;

// As in StateLayer.
const bool RECURRENT = VALUE_HEADS != 0;
const uint RUN_CHANNELS = 256, HEAD_CHANNELS = 2 * KEY_DIM + VALUE_DIM;
const uint HISTORY_FLOATS = RECURRENT ? HEAD_CHANNELS + 2 : RUN_CHANNELS;
const uint KEYS = CEIL_DIV(KEY_DIM, 32) * 32, VALUES = CEIL_DIV(VALUE_DIM, 32) * 32;
const uint SOURCE_STRIDE = CEIL_DIV(RECURRENT ? CHANNELS + VALUE_HEADS * (VALUE_DIM + 2) : 3 * CHANNELS, 4) * 4;
const uint STRIDE = CEIL_DIV(RECURRENT ? VALUE_HEADS * VALUE_DIM : CHANNELS, 4) * 4;

#define PIECE gl_WorkGroupID.x
Span span;

uvec2 piece_in(uint state) {
  const uint slot = first_slot + PIECE;
  return advance(tables.at[state + slot / PAGE_SLOTS], slot % PAGE_SLOTS * SLOT_BYTES);
}

uint row_of(uint token) { return span.first_row + token - span.accepted; }

// The column of `source` that an element of a row of history comes from.
uint column_of(uint i) {
  if (!RECURRENT) return min(PIECE * RUN_CHANNELS + i, CHANNELS - 1);
  const uint key_head = TILED ? PIECE % max(KEY_HEADS, 1) : PIECE * KEY_HEADS / max(VALUE_HEADS, 1);
  if (i < KEY_DIM) return key_head * KEY_DIM + i;
  if (i < 2 * KEY_DIM) return (KEY_HEADS + key_head - 1) * KEY_DIM + i;
  if (i < HEAD_CHANNELS) return 2 * (KEY_HEADS - 1) * KEY_DIM + PIECE * VALUE_DIM + i;
  return CHANNELS + VALUE_HEADS * (VALUE_DIM + i - HEAD_CHANNELS) + PIECE;
}

// Past the last input, it repeats that.
float read_input(uint index, uint i) {
  index = min(index, TAPS - 2 + span.accepted + span.rows);
  if (index < TAPS - 1 + span.accepted)
    return span.read_state == 0 ? 0 : Floats(piece_in(span.read_state)).at[KEYS * VALUES + index * HISTORY_FLOATS + i];
  const uint at = row_of(index - (TAPS - 1)) * SOURCE_STRIDE + column_of(i);
  return RECURRENT ? source.at[at] : source.at[at] * source.at[at + 2 * CHANNELS];
}

void gate_convolution() {
  UNROLLED(round, CEIL_DIV(RUN_CHANNELS, THREADS)) {
    const uint i = round * THREADS + THREAD, channel = column_of(i);
    for (uint row = gl_WorkGroupID.z; row < span.rows; row += gl_NumWorkGroups.z) {
      float sum = 0;
      UNROLLED(tap, TAPS) sum += read_input(span.accepted + row + tap, i) * convolution.at[channel * TAPS + tap];
      if (PIECE * RUN_CHANNELS + i < CHANNELS)
        result.at[(span.first_row + row) * STRIDE + channel] = sum * source.at[(span.first_row + row) * SOURCE_STRIDE + CHANNELS + channel];
    }
  }
}

#include "scan_delta.glsl"

void main() {
  span = spans.at[gl_WorkGroupID.y];
  if (RECURRENT) load_matrix();  // it is older than this step, so its loads start before the wait
  await_inputs();
  const bool keeps = span.write_state != 0 && gl_WorkGroupID.z == 0 && !is_void();
  const uint decided = span.accepted + span.rows - span.guesses;
  if (RECURRENT) follow_delta_rule(keeps ? decided : 0); else gate_convolution();
  UNROLLED(round, CEIL_DIV(HISTORY_FLOATS, THREADS)) {
    const uint i = min(round * THREADS + THREAD, HISTORY_FLOATS - 1);
    for (uint index = 0; keeps && index < TAPS - 1 + span.guesses; ++index) {
      const float x = read_input(decided + index, i);
      if (i == round * THREADS + THREAD) Floats(piece_in(span.write_state)).at[KEYS * VALUES + index * HISTORY_FLOATS + i] = x;
    }
  }
  publish_outputs();
}

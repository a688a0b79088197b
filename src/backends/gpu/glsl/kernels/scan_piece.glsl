// One piece of one span's state. Its *tokens* are the accepted guesses and then the span's rows; its *inputs* are
// those with the convolution's tail before them. Element (key, value) of its matrix is at
// (key / 16 * VALUES + value) * 16 + key % 16.

// step.h has the host's copy.
struct Span {
  uint first_row, rows, accepted, guesses;
  uint read_state, write_state;  // offsets into `tables`; 0 for none
  uint first_chunk, chunks;
};
layout(buffer_reference, buffer_reference_align = 16) readonly buffer Spans { Span at[]; };

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS;
  Floats source, result;
  Words2 records;
  Spans spans;
  FixedWords2 tables;
  FixedFloats convolution, decay_rate, decay_bias, norm;
  uint first_slot;
  float epsilon;
};

#define FRESH OVERLAP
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

uint span_tokens() { return span.accepted + span.rows; }
uint decided() { return span_tokens() - span.guesses; }
// The nearest row, for a token that has none.
uint row_of(uint token) { return span.first_row + uint(clamp(int(token - span.accepted), 0, int(span.rows) - 1)); }

// The column of `source` that an element of a row of history comes from.
uint column_of(uint i) {
  if (!RECURRENT) return min(PIECE * RUN_CHANNELS + i, CHANNELS - 1);
  const uint key_head = TILED ? PIECE % max(KEY_HEADS, 1) : PIECE * KEY_HEADS / max(VALUE_HEADS, 1);
  if (i < KEY_DIM) return key_head * KEY_DIM + i;
  if (i < 2 * KEY_DIM) return (KEY_HEADS + key_head - 1) * KEY_DIM + i;
  if (i < HEAD_CHANNELS) return 2 * (KEY_HEADS - 1) * KEY_DIM + PIECE * VALUE_DIM + i;
  return CHANNELS + VALUE_HEADS * (VALUE_DIM + i - HEAD_CHANNELS) + PIECE;
}

float read_source(uint token, uint column) {
  const uint at = row_of(token) * SOURCE_STRIDE + column;
  return FRESH ? FreshFloats(source).at[at] : source.at[at];
}

float history(uint index, uint i) {
  return span.read_state == 0 ? 0 : Floats(piece_in(span.read_state)).at[KEYS * VALUES + index * HISTORY_FLOATS + i];
}

float read_input(uint index, uint i) {
  if (index < TAPS - 1 + span.accepted) return history(index, i);
  const float x = read_source(index - (TAPS - 1), column_of(i));
  return RECURRENT ? x : x * read_source(index - (TAPS - 1), column_of(i) + 2 * CHANNELS);
}

// Keeps an input if the next span may need it.
void keep(uvec2 piece, uint index, uint i, float x) {
  if (index - decided() < TAPS - 1 + span.guesses) Floats(piece).at[KEYS * VALUES + (index - decided()) * HISTORY_FLOATS + i] = x;
}

void keep_history(bool keeps) {
  UNROLLED(round, CEIL_DIV(HISTORY_FLOATS, THREADS)) {
    const uint i = min(round * THREADS + THREAD, HISTORY_FLOATS - 1);
    for (uint index = decided(); keeps && index < TAPS - 1 + span_tokens(); ++index) {
      const float x = read_input(index, i);
      if (i == round * THREADS + THREAD) keep(piece_in(span.write_state), index, i, x);
    }
  }
}

// Drivers' logarithms are coarse near 1, and a slow decay adds that up.
float softplus(float x) {
  const float small = exp(-abs(x)), y = small / (2 + small), z = y * y;
  return max(x, 0) + 2 * y * (1 + z * (1.0 / 3 + z * (1.0 / 5 + z * (1.0 / 7 + z * (1.0 / 9 + z * (1.0 / 11 + z / 13))))));
}

#pragma once

#include "backends/cuda/kernels/source.cuh"

// One piece of one span's state. Its *tokens* are the accepted guesses and then the span's rows; its *inputs*
// are those with the convolution's tail before them. Element (key, value) of its matrix is at
// (key / 16 * columns + value) * 16 + key % 16.
namespace plancha::cuda {

struct Piece {
  INLINE Piece(const ScanKernel& in, const gpu::ScanEntry& span)
      : in(in),
        layer(in.layer),
        span(span),
        index(blockIdx.x),
        from(find(span.read_state)),
        to(find(span.write_state)) {}

  INLINE float* find(int state) const {
    const int slot = in.first_slot + index;
    if (state == 0) return nullptr;
    return reinterpret_cast<float*>(in.tables[state + slot / in.page_slots] +
                                    size_t(slot % in.page_slots) * in.slot_bytes);
  }
  INLINE int tokens() const { return span.accepted + span.length; }
  INLINE int decided() const { return tokens() - span.guesses; }
  /// The nearest row, for a token that has none.
  INLINE int row_of(int token) const {
    return span.first_row + min(max(token - span.accepted, 0), span.length - 1);
  }
  INLINE int columns() const { return round_up(layer.value_dim, 32); }
  INLINE int key_tiles() const { return round_up(layer.key_dim, 32) / 16; }
  /// Of a row of history: b, and then a.
  INLINE int first_gate() const { return 2 * layer.key_dim + layer.value_dim; }

  /// The column of the source that an element of a row of history comes from.
  INLINE int column_of(int i) const {
    if (layer.value_heads == 0) return min(index * StateLayer::kRunChannels + i, layer.channels - 1);
    const int key_head = in.tiled ? index % layer.key_heads : index * layer.key_heads / layer.value_heads;
    const int keys = layer.key_dim;
    if (i < keys) return key_head * keys + i;
    if (i < 2 * keys) return (layer.key_heads + key_head - 1) * keys + i;
    if (i < first_gate()) return 2 * (layer.key_heads - 1) * keys + index * layer.value_dim + i;
    return layer.channels + layer.value_heads * (layer.value_dim + i - first_gate()) + index;
  }

  /// For a token before the span's rows; those of the tail are negative.
  INLINE float history(int token, int i) const {
    const int number = token + layer.taps - 1;
    return from && number >= 0 ? from[in.matrix_floats + number * in.history_floats + i] : 0;
  }
  /// Keeps an input if the next span may need it.
  INLINE void keep(int token, int i, float x) const {
    const int number = token + layer.taps - 1 - decided();
    if (number >= 0 && token < tokens()) to[in.matrix_floats + number * in.history_floats + i] = x;
  }
  /// Taps before a shorter convolution's first are zero.
  INLINE float tap(int column, int number) const {
    const int own = number - (kMaxTaps - layer.taps);
    return own < 0 ? 0 : in.convolution[column * layer.taps + own];
  }

  INLINE float input(int token, int i) const {
    if (token < span.accepted) return history(token, i);
    const int row = row_of(token), column = column_of(i);
    float x[2];
    if (layer.value_heads == 0)
      load_numbers(in.source, {{row, column}, {row, column + 2 * layer.channels}}, x, in.control);
    else
      load_numbers(in.source, {{row, column}, {row, column}}, x, in.control);
    return layer.value_heads == 0 ? x[0] * x[1] : x[0];
  }

  INLINE void keep_history() const {
    for (int i = threadIdx.x; i < in.history_floats; i += blockDim.x)
      for (int token = decided() - (layer.taps - 1); token < tokens(); ++token)
        keep(token, i, input(token, i));
  }

  const ScanKernel& in;
  const StateLayer& layer;
  const gpu::ScanEntry span;
  const int index;
  const float* from;
  float* to;
};

INLINE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

}  // namespace plancha::cuda

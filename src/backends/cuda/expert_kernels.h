#pragma once

#include "backends/cuda/kernels.h"

// The arguments of the kernels for Route and Experts. Tensor cores' grouped products are MatmulKernels.
namespace plancha::cuda {

/// Logits for the experts from `first` to `end`. The shared expert's gate counts as one past the router's.
struct ScoreKernel {
  const float *source, *router, *shared_gate;
  NormArguments norm;  // only for one row, and an RMS norm
  float* logits;
  int tokens, width, count, first, end, stride;
};

/// A route, or the logits that it is still to be chosen from.
struct Routing {
  float* route;
  const float *logits, *bias, *selection_bias, *expert_scales;  // the last three may be null
  int tokens, count, chosen, logit_stride;
  bool sigmoid, normalises, gates_shared;
};

struct ChooseKernel {
  Routing routing;
};

/// Gathers each expert's pairs into tiles.
struct SortKernel {
  Routing routing;
  Tile* tiles;
  int* pairs;
  int tile_count, tile_pairs;
};

/// A product of a few rows by their chosen experts.
struct RoutedKernel {
  Matrix matrix;  // the first expert's
  int64_t expert_bytes;
  Routing routing;
  const float* source;
  NormArguments norm;  // an RMS norm
  Gating gating;
  const float *shared, *residual;  // each may be null
  float* result;
  int width, source_stride, stride;
  bool bytes;  // the input may be quantised
  /// It reads a row for each pair and writes their weighted sum, and must directly follow one that does not
  /// mix. That kind reads a row for each token and writes one for each pair.
  bool mixes;
  bool settled;  // its route and its input were whole before the kernel before it admitted it
  // Set by fit().
  int warps, blocks, ring_bytes, input_bytes, shared_bytes;
};
/// False if the input does not fit in shared memory.
bool fit(const Card& card, RoutedKernel& kernel);

/// The tiles of these two grouped products: one of floats, and one of f16 for experts with few pairs.
constexpr int kNarrowTilePairs = 8;
struct FloatMatmulKernel : MatmulKernel {};
struct NarrowMatmulKernel : MatmulKernel {
  int warp_couples, ring_bytes;  // set at its launch
};

/// The weighted sum of each row's pairs, of the shared expert's row and of the residual.
struct MixKernel {
  Control* control;
  Routing routing;
  Source pairs, shared;   // the second may be null
  const float* residual;  // may be null
  float* result;
  int width;
};

void launch(Stream& stream, const ScoreKernel& kernel);
void launch(Stream& stream, const ChooseKernel& kernel);
void launch(Stream& stream, const SortKernel& kernel);
void launch(Stream& stream, const RoutedKernel& kernel);
void launch(Stream& stream, const FloatMatmulKernel& kernel);
void launch(Stream& stream, NarrowMatmulKernel kernel);
void launch(Stream& stream, const MixKernel& kernel);

}  // namespace plancha::cuda

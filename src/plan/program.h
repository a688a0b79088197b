#pragma once

#include <vector>

#include "checkpoint/tensor.h"
#include "plan/ops.h"

namespace plancha {

/// What a value has a row for.
enum class Rows { kTokens, kOutputs };

struct ValueShape {
  Rows rows;
  int width;
};

/// One step of a model: ops in running order.
struct Plan {
  std::vector<ValueShape> values;
  std::vector<Op> ops;
  std::vector<Value> inputs;  // written by no op: each Batch brings them
  std::vector<int> layers;    // for each op, the model's layer that it goes with when devices share the work
};

/// A cache page holds the keys and values of this many tokens, for every cache layer.
constexpr int kPageTokens = 32;

/// Layers of a model may share one: an encoder needs its keys for one op only.
struct CacheLayer {
  int kv_heads;
  int head_dim;    // at most kMaxHeadDim
  int window = 0;  // keys that a causal query sees, its own included; 0 for all
  /// Each head's key and value is kept as 8-bit levels and one scale, its largest magnitude over 127.
  bool eight_bit = false;
};
constexpr int kMaxHeadDim = 256;

/// All that a back end needs of a model. Its plans, such as an encoder and a decoder, share the weights
/// and the cache. A weight may serve several ops, as tied heads do.
struct Program {
  std::vector<Tensor> weights;
  std::vector<CacheLayer> cache_layers;
  std::vector<Plan> plans;
};

}  // namespace plancha

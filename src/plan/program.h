#pragma once

#include <vector>

#include "checkpoint/tensor.h"
#include "plan/cache.h"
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

/// All that a back end needs of a model. Its plans, such as an encoder and a decoder, share the weights
/// and the cache. A weight may serve several ops, as tied heads do.
struct Program {
  std::vector<Tensor> weights;
  std::vector<CacheLayer> cache_layers;
  std::vector<Plan> plans;
  std::vector<StateLayer> state_layers;
};

}  // namespace plancha

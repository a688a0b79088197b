#pragma once

#include "backends/cpu/kernels.h"
#include "backends/cpu/pool.h"
#include "backends/cpu/weights.h"
#include "base/arithmetic.h"

namespace plancha::cpu {

/// Memory that grows to the most that was asked of it. Growing loses what it held.
class Scratch {
 public:
  std::byte* reserve(int64_t bytes) {
    if (bytes > memory_.size()) {
      memory_ = {};
      memory_ = HostMemory(round_up(bytes + bytes / 4, 2 << 20), "a step's values");
    }
    return memory_.data();
  }

 private:
  HostMemory memory_;
};

/// The pages of keys and values. Each holds every head of a group's layers.
class Cache {
 public:
  Cache(const Program& program, Precision precision);

  int64_t page_bytes() const { return layout_.bytes; }
  int state_pages() const { return layout_.state_pages; }
  void grow(int pages);
  const CacheLayer& layer(int index) const { return layers_[index]; }
  CachedHead head(int layer, int head) const;
  std::byte* const* pages() const { return pages_.data(); }
  const StateLayer& state_layer(int index) const { return states_[index]; }
  /// A piece of the state that lies in these pages; null if there are none.
  float* piece(const std::vector<int>& state, int layer, int piece) const;

 private:
  int element_bytes(const CacheLayer& layer) const { return !half_ ? 4 : layer.eight_bit ? 1 : 2; }
  int64_t head_bytes(const CacheLayer& layer) const;

  std::vector<CacheLayer> layers_;
  std::vector<StateLayer> states_;
  bool half_;
  PageLayout layout_;
  std::vector<HostMemory> slabs_;
  std::vector<std::byte*> pages_;
};

/// How many of a product's rows to take at a time, when each one's encoded inputs have this size.
int block_rows(int rows, int64_t row_bytes);

/// One batch on its way through a plan. Calling it with an op runs that op.
struct Step {
  const Kernels& kernels;
  Pool& pool;
  const Weights& weights;
  const Cache& cache;
  Scratch& scratch;  // for the op that is running
  const Plan& plan;
  const Batch& batch;
  std::vector<float*> values;  // each with slack after it
  std::vector<Choice> choices;

  int rows(Value value) const {
    return plan.values[value].rows == Rows::kTokens ? batch.rows() : int(batch.outputs.size());
  }
  int width(Value value) const { return plan.values[value].width; }
  float* row(Value value, int index) const { return values[value] + int64_t(index) * width(value); }

  /// Calls task(row) for each row of `value`, in runs that are worth handing to another thread.
  template <class Task>
  void for_rows(Value value, const Task& task) const {
    const int count = rows(value), run = ceil_div(8192, width(value));
    pool.run(ceil_div(count, run), [&](int i) {
      for (int index = i * run; index < std::min(count, (i + 1) * run); ++index) task(index);
    });
  }

  void operator()(const Embed& op) const;
  void operator()(const Norm& op) const;
  void operator()(const Map& op) const;
  void operator()(const Linear& op) const;
  void operator()(const Route& op) const;
  void operator()(const Experts& op) const;
  void operator()(const RopeStore& op) const;
  void operator()(const Attention& op) const;
  void operator()(const Scan& op) const;
  void operator()(const Select& op) const;
  void operator()(const Sample& op);
  void operator()(const Custom& op) const;
};

}  // namespace plancha::cpu

#pragma once

#include "backends/gpu/relay.h"
#include "backends/gpu/schedule.h"

namespace plancha::gpu {

/// What every GPU back end's lowering starts from: who reads each value, and which ops can fold into others.
class Planner {
 protected:
  struct State {
    int rows = 0, width = 0;
    std::vector<const Op*> readers;
    bool wanted = false;
    std::optional<int> buffer;        // as plain floats
    const Norm* norm = nullptr;       // that defines it, for its readers to fold in
    const RopeStore* rope = nullptr;  // that defines it and is left to the attention
    std::optional<Value> alias;       // its rows start those of this value
  };

  Planner(const Program& program, const StepShape& shape, const StepLayout& layout);

  /// Calls `lower` with each op that has rows in this step, and `pause` wherever the host has work; then
  /// `read_back` with each wanted value that has rows, and its offset in the results.
  void walk(const auto& lower, const auto& pause, const auto& read_back) {
    std::span<const Relay::Pause> pauses;
    if (layout_.relay) pauses = layout_.relay->pauses;
    for (const Op& op : plan_.ops) {
      if (!pauses.empty() && &op == &plan_.ops[pauses.front().before]) pause(), pauses = pauses.subspan(1);
      if (const auto out = writes(op); !out || rows(*out) != 0) std::visit(lower, op);
    }
    for (size_t i = 0; i < shape_.wanted.size(); ++i)
      if (rows(shape_.wanted[i]) != 0) read_back(shape_.wanted[i], layout_.wanted[i]);
  }

  bool only_feeds_products(Value value) const;
  /// Makes the queries an alias of the op's input where they need not be written. Returns true if that
  /// leaves nothing to do, or if the attention that follows is to do it.
  bool fold(const RopeStore& op);
  /// The most keys that a query of this step can see.
  int most_keys(const Attention& op, const CacheLayer& cache) const;

  int scratch(int64_t bytes) { return schedule_.add_buffer({Space::kArena, bytes}); }
  int table(int64_t offset) { return schedule_.add_buffer({Space::kTables, 0, offset}); }
  /// A value that only the back end knows of. References to states do not survive this.
  Value add_value(int rows, int width);
  int rows(Value value) const { return values_[value].rows; }
  int width(Value value) const { return values_[value].width; }
  int stride(Value value) const { return stride_of({.width = width(value)}); }

  const StepLayout::Group& group_of(int cache_layer) const {
    return layout_.groups[program_.cache_layers[cache_layer].group];
  }

  const Program& program_;
  const StepShape& shape_;
  const StepLayout& layout_;
  const Plan& plan_;
  Schedule schedule_;
  std::vector<State> values_;
};

}  // namespace plancha::gpu

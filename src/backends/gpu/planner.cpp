#include "backends/gpu/planner.h"

#include <algorithm>

namespace plancha::gpu {

Planner::Planner(const Program& program, const StepShape& shape, const StepLayout& layout)
    : program_(program),
      shape_(shape),
      layout_(layout),
      plan_(layout.relay ? layout.relay->plan : program.plans[shape.plan]) {
  for (const ValueShape& value : plan_.values) add_value(shape.rows(value), value.width);
  for (const Op& op : plan_.ops)
    for (const Value value : reads(op)) values_[value].readers.push_back(&op);
  for (const Value value : shape.wanted) values_[value].wanted = true;
  for (size_t i = 0; i < plan_.inputs.size(); ++i) values_[plan_.inputs[i]].buffer = table(layout.inputs[i]);
  if (!layout.relay) return;
  for (const Relay::Pause& pause : layout.relay->pauses)
    for (const auto* crossings : {&pause.work.sent, &pause.work.received})
      for (const HostWork::Crossing& it : *crossings)
        values_[it.twin].buffer = schedule_.add_buffer({Space::kResults, 0, it.offset});
}

Value Planner::add_value(int rows, int width) {
  values_.push_back({rows, width});
  return Value(values_.size()) - 1;
}

bool Planner::only_feeds_products(Value value) const {
  const State& state = values_[value];
  return !state.wanted && std::all_of(state.readers.begin(), state.readers.end(), [&](const Op* op) {
    const auto* linear = std::get_if<Linear>(op);
    return linear && linear->residual != value;
  });
}

bool Planner::fold(const RopeStore& op) {
  if (!op.queries) return false;
  State& queries = values_[*op.queries];
  if (queries.wanted || queries.readers.size() != 1) return false;
  const Op* next = queries.readers[0];
  const auto* reader = std::get_if<Attention>(next);
  if (!reader || std::get_if<RopeStore>(next - 1) != &op) return false;

  const bool folds = op.stores && shape_.single_tokens && reader->mask == Mask::kCausal &&
                     reader->cache_layer == op.cache_layer;
  if (folds) queries.rope = &op;
  if (folds || (!op.rotary && !op.query_rotary && !op.query_norm)) queries.alias = op.in;
  return folds || (queries.alias && !op.stores);
}

int Planner::most_keys(const Attention& op, const CacheLayer& cache) const {
  if (op.mask == Mask::kCross) return shape_.source_keys;
  const int window = op.window(cache.window);
  return window != 0 ? std::min(shape_.keys, window + op.radius) : shape_.keys;
}

}  // namespace plancha::gpu

#include "backends/gpu/relay.h"

#include <algorithm>
#include <set>
#include <utility>

namespace plancha::gpu {

Relay::Relay(const Plan& whole, const StepShape& shape, const Host& host, bool streams, int64_t start)
    : plan{whole.values, {}, whole.inputs} {
  const auto rows_of = [&](const Op& op) { return shape.rows(whole.values[*writes(op)]); };
  const auto load_for = [&](const Op& op) {
    const int load = load_of(op, host.loads());
    return load < 0 || (streams && rows_of(op) >= host.streamed_rows()) ? load : kNeverStreamed;
  };
  int present = kNeverStreamed;
  for (auto op = whole.ops.begin(); op != whole.ops.end();) {
    const int load = load_for(*op);
    if (load != kNeverStreamed) {
      if (load >= 0 && std::exchange(present, load) != load) pauses.push_back({plan.ops.size(), load});
      plan.ops.push_back(*op++);
      continue;
    }
    // The host keeps the step while only norms and maps lie before its next product.
    auto end = op + 1;
    for (auto next = end; next != whole.ops.end() && writes(*next) && rows_of(*next) == rows_of(*op);
         ++next) {
      if (load_for(*next) == kNeverStreamed)
        end = next + 1;
      else if (!std::holds_alternative<Norm>(*next) && !std::holds_alternative<Map>(*next))
        break;
    }
    if (rows_of(*op) > 0) hand_over({op, end}, {end, whole.ops.end()}, shape);
    op = end;
  }

  // The pauses share two areas: one leg may fill the first before it has emptied the second.
  result_bytes = start;
  for (const auto direction : {&HostWork::sent, &HostWork::received}) {
    const int64_t area = result_bytes;
    for (Pause& pause : pauses) {
      int64_t end = area;
      for (HostWork::Crossing& it : pause.work.*direction)
        it.offset = std::exchange(end, end + int64_t(4) * pause.work.rows * stride_of(plan.values[it.value]));
      result_bytes = std::max(result_bytes, end);
    }
  }
}

void Relay::hand_over(std::span<const Op> ops, std::span<const Op> later, const StepShape& shape) {
  const auto twin_of = [&](Value value) {
    plan.values.push_back(plan.values[value]);
    return HostWork::Crossing{value, Value(plan.values.size() - 1), 0};
  };
  HostWork work{ops, shape.rows(plan.values[*writes(ops.front())])};
  std::set<Value> known, needed(shape.wanted.begin(), shape.wanted.end());
  for (const Op& op : later)
    for (const Value value : reads(op)) needed.insert(value);
  for (const Op& op : ops) {
    for (const Value value : reads(op))
      if (known.insert(value).second) work.sent.push_back(twin_of(value));
    known.insert(*writes(op));
    if (needed.contains(*writes(op)) || &op == &ops.back()) work.received.push_back(twin_of(*writes(op)));
  }
  for (const auto& it : work.sent) plan.ops.emplace_back(Map{.in = it.value, .out = it.twin});
  pauses.push_back({plan.ops.size(), kNeverStreamed, work});
  for (const auto& it : work.received) plan.ops.emplace_back(Map{.in = it.twin, .out = it.value});
}

std::optional<int> Relay::load_from(size_t index) const {
  for (const Pause& pause : std::span(pauses).subspan(index))
    if (pause.load >= 0) return pause.load;
  return std::nullopt;
}

}  // namespace plancha::gpu

#include "plan/arena.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "base/arithmetic.h"

namespace plancha {

Arena pack_arena(std::span<const Lifetime> buffers, int64_t alignment) {
  std::vector<int> order(buffers.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return buffers[a].first < buffers[b].first; });

  Arena arena{.offsets = std::vector<int64_t>(buffers.size())};
  std::map<int64_t, int> live;  // offset -> buffer
  for (const int index : order) {
    const Lifetime& buffer = buffers[index];
    if (buffer.bytes == 0) continue;
    std::erase_if(live, [&](const auto& entry) { return buffers[entry.second].last < buffer.first; });
    int64_t offset = 0;
    for (const auto& [taken, other] : live) {
      if (offset + buffer.bytes <= taken) break;
      offset = round_up(taken + buffers[other].bytes, alignment);
    }
    live[offset] = index;
    arena.offsets[index] = offset;
    arena.bytes = std::max(arena.bytes, round_up(offset + buffer.bytes, alignment));
  }
  return arena;
}

std::vector<Lifetime> value_lifetimes(const Plan& plan, int tokens, int outputs,
                                      std::span<const Value> kept) {
  std::vector<Lifetime> lifetimes;
  lifetimes.reserve(plan.values.size());
  for (const ValueShape& shape : plan.values)
    lifetimes.push_back({int64_t(shape.rows == Rows::kTokens ? tokens : outputs) * shape.width * 4});
  for (int step = 0; step < int(plan.ops.size()); ++step) {
    if (const auto out = writes(plan.ops[step])) lifetimes[*out].first = lifetimes[*out].last = step;
    for (const Value in : reads(plan.ops[step])) lifetimes[in].last = step;
  }
  for (const Value value : kept) lifetimes[value].last = int(plan.ops.size());
  return lifetimes;
}

}  // namespace plancha

#include "backends/gpu/schedule.h"

#include <algorithm>

#include "plan/arena.h"

namespace plancha::gpu {

int Schedule::add_buffer(const Region& buffer) {
  buffers.push_back(buffer);
  return int(buffers.size()) - 1;
}

void Schedule::arrange() {
  std::vector<Lifetime> lifetimes(buffers.size(), {.first = -1, .last = -1});
  std::vector<int> written(buffers.size(), -1);  // the last stage that did
  int stage = 0;
  for (Dispatch& dispatch : dispatches) {
    const auto clashes = [&](const Dispatch::Argument& it) {
      if (it.access == Dispatch::Access::kNone) return false;
      if (it.access == Dispatch::Access::kRead) return written[it.buffer] == stage;
      return lifetimes[it.buffer].last == stage && !(dispatch.shares_output && written[it.buffer] == stage);
    };
    const bool follows_pause = std::ranges::binary_search(pauses, size_t(&dispatch - dispatches.data()));
    if (follows_pause || std::ranges::any_of(dispatch.arguments, clashes)) ++stage;
    dispatch.stage = stage;
    for (const Dispatch::Argument& it : dispatch.arguments) {
      if (it.access == Dispatch::Access::kNone) continue;
      Lifetime& lifetime = lifetimes[it.buffer];
      if (lifetime.first < 0) lifetime.first = stage;
      lifetime.last = stage;
      lifetime.bytes = buffers[it.buffer].space == Space::kArena ? buffers[it.buffer].bytes : 0;
      if (it.access == Dispatch::Access::kWrite) written[it.buffer] = stage;
    }
  }
  stages = stage + 1;

  const Arena arena = pack_arena(lifetimes, kSlackBytes);
  for (size_t i = 0; i < buffers.size(); ++i)
    if (buffers[i].space == Space::kArena) buffers[i].offset = arena.offsets[i];
  arena_bytes = arena.bytes + kSlackBytes;
}

}  // namespace plancha::gpu

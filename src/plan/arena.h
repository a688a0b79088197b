#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "plan/program.h"

namespace plancha {

/// A buffer that is needed from step `first` to step `last`, both included.
struct Lifetime {
  int64_t bytes = 0;
  int first = 0, last = 0;
};

/// Places in one allocation. Buffers share bytes only if they are never needed at the same step.
struct Arena {
  std::vector<int64_t> offsets;
  int64_t bytes = 0;
};

Arena pack_arena(std::span<const Lifetime> buffers, int64_t alignment);

/// One for each value, counted in ops, for a batch of this size. Those in `kept` live to the end.
std::vector<Lifetime> value_lifetimes(const Plan& plan, int tokens, int outputs, std::span<const Value> kept);

}  // namespace plancha

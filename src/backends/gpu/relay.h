#pragma once

#include "backends/gpu/host.h"
#include "backends/gpu/step.h"

namespace plancha::gpu {

/// A step of a plan with matrices in host memory. The GPU runs it in legs, and in each pause between two the
/// host either runs some ops itself or brings the next load of weights over.
struct Relay {
  struct Pause {
    size_t before;              // this op of `plan`
    int load = kNeverStreamed;  // or else:
    HostWork work;
  };

  /// What crosses takes the results' bytes from `start` on. It points into `whole`.
  Relay(const Plan& whole, const StepShape& shape, const Host& host, bool streams, int64_t start);

  /// The first that a pause from `index` on brings, if any does.
  std::optional<int> load_from(size_t index) const;

  Plan plan;  // the GPU's, with copies to and from the results in place of the host's ops
  std::vector<Pause> pauses;
  int64_t result_bytes;

 private:
  void hand_over(std::span<const Op> ops, std::span<const Op> later, const StepShape& shape);
};

}  // namespace plancha::gpu

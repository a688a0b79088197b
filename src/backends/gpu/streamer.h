#pragma once

#include <future>

#include "backends/gpu/driver.h"
#include "backends/gpu/host.h"

namespace plancha::gpu {

/// Brings the host's matrices to the GPU, a load at a time. A load is copied as it is, while the GPU works
/// with the one before, and then repacked into that one's place.
class Streamer {
 public:
  /// Makes a job that runs the repacking kernel for each of these, and waits.
  using Repacker = std::function<Job(std::vector<Repack>)>;

  Streamer(Memory& memory, const Weights& weights, const Host& host, const Repacker& repacker);

  /// Starts to copy a load, unless it is on its way.
  void request(int load);
  void await(int load);
  /// The load that has arrived. No kernel may be running.
  void repack() const { loads_.at(*requested_).repack(); }

 private:
  struct Load {
    Job copy, repack;
  };

  std::vector<std::shared_ptr<Buffer>> pinned_, blocks_;  // the host's memory; arrivals, then tables
  std::map<int, Load> loads_;
  std::optional<int> requested_;
  std::future<void> arrival_;
};

}  // namespace plancha::gpu

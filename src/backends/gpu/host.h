#pragma once

#include <span>

#include "backends/gpu/repack.h"

namespace plancha::gpu {

/// Consecutive ops that the CPU runs in the middle of a GPU's step.
struct HostWork {
  /// A value on its way, at `offset` in the step's results, where the GPU knows it as `twin`.
  struct Crossing {
    Value value, twin;
    int64_t offset;
  };
  std::span<const Op> ops;
  int rows = 0;
  std::vector<Crossing> sent, received;  // as the GPU sees it
};

/// The matrices of a program that stay in host memory, and the CPU that multiplies by them.
class Host {
 public:
  /// Where the CPU has a matrix, or the first of a stack.
  struct Strips {
    const std::byte* data;
    int rows, strip_rows, chunk_inputs;
    int64_t expert_bytes, strip_bytes, chunk_bytes;
  };

  virtual ~Host() = default;
  /// For each of the program's weights: kOnDevice, kNeverStreamed, or the load that brings it to the GPU.
  virtual std::span<const int> loads() const = 0;
  /// From so many rows on, bringing a load over is quicker than the CPU's products.
  virtual int streamed_rows() const = 0;
  virtual void run(const Plan& plan, const HostWork& work, std::byte* results) = 0;

  /// All the matrices. It starts on a page.
  virtual std::span<std::byte> memory() const = 0;
  virtual Strips strips(Weight weight) const = 0;
  /// For a streamed weight's chunks of `inputs`.
  virtual const RepackTable& table(Weight weight, int inputs) const = 0;
};

/// A device that can leave some of a program's matrices in host memory.
class GpuDevice : public Device {
 public:
  std::unique_ptr<Runner> load(const Program& program, Precision precision) final {
    return load_beside(program, precision, nullptr);
  }
  virtual std::unique_ptr<Runner> load_beside(const Program& program, Precision precision,
                                              std::shared_ptr<Host> host) = 0;
};

}  // namespace plancha::gpu

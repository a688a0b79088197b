#pragma once

#include <vector>

#include "backends/cpu/kernels.h"
#include "backends/device.h"
#include "base/os.h"

namespace plancha::cpu {

/// A program's weights, each in the forms that its ops need.
class Weights {
 public:
  /// If it `keeps_floats`, float matrices are not rounded to integers, so that a GPU can be given them.
  Weights(const Program& program, Precision precision, const Kernels& kernels, bool keeps_floats = false);

  const Matrix& matrix(Weight weight) const { return matrices_[weight]; }
  std::span<std::byte> memory() const { return {memory_.data(), size_t(memory_.size())}; }
  /// A norm's weight or a bias, with slack after it. Null for none.
  const float* floats(std::optional<Weight> weight) const {
    return weight ? floats_[*weight].data() : nullptr;
  }
  int64_t count(Weight weight) const { return std::ssize(floats_[weight]) - kSlackFloats; }
  /// One row of an embedding table. A table is kept as stored, unless a tied head has packed it.
  void read_row(Weight table, int row, std::span<float> to) const;

 private:
  struct Table {
    Tensor tensor;
    std::optional<int64_t> offset;  // of its copy in memory_
  };
  std::byte* table_row(Weight table, int row) const;

  const Kernels& kernels_;
  std::vector<Matrix> matrices_;
  std::vector<std::vector<float>> floats_;
  std::map<Weight, Table> tables_;
  HostMemory memory_;
};

}  // namespace plancha::cpu

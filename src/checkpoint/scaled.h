#pragma once

#include "checkpoint/tensor.h"

// Matrices whose codes and scales are tensors of their own.
namespace plancha {

/// weight = (level(code) - zero point) * scale * factor. Its maker sees to it that the shapes agree.
struct ScaledMatrix {
  enum Kind { kInteger, kFloat8, kFloat4 };
  std::string name;
  Kind kind;
  int bits;
  Tensor codes;   // [rows, columns] of a byte each. I8 codes count from -128
  Tensor scales;  // [rows / block_rows, groups], rounded up. A U8 scale stands for 2^(scale - 127)
  int64_t block_rows = 1, group_columns = 1;
  std::vector<int64_t> group_of;  // each column's, in place of group_columns
  std::optional<Tensor> zeros;    // bytes, shaped as the scales
  int zero = 0;                   // added to those, modulo 2^bits, to give the zero points
  float factor = 1;
};

/// In the smallest format that holds it without loss, or else as F32. Reading a code or a scale that is not a
/// number is an error.
Tensor scaled(ScaledMatrix matrix);

struct SortedMatrix {
  Tensor matrix;
  std::vector<float> columns;  // the place that each had
};
/// For a result of scaled() that is F32 only because its groups are mixed: the same with each group's columns
/// together, which is small.
std::optional<SortedMatrix> sorted_by_group(const Tensor& tensor);

/// Folds each NAME.scale into its NAME.weight, as llama.cpp's converter leaves them for FP8 and NVFP4.
/// Nothing is read until the weight is.
Tensors with_gguf_scales(Tensors tensors);

}  // namespace plancha

#pragma once

#include <functional>

#include "checkpoint/tensor.h"

// Tensors made from others. No work is done until rows are read, which back ends do in parallel.
namespace plancha {

/// Rows [first, first + count) of a matrix, or those elements of a vector (which come as F32).
Tensor slice_rows(const Tensor& tensor, int64_t first, int64_t count);

/// Row i is the tensor's row source_row(i), which should lie near it: all between are read.
Tensor reorder_rows(const Tensor& tensor, std::function<int64_t(int64_t)> source_row);

/// Of a matrix. A quantised one stays so if it is itself a transposed view, and else comes as F32.
Tensor transpose(const Tensor& tensor);

/// In another format, whose file block must divide the rows' length. Reading a weight that it cannot hold is
/// an error.
Tensor convert(const Tensor& tensor, Format format);

}  // namespace plancha

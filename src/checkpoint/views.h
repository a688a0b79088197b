#pragma once

#include <functional>

#include "checkpoint/tensor.h"

// Tensors made from others. No work is done until rows are read, which back ends do in parallel.
namespace plancha {

/// Rows [first, first + count) of a matrix, or those elements of a vector (which come as F32).
Tensor slice_rows(const Tensor& tensor, int64_t first, int64_t count);

/// Row i is the tensor's row source_row(i), which should lie near it: all between are read.
Tensor reorder_rows(const Tensor& tensor, std::function<int64_t(int64_t)> source_row);

/// Columns [first, first + count) of a matrix. They come as F32 if that cuts the format's blocks.
Tensor slice_columns(const Tensor& tensor, int64_t first, int64_t count);

/// One matrix above another, as F32 if their formats differ.
Tensor join_rows(const Tensor& upper, const Tensor& lower);

/// A tensor's rows from `first` on, as `groups` groups of `members` equal runs each, such as heads.
struct Runs {
  int64_t groups, members;
  int64_t first = 0;
  bool columns = false;  // they are of each row's columns, as a vector's always are
};
/// With every group's first run, then every group's second, and so on. It comes as F32 if runs cut the
/// format's blocks, but undoing such a view, with `groups` and `members` exchanged, gives the tensor back.
Tensor deal_runs(const Tensor& tensor, Runs runs);
bool is_dealt(const Tensor& tensor);

/// Of a matrix. A quantised one stays so if it is itself a transposed view, and else comes as F32.
Tensor transpose(const Tensor& tensor);

/// In another format, whose file block must divide the rows' length. Reading a weight that it cannot hold is
/// an error.
Tensor convert(const Tensor& tensor, Format format);

/// Where a matrix's elements are in one that it is a view of, and that is itself none.
struct Provenance {
  Tensor root;
  std::vector<int64_t> rows, columns;  // for each of the view's; -1 for a row that is from another root
  bool transposed = false;             // those are then the root's columns and rows
};
/// One for each root.
std::vector<Provenance> trace(const Tensor& matrix);

}  // namespace plancha

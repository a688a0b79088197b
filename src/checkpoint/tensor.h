#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/format.h"

namespace plancha {

/// Where a tensor's rows come from: a file, an array, or another tensor that is reordered or
/// quantised as it is read. Safe from several threads.
class RowSource {
 public:
  virtual ~RowSource() = default;
  /// Rows [first, first + count), one after the other: in place if they lie so, else written to `scratch`.
  virtual const std::byte* read(int64_t first, int64_t count, std::vector<std::byte>& scratch) const = 0;
  /// Fills `to` with an equal part of each of the first `rows` rows, from its byte `start` on.
  virtual void read_columns(int64_t rows, int64_t start, std::span<std::byte> to) const;
};

/// A named array, seen as rows of its last dimension. Cheap to copy; keeps its source alive.
struct Tensor {
  std::string name;
  Format format = Format::kF32;
  std::vector<int64_t> shape;
  std::shared_ptr<const RowSource> source;

  int64_t columns() const { return shape.empty() ? 1 : shape.back(); }
  int64_t rows() const;
  int64_t row_bytes() const { return stored_bytes(format, columns()); }
  int64_t bytes() const { return rows() * row_bytes(); }
  std::vector<float> to_floats() const;
};

using Tensors = std::map<std::string, Tensor, std::less<>>;

/// Whether two tensors have one format, shape and content.
bool same_bytes(const Tensor& a, const Tensor& b);

/// A tensor that owns its data.
Tensor make_tensor(std::string name, Format format, std::vector<int64_t> shape, std::vector<std::byte> data);
Tensor make_tensor(std::string name, std::vector<int64_t> shape, std::span<const float> values);

}  // namespace plancha

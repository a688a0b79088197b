#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace plancha {

using Tokens = std::vector<int32_t>;

/// Row-major. With no rows, it stands for a result that the model does not have.
struct Matrix {
  int64_t rows = 0, columns = 0;
  std::vector<float> values;

  std::span<float> row(int64_t index) { return {values.data() + index * columns, size_t(columns)}; }
  std::span<const float> row(int64_t index) const {
    return {values.data() + index * columns, size_t(columns)};
  }
};

/// A view of a weight in the caller's memory, under its Hugging Face name.
struct Array {
  std::string name;
  std::string dtype;  // "float32", "float16" or "bfloat16"
  std::vector<int64_t> shape;
  std::span<const std::byte> data;
};

struct Progress {
  std::string what;  // a file that is being downloaded, or the work in hand
  int64_t done = 0, total = 0;
};

/// Called on the caller's thread, about ten times a second while it waits. An exception that it throws
/// cancels the work and reaches the caller.
using ProgressCallback = std::function<void(const Progress&)>;

}  // namespace plancha

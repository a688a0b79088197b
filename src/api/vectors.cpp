#include "api/vectors.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/parallel.h"
#include "plancha/encoders.h"

namespace plancha {
namespace {

using Vector = std::span<const float>;

// In lanes, since the compiler may not reorder one sum to use vector instructions.
template <class Term>
float sum_over(Vector a, Vector b, Term term) {
  std::array<float, 16> sums{};
  size_t i = 0;
  for (; i + sums.size() <= a.size(); i += sums.size())
    for (size_t lane = 0; lane < sums.size(); ++lane) sums[lane] += term(a[i + lane], b[i + lane]);
  for (; i < a.size(); ++i) sums[0] += term(a[i], b[i]);
  return std::reduce(sums.begin(), sums.end());
}

float dot_product(Vector a, Vector b) { return sum_over(a, b, std::multiplies()); }

float minus_euclidean(Vector a, Vector b) {
  return -std::sqrt(sum_over(a, b, [](float x, float y) { return (x - y) * (x - y); }));
}

float minus_manhattan(Vector a, Vector b) {
  return -sum_over(a, b, [](float x, float y) { return std::abs(x - y); });
}

float inverse_length(Vector vector) { return 1 / std::max(std::sqrt(dot_product(vector, vector)), 1e-12F); }

// Each column's range among these rows becomes 0 to 255.
void to_levels(Matrix& vectors) {
  std::vector<float> least(vectors.columns, HUGE_VALF), most(vectors.columns, -HUGE_VALF);
  for (size_t i = 0; i < vectors.values.size(); ++i) {
    least[i % least.size()] = std::min(least[i % least.size()], vectors.values[i]);
    most[i % most.size()] = std::max(most[i % most.size()], vectors.values[i]);
  }
  for (size_t i = 0; i < vectors.values.size(); ++i) {
    const float start = least[i % least.size()], step = (most[i % most.size()] - start) / 255;
    vectors.values[i] = step == 0 ? 0 : std::min(std::floor((vectors.values[i] - start) / step), 255.0F);
  }
}

// Eight signs to a byte, the first in its highest bit.
Matrix to_signs(const Matrix& vectors) {
  Matrix bytes{vectors.rows, ceil_div(vectors.columns, 8)};
  bytes.values.resize(bytes.rows * bytes.columns);
  for (int64_t row = 0; row < vectors.rows; ++row)
    for (int64_t column = 0; column < vectors.columns; ++column)
      if (vectors.row(row)[column] > 0) bytes.row(row)[column / 8] += float(128 >> column % 8);
  return bytes;
}

}  // namespace

void normalize_rows(Matrix& vectors) {
  for (int64_t row = 0; row < vectors.rows; ++row)
    for (const float scale = inverse_length(vectors.row(row)); float& value : vectors.row(row))
      value *= scale;
}

void keep_columns(Matrix& vectors, int columns) {
  if (columns >= vectors.columns) return;
  for (int64_t row = 1; row < vectors.rows; ++row)
    std::memmove(&vectors.values[row * columns], vectors.row(row).data(), columns * sizeof(float));
  vectors.columns = columns;
  vectors.values.resize(vectors.rows * columns);
}

void check_precision(std::string_view precision) {
  constexpr std::array<std::string_view, 5> kNames = {"float32", "int8", "uint8", "binary", "ubinary"};
  if (!std::ranges::contains(kNames, precision))
    fail(ErrorKind::kInvalidArgument, "precision must be {}, not '{}'", join(kNames, " or "), precision);
}

void reduce_precision(Matrix& vectors, std::string_view precision) {
  if (precision.ends_with("int8")) to_levels(vectors);
  if (precision.ends_with("binary")) vectors = to_signs(vectors);
  if (precision == "int8" || precision == "binary")
    for (float& value : vectors.values) value -= 128;
}

Matrix similarity(std::span<const float> first, std::span<const float> second, int64_t width,
                  std::string_view name, bool pairwise) {
  const auto measure = name == "cosine" || name == "dot" ? dot_product
                       : name == "euclidean"             ? minus_euclidean
                       : name == "manhattan"             ? minus_manhattan
                                                         : nullptr;
  if (!measure)
    fail(ErrorKind::kInvalidArgument, "a similarity is cosine, dot, euclidean or manhattan, not '{}'", name);
  if (width < 1 || first.size() % width != 0 || second.size() % width != 0)
    fail(ErrorKind::kInvalidArgument, "{} and {} values do not make vectors of {}", first.size(),
         second.size(), width);
  const int64_t rows = std::ssize(first) / width, others = std::ssize(second) / width;
  if (pairwise && rows != others)
    fail(ErrorKind::kInvalidArgument, "{} and {} vectors do not make pairs", rows, others);

  const auto scale_of = [&, cosine = name == "cosine"](Vector vector) {
    return cosine ? inverse_length(vector) : 1;
  };
  std::vector<float> scales;
  for (int64_t row = 0; row < rows; ++row) scales.push_back(scale_of(first.subspan(row * width, width)));
  Matrix result{rows, pairwise ? 1 : others};
  result.values.resize(result.rows * result.columns);
  constexpr int64_t kBlock = 64;  // of the second's vectors, which stay in a core's cache
  parallel_for(ceil_div(others, kBlock), [&](int64_t block) {
    const int64_t start = block * kBlock, end = std::min(start + kBlock, others);
    std::array<float, kBlock> own{};
    for (int64_t other = start; other < end; ++other)
      own[other - start] = scale_of(second.subspan(other * width, width));
    for (int64_t row = pairwise ? start : 0; row < (pairwise ? end : rows); ++row)
      for (int64_t other = pairwise ? row : start; other < (pairwise ? row + 1 : end); ++other)
        result.row(row)[pairwise ? 0 : other] =
            measure(first.subspan(row * width, width), second.subspan(other * width, width)) * scales[row] *
            own[other - start];
  });
  return result;
}

}  // namespace plancha

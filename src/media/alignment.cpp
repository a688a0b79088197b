#include "media/alignment.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/parallel.h"

namespace plancha::media {
namespace {

Matrix zero_matrix(int64_t rows, int64_t columns) {
  return {rows, columns, std::vector<float>(rows * columns)};
}

// [tokens, positions]
Matrix attention_weights(const Matrix& queries, const Matrix& keys, int64_t first, int64_t width) {
  Matrix weights = zero_matrix(queries.rows, keys.rows);
  std::vector<float> column(keys.rows);
  for (int64_t i = first; i < first + width; ++i) {
    for (int64_t key = 0; key < keys.rows; ++key) column[key] = keys.row(key)[i] / std::sqrt(float(width));
    for (int64_t token = 0; token < queries.rows; ++token) {
      const float query = queries.row(token)[i];
      std::ranges::transform(weights.row(token), column, weights.row(token).begin(),
                             [=](float sum, float key) { return sum + query * key; });
    }
  }
  for (int64_t token = 0; token < queries.rows; ++token) {
    const std::span<float> row = weights.row(token);
    const float largest = std::ranges::max(row);
    for (float& weight : row) weight = std::exp(weight - largest);
    const float total = std::reduce(row.begin(), row.end());
    for (float& weight : row) weight /= total;
  }
  return weights;
}

void standardise_columns(Matrix& weights, int columns) {
  for (int column = 0; column < columns; ++column) {
    double mean = 0, variance = 0;
    for (int64_t row = 0; row < weights.rows; ++row) mean += weights.row(row)[column] / double(weights.rows);
    for (int64_t row = 0; row < weights.rows; ++row) {
      const double offset = weights.row(row)[column] - mean;
      variance += offset * offset / double(weights.rows);
    }
    const double scale = variance > 0 ? 1 / std::sqrt(variance) : 0;
    for (int64_t row = 0; row < weights.rows; ++row)
      weights.row(row)[column] = float((weights.row(row)[column] - mean) * scale);
  }
}

// The median of each value and its neighbours, mirrored at the ends.
void filter_by_median(std::span<float> row, int width) {
  const int reach = width / 2, last = int(row.size()) - 1;
  if (last < reach) return;
  const std::vector<float> given(row.begin(), row.end());
  std::vector<float> near(width);
  for (int centre = 0; centre <= last; ++centre) {
    for (int i = 0; i < width; ++i) near[i] = given[last - std::abs(last - std::abs(centre + i - reach))];
    std::ranges::nth_element(near, near.begin() + reach);
    row[centre] = near[reach];
  }
}

// Dynamic time warping: the column at which the path of greatest sum, from corner to corner, enters each row.
std::vector<int> best_path(const Matrix& gains) {
  enum Move : uint8_t { kBoth, kDown, kRight };
  std::vector<Move> moves(gains.values.size());
  std::vector<float> above(gains.columns + 1, -INFINITY), sums = above;
  above[0] = 0;
  for (int64_t row = 0; row < gains.rows; ++row) {
    sums[0] = -INFINITY;
    for (int64_t column = 0; column < gains.columns; ++column) {
      const float from[] = {above[column], above[column + 1], sums[column]};
      const Move move = from[kBoth] > std::max(from[kDown], from[kRight])   ? kBoth
                        : from[kDown] > std::max(from[kBoth], from[kRight]) ? kDown
                                                                            : kRight;
      moves[row * gains.columns + column] = move;
      sums[column + 1] = from[move] + gains.row(row)[column];
    }
    std::swap(above, sums);
  }
  std::vector<int> entries(gains.rows);
  for (int64_t row = gains.rows - 1, column = gains.columns - 1; row >= 0 && column >= 0;) {
    entries[row] = int(column);
    const Move move = moves[row * gains.columns + column];
    if (move != kRight) --row;
    if (move != kDown) --column;
  }
  return entries;
}

}  // namespace

std::vector<int> align_tokens(const Matrix& queries, const Matrix& keys, int heads, int heard,
                              int filter_width) {
  const int64_t width = keys.columns / heads;
  std::vector<Matrix> by_head(heads);
  parallel_for(heads, [&](int64_t head) {
    Matrix& weights = by_head[head] = attention_weights(queries, keys, head * width, width);
    standardise_columns(weights, heard);
    for (int64_t row = 0; row < weights.rows; ++row)
      filter_by_median(weights.row(row).first(heard), filter_width);
  });
  Matrix gains = zero_matrix(queries.rows, heard);
  for (const Matrix& weights : by_head)
    for (int64_t row = 0; row < gains.rows; ++row)
      std::ranges::transform(gains.row(row), weights.row(row), gains.row(row).begin(), std::plus());
  return best_path(gains);
}

}  // namespace plancha::media

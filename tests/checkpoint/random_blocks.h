#pragma once

#include <algorithm>
#include <cmath>
#include <random>

#include "checkpoint/tensor.h"

namespace plancha::test {

/// A matrix in any quantised format, wherever that keeps its scales: each file block is random bytes, drawn
/// again until its largest weight is of a usual size.
inline Tensor random_block_matrix(Format format, int64_t rows, int64_t columns) {
  std::mt19937_64 random(rows);
  const int size = info(format).file_block_bytes;
  std::vector<std::byte> bytes(stored_bytes(format, rows * columns));
  std::vector<uint64_t> words(size / 8 + 1);
  std::vector<float> weights(info(format).file_block_weights);
  const auto all_below = [&](float limit) {
    return std::ranges::all_of(weights, [&](float it) { return std::abs(it) < limit; });
  };
  for (size_t at = 0; at < bytes.size(); at += size) {
    do {
      std::ranges::generate(words, std::ref(random));
      std::copy_n(std::as_bytes(std::span(words)).data(), size, &bytes[at]);
      dequantise(format, &bytes[at], weights);
    } while (!all_below(4) || all_below(0.03F));
  }
  return make_tensor(std::string(info(format).name), format, {rows, columns}, std::move(bytes));
}

}  // namespace plancha::test

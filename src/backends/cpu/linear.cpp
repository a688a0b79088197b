#include <algorithm>
#include <array>

#include "backends/cpu/step.h"

namespace plancha::cpu {

int block_rows(int rows, int64_t row_bytes) {
  // A block of rows goes past many strips, so its inputs should stay in the second-level cache.
  constexpr int64_t kBlockInputBytes = 512 << 10;
  constexpr int kMinBlockRows = 96;  // fewer would not pay for fetching and expanding the weights again
  constexpr int kWholeTiles = 12;
  const int most = int(std::clamp<int64_t>(kBlockInputBytes / row_bytes, kMinBlockRows, kMaxProductRows));
  return round_up(ceil_div(rows, ceil_div(rows, most)), kWholeTiles);
}

void Step::operator()(const Linear& op) const {
  const int count = rows(op.in), depth = width(op.in), chunks = ceil_div(depth, kChunk);

  // The inputs are encoded once for all the segments that share an arithmetic.
  std::array<int64_t, 3> starts = {-1, -1, -1};  // in a row's bytes, by arithmetic
  int64_t row_bytes = 0;
  for (const Linear::Segment& segment : op.segments) {
    const Arithmetic arithmetic = weights.matrix(segment.matrix).arithmetic;
    if (starts[int(arithmetic)] >= 0) continue;
    starts[int(arithmetic)] = row_bytes;
    row_bytes += int64_t(chunks) * input_bytes(arithmetic);
  }
  std::byte* encoded = scratch.reserve(count * row_bytes);
  const auto inputs = [&](Arithmetic arithmetic, int chunk, int index) {
    return encoded + starts[int(arithmetic)] * count +
           (int64_t(chunk) * count + index) * input_bytes(arithmetic);
  };
  for_rows(op.in, [&](int index) {
    for (const Arithmetic arithmetic : {Arithmetic::kFloat, Arithmetic::kInt16, Arithmetic::kInt8})
      for (int chunk = 0; starts[int(arithmetic)] >= 0 && chunk < chunks; ++chunk)
        kernels.encode(arithmetic, row(op.in, index) + ptrdiff_t(chunk) * kChunk,
                       std::min(kChunk, depth - chunk * kChunk), inputs(arithmetic, chunk, index));
  });

  const auto outputs = [&](int segment) { return weights.matrix(op.segments[segment].matrix).outputs; };
  const auto strips_of = [&](int segment) { return ceil_div(outputs(segment), kernels.strip); };
  int strips = 0;
  for (int segment = 0; segment < (op.gated ? 1 : int(op.segments.size())); ++segment)
    strips += strips_of(segment);
  const int block = block_rows(count, row_bytes);

  pool.run(ceil_div(count, block) * strips, [&](int task) {
    const int first_row = task / strips * block;
    int strip = task % strips, segment = 0, column = 0;
    for (; strip >= strips_of(segment); ++segment) {
      strip -= strips_of(segment);
      column += outputs(segment);
    }
    const auto product = [&](const Linear::Segment& part) {
      const Matrix& matrix = weights.matrix(part.matrix);
      return Product{&matrix, inputs(matrix.arithmetic, 0, first_row), weights.floats(part.bias)};
    };
    kernels.linear({.first = product(op.segments[segment]),
                    .second = op.gated ? product(op.segments[1]) : Product{},
                    .strip = strip,
                    .rows = std::min(block, count - first_row),
                    .batch_rows = count,
                    .activation = op.activation,
                    .residual = op.residual ? row(*op.residual, first_row) + column : nullptr,
                    .out = row(op.out, first_row) + column,
                    .out_width = width(op.out)});
  });
}

}  // namespace plancha::cpu

#include <algorithm>

#include "backends/cpu/step.h"

// The ops that work a row at a time.
namespace plancha::cpu {

void Step::operator()(const Embed& op) const {
  for_rows(op.out, [&](int index) {
    const std::span<float> out(row(op.out, index), width(op.out));
    weights.read_row(op.tokens, batch.tokens[index], out);
    if (op.scale != 1)
      for (float& x : out) x *= op.scale;
    const auto add = [&](Weight table, int entry) {
      std::vector<float> addend(out.size());
      weights.read_row(table, entry, addend);
      std::ranges::transform(out, addend, out.begin(), std::plus());
    };
    if (op.positions) add(*op.positions, batch.positions[index]);
    if (op.token_types) add(*op.token_types, batch.token_types[index]);
  });
}

void Step::operator()(const Norm& op) const {
  for_rows(op.out, [&](int index) {
    kernels.norm(row(op.in, index), width(op.in), weights.floats(op.weight), weights.floats(op.bias),
                 op.epsilon, op.centred, row(op.out, index));
  });
}

void Step::operator()(const Select& op) const {
  const int columns = width(op.out);
  for_rows(op.out, [&](int index) {
    const auto [first, count] = batch.outputs[index];
    float* out = row(op.out, index);
    std::copy_n(row(op.in, first), columns, out);
    for (int other = first + 1; other < first + count; ++other) {
      const float* in = row(op.in, other);
      for (int i = 0; i < columns; ++i)
        out[i] = op.pooling == Pooling::kMean ? out[i] + in[i] : std::max(out[i], in[i]);
    }
    if (op.pooling == Pooling::kMean && count > 1)
      for (int i = 0; i < columns; ++i) out[i] /= float(count);
  });
}

}  // namespace plancha::cpu

#include <algorithm>
#include <limits>

#include "backends/cpu/step.h"
#include "base/error.h"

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
    const int part = width(op.in) / op.parts;
    float* out = row(op.out, index);
    for (int first = 0; first < width(op.in); first += part)
      kernels.norm(row(op.in, index) + first, part, weights.floats(op.weight), weights.floats(op.bias),
                   op.epsilon, op.centred, out + first);
    const auto finish = [&](float scale, const float* addend) {
      kernels.map({out, out, width(op.out), 1, Activation::kNone, scale, nullptr, nullptr, addend});
    };
    if (op.residual) finish(1, row(*op.residual, index));
    if (op.scale != 1) finish(op.scale, nullptr);
  });
}

void Step::operator()(const Map& op) const {
  for_rows(op.out, [&](int index) {
    const float *in = row(op.in, index), *columns = weights.floats(op.columns);
    float* out = row(op.out, index);
    if (columns) std::transform(columns, columns + width(op.out), out, [&](float it) { return in[int(it)]; });
    kernels.map({columns ? out : in, out, width(op.out), op.in_scale, op.activation, op.scale,
                 weights.floats(op.vector), op.factor ? row(*op.factor, index) + op.factor_column : nullptr,
                 op.addend ? row(*op.addend, index) : nullptr});
  });
}

void Step::operator()(const Select& op) const {
  const int columns = width(op.out);
  for_rows(op.out, [&](int index) {
    const auto [first, count] = batch.outputs[index];
    float* out = row(op.out, index);
    std::copy_n(row(op.in, first), columns, out);
    if (op.pooling == Pooling::kJoin) return;  // its rows lie side by side already
    for (int other = first + 1; other < first + count; ++other) {
      const float* in = row(op.in, other);
      for (int i = 0; i < columns; ++i)
        out[i] = op.pooling == Pooling::kMean ? out[i] + in[i] : std::max(out[i], in[i]);
    }
    if (op.pooling == Pooling::kMean && count > 1)
      for (int i = 0; i < columns; ++i) out[i] /= float(count);
  });
}

void Step::operator()(const Custom& op) const {
  try {
    op.kernel->cpu({values[op.input(0)], values[op.input(1)], values[op.input(2)], values[op.out],
                    rows(op.out), width(op.out), op.parameters});
  } catch (const std::exception& error) {
    fail(ErrorKind::kInvalidArgument, "kernel '{}' failed: {}", op.kernel->name, error.what());
  }
  if (!op.factor && !op.bans) return;
  for_rows(op.out, [&](int index) {
    const std::span<float> out(row(op.out, index), width(op.out));
    if (op.bans) std::ranges::replace(out, -std::numeric_limits<float>::infinity(), kBannedLogit);
    if (op.factor)
      std::transform(out.begin(), out.end(), row(*op.factor, index), out.begin(), std::multiplies());
  });
}

}  // namespace plancha::cpu

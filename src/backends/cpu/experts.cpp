// Each expert's rows are gathered, and go through the same kernel as a Linear's.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "backends/cpu/step.h"

namespace plancha::cpu {
namespace {

/// Rows that one matrix multiplies at a time.
struct RowBlock {
  int expert, first, rows;
};

/// A matrix's inputs. Each block's lie together, as [chunk][row].
struct BlockInputs {
  const Matrix& matrix;
  std::byte* data = nullptr;

  int64_t row_bytes() const {
    return int64_t(ceil_div(matrix.inputs, kChunk)) * input_bytes(matrix.arithmetic);
  }
  std::byte* of(const RowBlock& block) const { return data + block.first * row_bytes(); }
  void encode(const Kernels& kernels, const float* from, const RowBlock& block, int row) const {
    for (int done = 0; done < matrix.inputs; done += kChunk, row += block.rows)
      kernels.encode(matrix.arithmetic, from + done, std::min(kChunk, matrix.inputs - done),
                     of(block) + int64_t(row) * input_bytes(matrix.arithmetic));
  }
};

void add_blocks(std::vector<RowBlock>& blocks, RowBlock all, int64_t row_bytes) {
  if (all.rows == 0) return;
  const int size = block_rows(all.rows, row_bytes);
  for (int done = 0; done < all.rows; done += size)
    blocks.push_back({all.expert, all.first + done, std::min(size, all.rows - done)});
}

/// A step's slots in the order of their experts. A slot is a row's index times `chosen`, plus its own.
struct SortedSlots {
  std::vector<int> places;  // of each slot, or -1 if it has no expert
  std::vector<int> rows;    // of each place
  std::vector<RowBlock> blocks;

  SortedSlots(const Step& step, const Experts& op, int64_t row_bytes)
      : places(size_t(step.rows(op.in)) * op.chosen) {
    std::vector<int> next(op.count);
    for (int slot = 0; slot < std::ssize(places); ++slot) {
      const float expert = step.row(op.route, slot / op.chosen)[slot % op.chosen];
      places[slot] = expert >= 0 && expert < float(op.count) ? int(expert) : -1;
      if (places[slot] >= 0) ++next[places[slot]];
    }
    int total = 0;
    for (int expert = 0; expert < op.count; ++expert) {
      add_blocks(blocks, {expert, total, next[expert]}, row_bytes);
      total += std::exchange(next[expert], total);
    }
    rows.resize(total);
    for (int slot = 0; slot < std::ssize(places); ++slot)
      if (int& place = places[slot]; place >= 0) rows[place = next[place]++] = slot / op.chosen;
  }
};

/// Calls task(block, row) for each row of each block. A thread tends to get the blocks that it multiplies
/// next.
template <class Task>
void for_block_rows(Pool& pool, const std::vector<RowBlock>& blocks, const Task& task) {
  constexpr int kRun = 16;
  int runs = 0;
  for (const RowBlock& block : blocks) runs = std::max(runs, ceil_div(block.rows, kRun));
  pool.run(int(blocks.size()) * runs, [&](int index) {
    const RowBlock& block = blocks[index / runs];
    const int first = index % runs * kRun;
    for (int row = first; row < std::min(first + kRun, block.rows); ++row) task(block, row);
  });
}

struct StackProduct {
  const BlockInputs& inputs;
  const float* bias;
};

/// out [places, outputs] = activation(first) * second, by each block's own expert.
void multiply_blocks(const Step& step, const std::vector<RowBlock>& blocks, const StackProduct& first,
                     const StackProduct* second, Activation activation, float limit, float* out) {
  const int outputs = first.inputs.matrix.outputs, strips = ceil_div(outputs, step.kernels.strip);
  step.pool.run(int(blocks.size()) * strips, [&](int task) {
    const RowBlock& block = blocks[task / strips];
    const auto product = [&](const StackProduct& stack, Matrix& own) {
      own = stack.inputs.matrix.expert(block.expert);
      return Product{&own, stack.inputs.of(block),
                     stack.bias ? stack.bias + int64_t(block.expert) * outputs : nullptr};
    };
    std::array<Matrix, 2> matrices;
    step.kernels.linear({.first = product(first, matrices[0]),
                         .second = second ? product(*second, matrices[1]) : Product{},
                         .strip = task % strips,
                         .rows = block.rows,
                         .batch_rows = block.rows,
                         .activation = activation,
                         .out = out + int64_t(block.first) * outputs,
                         .out_width = outputs,
                         .limit = limit});
  });
}

int64_t float_bytes(int64_t count) { return round_up((count + kSlackFloats) * int64_t(sizeof(float)), 64); }

float logistic(float x) { return 1 / (1 + std::exp(-x)); }

/// The numbers of the highest ranks, best first.
void choose_best(std::span<const float> ranks, std::span<int> best) {
  const int chosen = int(best.size());
  for (int expert = 0; expert < std::ssize(ranks); ++expert) {
    int place = std::min(expert, chosen);
    for (; place > 0 && ranks[expert] > ranks[best[place - 1]]; --place)
      if (place < chosen) best[place] = best[place - 1];
    if (place < chosen) best[place] = expert;
  }
}

void route_row(const Step& step, const Route& op, std::span<const float> logits, int index) {
  const Weights& weights = step.weights;
  const Softmax softmax = op.scoring == Route::Scoring::kSoftmax ? step.kernels.softmax(logits) : Softmax{};
  const auto score = [&](int expert) {
    return op.scoring == Route::Scoring::kSoftmax ? std::exp(logits[expert] - softmax.largest) / softmax.total
                                                  : logistic(logits[expert]);
  };
  std::array<float, kMaxExperts> biased;
  const float* bias = weights.floats(op.selection_bias);
  for (int expert = 0; bias && expert < std::ssize(logits); ++expert)
    biased[expert] = score(expert) + bias[expert];
  std::array<int, kMaxChosenExperts> best{};
  choose_best({bias ? biased.data() : logits.data(), logits.size()}, std::span(best).first(op.chosen));

  const RouteRow layout{op.chosen};
  float* out = step.row(op.out, index);
  std::fill_n(out, layout.width(), 0.0F);
  float total = 0;
  for (int slot = 0; slot < op.chosen; ++slot) total += out[layout.weight(slot)] = score(best[slot]);
  const float* scales = weights.floats(op.expert_scales);
  for (int slot = 0; slot < op.chosen; ++slot) {
    out[slot] = float(best[slot]);
    out[layout.weight(slot)] *= (scales ? scales[best[slot]] : 1) / (op.normalises ? total : 1);
  }
  const float *in = step.row(op.in, index), *gate = weights.floats(op.shared_gate);
  out[layout.shared_weight()] =
      gate ? logistic(std::transform_reduce(in, in + step.width(op.in), gate, 0.0F)) : 1;
}

}  // namespace

void Step::operator()(const Route& op) const {
  const int count = rows(op.in);
  BlockInputs inputs{weights.matrix(op.router)};
  const int experts = inputs.matrix.outputs;
  inputs.data = scratch.reserve(count * inputs.row_bytes() + float_bytes(int64_t(count) * experts));
  auto* logits = reinterpret_cast<float*>(inputs.data + count * inputs.row_bytes());
  std::vector<RowBlock> blocks;
  add_blocks(blocks, {0, 0, count}, inputs.row_bytes());

  for_block_rows(pool, blocks, [&](const RowBlock& block, int index) {
    inputs.encode(kernels, row(op.in, block.first + index), block, index);
  });
  multiply_blocks(*this, blocks, {inputs, weights.floats(op.bias)}, nullptr, Activation::kNone, 0, logits);
  for_rows(op.in, [&](int index) {
    route_row(*this, op, {logits + int64_t(index) * experts, size_t(experts)}, index);
  });
}

void Step::operator()(const Experts& op) const {
  BlockInputs up{weights.matrix(op.up.matrix)}, gate{op.gate ? weights.matrix(op.gate->matrix) : up.matrix},
      down{weights.matrix(op.down.matrix)};
  const SortedSlots slots(*this, op, std::max(up.row_bytes(), down.row_bytes()));
  const int64_t places = std::ssize(slots.rows);
  const int inner = up.matrix.outputs, outputs = down.matrix.outputs;

  // The down projection's inputs and results take the place of what is no longer needed.
  const bool apart = gate.matrix.arithmetic != up.matrix.arithmetic;
  const int64_t inputs_bytes =
      places * std::max(up.row_bytes() + (apart ? gate.row_bytes() : 0), down.row_bytes());
  up.data = down.data = scratch.reserve(inputs_bytes + float_bytes(places * std::max(inner, outputs)));
  gate.data = up.data + (apart ? places * up.row_bytes() : 0);
  auto* results = reinterpret_cast<float*>(up.data + inputs_bytes);

  for_block_rows(pool, slots.blocks, [&](const RowBlock& block, int index) {
    const float* in = row(op.in, slots.rows[block.first + index]);
    up.encode(kernels, in, block, index);
    if (apart) gate.encode(kernels, in, block, index);
  });
  const StackProduct ups{up, weights.floats(op.up.bias)},
      gates{gate, op.gate ? weights.floats(op.gate->bias) : nullptr};
  multiply_blocks(*this, slots.blocks, op.gate ? gates : ups, op.gate ? &ups : nullptr, op.activation,
                  op.limit, results);
  for_block_rows(pool, slots.blocks, [&](const RowBlock& block, int index) {
    down.encode(kernels, results + int64_t(block.first + index) * inner, block, index);
  });
  multiply_blocks(*this, slots.blocks, {down, weights.floats(op.down.bias)}, nullptr, Activation::kNone, 0,
                  results);

  // A lone row's results lie in every core's cache, so all threads take a part of it.
  const int part = rows(op.in) < pool.threads() ? 256 : outputs, parts = ceil_div(outputs, part);
  const RouteRow layout{op.chosen};
  pool.run(rows(op.in) * parts, [&](int task) {
    const int index = task / parts, first = task % parts * part, count = std::min(part, outputs - first);
    const float* route = row(op.route, index);
    float* out = row(op.out, index) + first;
    const auto add = [&](const float* from, float weight) {
      kernels.map(
          {.in = from + first, .out = out, .width = count, .in_scale = 1, .scale = weight, .addend = out});
    };
    std::fill_n(out, count, 0.0F);
    for (int slot = 0; slot < op.chosen; ++slot)
      if (const int64_t place = slots.places[size_t(index) * op.chosen + slot]; place >= 0)
        add(results + place * outputs, route[layout.weight(slot)]);
    if (op.shared) add(row(*op.shared, index), route[layout.shared_weight()]);
    if (op.residual) add(row(*op.residual, index), 1);
  });
}

}  // namespace plancha::cpu

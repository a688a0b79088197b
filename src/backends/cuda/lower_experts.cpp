#include <algorithm>
#include <cmath>
#include <utility>

#include "backends/cuda/lowering.h"
#include "base/arithmetic.h"
#include "base/strings.h"

namespace plancha::cuda {
namespace {

constexpr int kMostScoredRows = 256;  // cuBLASLt takes more
// Rows are multiplied one by one while the weights that they read twice cost less than sorting.
constexpr int kMostRoutedRows = 32;
constexpr double kMostRereadBytes = 24e6;

int logit_stride(int count) { return round_up(count + 1, 4); }

// The experts that so many rows can be expected to choose between them.
double experts_chosen(const Experts& op, int rows) {
  return op.count * (1 - std::pow(1 - double(op.chosen) / op.count, rows));
}

// Most experts should need one tile, unless that would be larger than any kernel's.
int tile_pairs_for(double mean_pairs, bool teams, bool every_tile) {
  if (!every_tile && mean_pairs > 24) return teams && mean_pairs > 48 ? 128 : 32;
  if (mean_pairs > 48) return teams ? 128 : 64;
  return mean_pairs > 24 ? 64 : mean_pairs > 10 ? 32 : mean_pairs > 5 ? 16 : kNarrowTilePairs;
}

// `stacks` are those of the hidden rows, then down.
Gating gating_of(const Experts& op, const std::vector<gpu::Stack>& stacks, size_t index, const float* gates) {
  if (index + 2 != stacks.size()) return {};
  return {op.activation, op.limit, stacks[index].matrix.gated, gates};
}

std::string label_of(std::string_view kernel, const gpu::Stack& stack) {
  return formatted("{} {} {} to", kernel, info(stack.matrix.layout.format).name, stack.matrix.layout.width);
}

}  // namespace

// One row's router waits for the first product beside the experts, if any, which can take a norm that adds.
void Lowering::lower(const Route& op) {
  score_route();
  unscored_ = &op;
  if (rows(op.in) > 1) score_route();
}

void Lowering::score_route() {
  if (!unscored_) return;
  const Route& op = *std::exchange(unscored_, nullptr);
  const int tokens = rows(op.in), count = target_.weights.rows(op.router);
  const Unnormed input = unnormed(op.in);
  const int logits = scratch(int64_t(4) * tokens * logit_stride(count));
  logits_[op.out] = {&op, logits};
  auto* router = pointer<float>(target_.weights.vector(op.router));
  const bool is_large = tokens > kMostScoredRows && width(op.in) % 4 == 0;
  if (is_large) {
    const Blas::Product product{{router, width(op.in)},
                                {reads(input.buffer), stride(op.in)},
                                {writes(logits), logit_stride(count)},
                                writes(scratch(Blas::kWorkspaceBytes)),
                                tokens,
                                count,
                                width(op.in)};
    if (run_) run_->blas.multiply(run_->stream, product);
    launched("router, cuBLASLt", count);
  }
  const int first = is_large ? count : 0, end = op.shared_gate ? count + 1 : count;
  if (first < end)
    emit("router", end - first,
         ScoreKernel{reads(input.buffer), router, pointer<float>(target_.weights.vector(op.shared_gate)),
                     arguments_of(input.norm), writes(logits), tokens, width(op.in), count, first, end,
                     logit_stride(count)});
  awaits_experts_ = std::ranges::any_of(values_[op.out].readers,
                                        [](const Op* it) { return std::holds_alternative<Experts>(*it); });
}

Routing Lowering::routing_of(Value route, int count, int chosen) {
  Routing routing{.tokens = rows(route), .count = count, .chosen = chosen};
  if (values_[route].buffer) {
    routing.route = reads(*values_[route].buffer);
    return routing;
  }
  const auto [op, logits] = logits_.at(route);
  routing.logits = reads(logits);
  routing.bias = pointer<float>(target_.weights.vector(op->bias));
  routing.selection_bias = pointer<float>(target_.weights.vector(op->selection_bias));
  routing.expert_scales = pointer<float>(target_.weights.vector(op->expert_scales));
  routing.logit_stride = logit_stride(count);
  routing.sigmoid = op->scoring == Route::Scoring::kSigmoid;
  routing.normalises = op->normalises;
  routing.gates_shared = op->shared_gate.has_value();
  return routing;
}

void Lowering::choose(Value route) {
  const Route& op = *logits_.at(route).op;
  ChooseKernel kernel{routing_of(route, target_.weights.rows(op.router), op.chosen)};
  kernel.routing.route =
      writes(values_[route].buffer.emplace(scratch(int64_t(4) * rows(route) * stride(route))));
  emit("choose", 0, kernel);
}

bool Lowering::routed_matvec(const Experts& op, const std::vector<gpu::Stack>& stacks) {
  const int tokens = rows(op.in), hidden_stride = round_up(stacks[0].matrix.columns, 8);
  std::vector<RoutedKernel> kernels;
  double expert_bytes = 0;
  for (const gpu::Stack& stack : stacks) {
    const bool mixes = &stack == &stacks.back();
    RoutedKernel kernel{.matrix = matrix_of(stack),
                        .expert_bytes = stack.stride,
                        .routing = {.tokens = tokens, .chosen = op.chosen},
                        .gating = gating_of(op, stacks, kernels.size(), nullptr),
                        .width = stack.matrix.layout.width,
                        .source_stride = mixes ? hidden_stride : stride(op.in),
                        .stride = mixes ? stride(op.out) : hidden_stride,
                        .bytes = target_.precision == Precision::kAuto,
                        .mixes = mixes};
    if (tokens > kMostRoutedRows || !fit(target_.card, kernel)) return false;
    kernels.push_back(kernel);
    expert_bytes += double(stack.stride);
  }
  if ((tokens * op.chosen - experts_chosen(op, tokens)) * expert_bytes > kMostRereadBytes) return false;

  // No launch may come between the kernels.
  const int shared = op.shared ? plain(*op.shared) : kAbsent,
            residual = op.residual ? plain(*op.residual) : kAbsent;
  if (!logits_.contains(op.route)) plain(op.route);
  const Unnormed input = unnormed(op.in);
  int last = kAbsent;  // what the launch before wrote
  for (size_t i = 0; i < kernels.size(); ++i) {
    RoutedKernel& kernel = kernels[i];
    const int result =
        kernel.mixes ? plain(op.out) : scratch(int64_t(4) * tokens * op.chosen * hidden_stride);
    kernel.routing = routing_of(op.route, op.count, op.chosen);
    kernel.source = reads(kernel.mixes ? last : input.buffer);
    if (kernel.mixes) {
      kernel.shared = reads(shared);
      kernel.residual = reads(residual);
    } else {
      kernel.norm = arguments_of(input.norm);
      kernel.gating.gates = reads(last);
      kernel.settled = unsettled_ && *unsettled_ != input.buffer && kernel.routing.logits;
    }
    kernel.result = writes(last = result);
    emit(label_of("experts' matvec", stacks[i]), kernel.matrix.columns, kernel);
  }
  return true;
}

void Lowering::grouped_matmul(const Experts& op, const std::vector<gpu::Stack>& stacks) {
  const bool in_halves = target_.precision == Precision::kAuto;
  const int pairs = rows(op.in) * op.chosen;
  const auto matrices_of = [](const gpu::Stack& stack) {
    return Matrices{{matrix_of(stack)}, 1, stack.matrix.layout.width};
  };
  const bool teams = std::ranges::all_of(
      stacks, [&](const gpu::Stack& stack) { return runs_on_teams(target_.card, matrices_of(stack)); });
  const bool every_tile =
      std::ranges::all_of(stacks, [](auto& it) { return has_every_tile(it.matrix.layout.format); });
  const int tile_pairs =
      in_halves ? tile_pairs_for(double(pairs) / op.count, teams, every_tile) : kNarrowTilePairs;
  const int tile_count = (pairs + std::min(op.count, pairs) * (tile_pairs - 1)) / tile_pairs;

  Operand input = in_halves ? halves(op.in) : Operand{plain(op.in), {.stride = stride(op.in)}};
  plain(op.route);
  const int tiles = scratch(int64_t(sizeof(Tile)) * tile_count),
            sorted = scratch(int64_t(4) * tile_count * tile_pairs);
  emit("sort", 0,
       SortKernel{routing_of(op.route, op.count, op.chosen), writes<Tile>(tiles), writes<int>(sorted),
                  tile_count, tile_pairs});

  Operand last{kAbsent};  // what the product before wrote
  const auto new_rows = [&](int columns, bool as_halves) {
    const int padded = round_up(columns, 8);
    return Operand{scratch(int64_t(as_halves ? 2 : 4) * pairs * padded),
                   {.stride = padded, .halves = as_halves}};
  };
  for (size_t i = 0; i < stacks.size(); ++i) {
    const gpu::Matrix& matrix = stacks[i].matrix;
    const bool is_down = i + 1 == stacks.size(), is_gate = i + 3 == stacks.size();
    if (is_down) input = std::exchange(last, {kAbsent});
    if (is_down && in_halves && !input.source.halves) {
      Operand scaled = new_rows(matrix.layout.width, true);
      scaled.row_scales = scratch(int64_t(4) * pairs);
      emit("narrow", matrix.layout.width,
           AddingNormKernel{{.control = target_.control,
                             .source = source(input),
                             .halves = sink(scaled),
                             .row_scales = writes(scaled.row_scales),
                             .rows = pairs,
                             .width = matrix.layout.width},
                            nullptr,
                            1});
      input = scaled;
    }
    const Operand result = new_rows(matrix.columns, narrows() && !is_gate);
    MatmulKernel kernel{
        .control = target_.control,
        .matrices = matrices_of(stacks[i]),
        .source = reads(input.buffer),
        .row_scales = reads(input.row_scales),
        .result = writes(result.buffer),
        .tokens = tile_count * tile_pairs,
        .source_stride = input.source.stride,
        .stride = result.source.stride,
        .grouping = {reads<Tile>(tiles), reads<int>(sorted), tile_count, tile_pairs, is_down ? 1 : op.chosen,
                     stacks[i].stride, gating_of(op, stacks, i, reads(last.buffer)), result.source.halves}};
    const std::string label = label_of("experts' matmul", stacks[i]);
    if (!in_halves) {
      emit(label, matrix.columns, FloatMatmulKernel{kernel});
    } else if (tile_pairs == kNarrowTilePairs) {
      emit(label, matrix.columns, NarrowMatmulKernel{kernel});
    } else {
      fit(target_.card, kernel);
      if (kernel.arranged_bytes != 0) kernel.arranged = writes(scratch(kernel.arranged_bytes));
      emit(label, matrix.columns, kernel);
    }
    last = result;
  }

  const Operand shared = op.shared ? any_form(*op.shared) : Operand{kAbsent};
  const int residual = op.residual ? plain(*op.residual) : kAbsent, result = plain(op.out);
  emit("mix", width(op.out),
       MixKernel{target_.control, routing_of(op.route, op.count, op.chosen), source(last), source(shared),
                 reads(residual), writes(result), width(op.out)});
}

void Lowering::lower(const Experts& op) {
  score_route();
  awaits_experts_ = false;
  std::vector<gpu::Stack> stacks = target_.weights.hidden_stacks(op);
  stacks.push_back(target_.weights.down_stack(op));
  if (!routed_matvec(op, stacks)) grouped_matmul(op, stacks);
}

}  // namespace plancha::cuda

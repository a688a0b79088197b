#include <algorithm>
#include <ranges>
#include <set>

#include "base/arithmetic.h"
#include "base/error.h"
#include "checkpoint/views.h"
#include "models/adapter.h"

namespace plancha::models {
namespace {

constexpr int kRankMultiple = 8;

/// An update as one product needs it, since its matrix may be a view of the one that was adapted.
struct Term {
  const LowRankUpdate* update;
  std::vector<int64_t> outputs;  // for each of the product's: a row of b, or -1
  std::vector<int64_t> inputs;   // for each of the product's: a column of a
};

/// A matrix for each adapter, one above the other. An adapter's terms each take some of the ranks.
class AdapterStack : public RowSource {
 public:
  struct Part {
    Tensor values;
    float scale;
    std::vector<int64_t> order;
  };
  /// Of the a's, [ranks, width] each, or else of the b's, [height, ranks].
  AdapterStack(std::vector<std::vector<Part>> adapters, bool of_a, int64_t height, int64_t width)
      : adapters_(std::move(adapters)), of_a_(of_a), height_(height), width_(width) {}

  const std::byte* read(int64_t first, int64_t count, std::vector<std::byte>& scratch) const override {
    scratch.assign(count * width_ * sizeof(float), {});
    auto* rows = reinterpret_cast<float*>(scratch.data());
    for (int64_t adapter = first / height_; adapter * height_ < first + count; ++adapter) {
      const int64_t top = adapter * height_ - first;
      int64_t rank = 0;
      for (const auto& [tensor, scale, order] : adapters_[adapter]) {
        const std::vector<float> values = tensor.to_floats();
        const int64_t columns = tensor.columns(), start = top + (of_a_ ? rank : 0);
        const int64_t end = std::min(start + (of_a_ ? tensor.rows() : height_), count);
        for (int64_t row = std::max<int64_t>(start, 0); row < end; ++row) {
          const int64_t own = of_a_ ? row - start : order[row - start];
          for (int64_t i = 0; own >= 0 && i < columns; ++i)
            rows[row * width_ + (of_a_ ? i : rank + i)] =
                scale * values[own * columns + (of_a_ ? order[i] : i)];
        }
        rank += of_a_ ? tensor.rows() : columns;
      }
    }
    return scratch.data();
  }

 private:
  std::vector<std::vector<Part>> adapters_;
  bool of_a_;
  int64_t height_, width_;
};

// For each of a root's rows or columns, which of a view's it is, or -1.
std::vector<int64_t> inverse_order(const std::vector<int64_t>& order, int64_t size) {
  std::vector<int64_t> inverse(size, -1);
  for (int64_t i = 0; i < std::ssize(order); ++i) inverse[order[i]] = i;
  return inverse;
}

class PlanAdapter {
 public:
  PlanAdapter(Program& program, std::span<const Adapter> adapters) : program_(program), adapters_(adapters) {
    for (size_t index = 0; index < adapters.size(); ++index)
      for (const LowRankUpdate& update : adapters[index].updates)
        by_root_.emplace(trace(update.matrix).front().root.source.get(), std::pair(index, &update));
  }

  /// Values keep their numbers, so that a readout means the same in both. A plan that is not `routed`
  /// only has its products divided as its twin's are, or a GPU would hold their weights in two arrangements.
  Plan rewritten(const Plan& plan, bool routed) {
    plan_ = {.values = plan.values, .inputs = plan.inputs};
    for (const Rows rows : {Rows::kTokens, Rows::kOutputs})
      if (routed) plan_.inputs.push_back(new_value({rows, RouteRow{1}.width()}));
    for (size_t index = 0; index < plan.ops.size(); ++index) {
      if (const auto* linear = std::get_if<Linear>(&plan.ops[index])) {
        adapt(*linear, routed);
      } else {
        plan_.ops.push_back(plan.ops[index]);
      }
      plan_.layers.resize(plan_.ops.size(), plan.layers[index]);
    }
    return std::move(plan_);
  }

  void check_all_applied() const {
    // Most heads have no use for BERT's pooler.
    for (const auto& [index, update] : std::views::values(by_root_))
      if (!applied_.contains(update) && !update->name.contains("pooler."))
        fail(ErrorKind::kUnsupported, "the adapter {}: the tensor {} is for a weight that cannot be adapted",
             adapters_[index].name, update->name);
  }

 private:
  using Terms = std::vector<std::vector<Term>>;  // by adapter
  using Stacks = std::pair<Weight, Weight>;

  Value new_value(ValueShape shape) {
    plan_.values.push_back(shape);
    return Value(plan_.values.size()) - 1;
  }

  // `piece` is of a segment that starts at column `first` of the product's.
  static std::optional<Term> term_of(const LowRankUpdate& update, const Provenance& piece, int64_t first,
                                     int64_t width) {
    Provenance own = std::move(trace(update.matrix).front());
    if (own.transposed != piece.transposed) std::swap(own.rows, own.columns);
    if (std::ssize(own.rows) != update.b.rows() || std::ssize(piece.columns) != update.a.columns())
      return std::nullopt;
    Term term{&update, piece.rows, piece.columns};
    const int64_t rows = piece.root.rows(), columns = piece.root.columns();
    for (const auto& [order, through, size] :
         {std::tuple(&term.outputs, &own.rows, piece.transposed ? columns : rows),
          std::tuple(&term.inputs, &own.columns, piece.transposed ? rows : columns)}) {
      const std::vector<int64_t> inverse = inverse_order(*through, size);
      for (int64_t& index : *order) index = index < 0 ? -1 : inverse[index];
    }
    if (std::ranges::contains(term.inputs, -1) || std::ranges::max(term.outputs) < 0) return std::nullopt;
    term.outputs.insert(term.outputs.begin(), first, -1);
    term.outputs.resize(width, -1);
    return term;
  }

  auto updates_of(const Tensor& root, bool gathered) const {
    const RowSource* source = root.source.get();
    // A matrix whose columns were sorted to go with a gathered input is no view, but has the same rows.
    for (auto it = by_root_.begin(); gathered && it != by_root_.end(); ++it)
      if (it->second.second->matrix.name == root.name) source = it->first;
    const auto [first, last] = by_root_.equal_range(source);
    return std::views::values(std::ranges::subrange(first, last));
  }

  Terms terms_of(std::span<const Weight> matrices, int64_t width, bool gathered) {
    Terms terms(adapters_.size());
    int64_t first = 0;
    for (const Weight weight : matrices) {
      const Tensor& matrix = program_.weights[weight];
      for (const Provenance& piece : trace(matrix)) {
        for (const auto& [index, update] : updates_of(piece.root, gathered)) {
          if (std::optional<Term> term = term_of(*update, piece, first, width)) {
            terms[index].push_back(std::move(*term));
            applied_.insert(update);
          }
        }
      }
      first += matrix.rows();
    }
    return terms;
  }

  // Empty if no adapter has any. Plans that share a product share these.
  std::optional<Stacks> stacks_of(std::span<const Linear::Segment> segments, Value in, bool gathered) {
    std::vector<Weight> matrices;
    int64_t width = 0;
    for (const Linear::Segment& segment : segments)
      width += program_.weights[matrices.emplace_back(segment.matrix)].rows();
    const auto [found, is_new] = stacks_.try_emplace(matrices);
    if (!is_new) return found->second;
    std::vector<std::vector<AdapterStack::Part>> as, bs;
    int64_t ranks = 0;
    for (std::vector<Term>& terms : terms_of(matrices, width, gathered)) {
      as.emplace_back(), bs.emplace_back();
      int64_t own = 0;
      for (auto& [update, outputs, inputs] : terms) {
        as.back().push_back({update->a, 1, std::move(inputs)});
        bs.back().push_back({update->b, update->scale, std::move(outputs)});
        own += update->a.rows();
      }
      ranks = std::max(ranks, round_up(own, kRankMultiple));
    }
    if (ranks == 0) return std::nullopt;
    const std::string name = program_.weights[matrices.front()].name + "'s adapters";
    const auto add = [&](auto& parts, bool of_a, int64_t rows, int64_t columns) {
      program_.weights.push_back({name,
                                  Format::kF32,
                                  {std::ssize(adapters_) * rows, columns},
                                  std::make_shared<AdapterStack>(std::move(parts), of_a, rows, columns)});
      return Weight(program_.weights.size()) - 1;
    };
    return found->second = Stacks{add(as, true, ranks, plan_.values[in].width), add(bs, false, width, ranks)};
  }

  void adapt(const Linear& op, bool routed) {
    const auto writer = std::ranges::find(plan_.ops, op.in, writes);
    const Map* gather = writer != plan_.ops.end() ? std::get_if<Map>(&*writer) : nullptr;
    const Value in = gather && gather->columns ? gather->in : op.in;
    const ValueShape shape = plan_.values[op.out];
    const std::span<const Linear::Segment> segments = op.segments;
    // The activation comes after the sum, so a gate and what it multiplies are made apart.
    std::vector parts = {op.gated ? segments.first(1) : segments};
    if (op.gated) parts.push_back(segments.last(1));
    std::vector<std::optional<Stacks>> stacks;
    for (const auto part : parts) stacks.push_back(stacks_of(part, in, in != op.in));
    if ((!stacks.front() && !stacks.back()) || (!routed && !op.gated)) return plan_.ops.push_back(op);

    const bool activates = op.gated || op.activation != Activation::kNone;
    std::vector<Value> sums;
    for (const auto part : parts)
      plan_.ops.emplace_back(Linear{.in = op.in,
                                    .out = sums.emplace_back(new_value(shape)),
                                    .segments = {part.begin(), part.end()},
                                    .residual = activates ? std::nullopt : op.residual});
    for (size_t i = 0; i < parts.size(); ++i) {
      if (!routed || !stacks[i]) continue;
      const Value product = std::exchange(sums[i], activates ? new_value(shape) : op.out);
      plan_.ops.emplace_back(Experts{.in = in,
                                     .route = plan_.inputs.end()[shape.rows == Rows::kTokens ? -2 : -1],
                                     .out = sums[i],
                                     .count = int(adapters_.size()),
                                     .chosen = 1,
                                     .up = {stacks[i]->first},
                                     .down = {stacks[i]->second},
                                     .residual = product});
    }
    if (activates)
      plan_.ops.emplace_back(Map{.in = sums.front(),
                                 .out = op.out,
                                 .activation = op.activation,
                                 .factor = op.gated ? std::optional(sums.back()) : std::nullopt,
                                 .addend = op.residual});
  }

  Program& program_;
  std::span<const Adapter> adapters_;
  std::multimap<const RowSource*, std::pair<size_t, const LowRankUpdate*>> by_root_;
  std::map<std::vector<Weight>, std::optional<Stacks>> stacks_;
  std::set<const LowRankUpdate*> applied_;
  Plan plan_;
};

}  // namespace

void add_adapters(Network& network, std::span<const Adapter> adapters) {
  if (adapters.empty()) return;
  std::vector<Plan>& plans = network.program.plans;
  PlanAdapter adapter(network.program, adapters);
  network.adapted_plans = int(plans.size());
  for (int index = 0; index < network.adapted_plans; ++index) {
    plans.push_back(adapter.rewritten(plans[index], true));
    plans[index] = adapter.rewritten(plans[index], false);
  }
  adapter.check_all_applied();
  for (const Adapter& each : adapters) network.adapters.push_back(each.name);
}

}  // namespace plancha::models

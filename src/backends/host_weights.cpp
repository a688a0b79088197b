#include "backends/host_weights.h"

#include <algorithm>
#include <set>
#include <utility>

#include "backends/cpu/step.h"
#include "backends/gpu/step.h"
#include "backends/held.h"
#include "backends/repack_table.h"
#include "checkpoint/views.h"

namespace plancha {
namespace {

// A slow bus, and a fast core. No clock is read, so a run repeats exactly.
constexpr double kBusBytes = 20e9, kCoreProducts = 40e9;  // a second
constexpr int kFewestStreamedRows = 16, kMostUnstreamedRows = 512;

// The moved ops, with their matrices in the formats that the GPU takes, and what may run between two of them.
Program hosted_part(const Program& program, Precision precision, std::span<const Movable> moved) {
  Program part{.weights = program.weights, .plans = {{}}};
  std::vector<Op>& ops = part.plans[0].ops;
  std::set<Weight> matrices;
  for (const Movable& it : moved) matrices.insert(it.weights.begin(), it.weights.end());
  for (const Weight weight : matrices)
    part.weights[weight] = convert(program.weights[weight], held(program.weights[weight], precision).format);
  for (const Plan& plan : program.plans)
    for (const Op& op : plan.ops) {
      bool is_hosted = std::holds_alternative<Norm>(op) || std::holds_alternative<Map>(op);
      visit_operands(op, [&](Operand kind, Weight weight) {
        is_hosted |= is_weight(kind) && matrices.contains(weight);
      });
      if (is_hosted) ops.push_back(op);
    }
  return part;
}

class HostWeights : public gpu::Host {
 public:
  HostWeights(const Program& program, Precision precision, std::span<const Movable> moved, bool streams,
              int threads)
      : weights_(hosted_part(program, precision, moved), precision, kernels_, streams),
        cache_({}, precision),
        pool_(threads),
        loads_(program.weights.size(), gpu::kOnDevice) {
    std::map<std::pair<int, int>, int> numbers;  // of loads, by plan and layer
    double bytes = 0, products = 1;              // of one row
    for (const Movable& it : moved) {
      const bool is_streamed = streams && it.streams() && can_repack(it);
      const int load = is_streamed
                           ? numbers.emplace(std::pair(it.plan, it.layer), int(numbers.size())).first->second
                           : gpu::kNeverStreamed;
      for (const Weight weight : it.weights) {
        loads_[weight] = load;
        if (!is_streamed) continue;
        const Tensor& tensor = program.weights[weight];
        bytes += double(stored_bytes(weights_.matrix(weight).format, tensor.rows() * tensor.columns()));
        products += it.share_read() * double(tensor.rows() * tensor.columns());
      }
    }
    const double rows = bytes / kBusBytes / (products / (kCoreProducts * threads));
    streamed_rows_ = int(std::clamp<double>(rows, kFewestStreamedRows, kMostUnstreamedRows));
  }

  std::span<const int> loads() const override { return loads_; }
  int streamed_rows() const override { return streamed_rows_; }
  std::span<std::byte> memory() const override { return weights_.memory(); }

  Strips strips(Weight weight) const override {
    const cpu::Matrix& it = weights_.matrix(weight);
    return {it.data,         it.outputs,     kernels_.strip, cpu::kChunk,
            it.expert_bytes, it.strip_bytes, it.chunk_bytes};
  }

  const gpu::RepackTable& table(Weight weight, int inputs) const override {
    return *tables_.at({weights_.matrix(weight).format, inputs});
  }

  void run(const Plan& plan, const gpu::HostWork& work, std::byte* results) override {
    batch_.tokens.resize(work.rows);
    batch_.outputs.resize(work.rows);
    cpu::Step step{kernels_, pool_, weights_, cache_, scratch_, plan, batch_, place_values(plan, work)};
    const auto shared_row = [&](const gpu::HostWork::Crossing& it, int64_t row) {
      return reinterpret_cast<float*>(results + it.offset) + row * gpu::stride_of(plan.values[it.value]);
    };
    for (const auto& it : work.sent)
      step.for_rows(it.value, [&](int row) {
        std::copy_n(shared_row(it, row), step.width(it.value), step.row(it.value, row));
      });
    for (const Op& op : work.ops) std::visit(step, op);
    for (const auto& it : work.received)
      step.for_rows(it.value, [&](int row) {
        std::copy_n(step.row(it.value, row), step.width(it.value), shared_row(it, row));
      });
  }

 private:
  bool can_repack(const Movable& it) {
    const auto* linear = std::get_if<Linear>(it.op);
    for (const Weight& weight : it.weights) {
      const cpu::Matrix& matrix = weights_.matrix(weight);
      // A GPU joins segments with no gap, and the next one would start within a group.
      if (linear && !linear->gated && &weight != &it.weights.back() && matrix.outputs % gpu::kGroupRows != 0)
        return false;
      for (const int inputs : {matrix.inputs >= cpu::kChunk ? cpu::kChunk : 0, matrix.inputs % cpu::kChunk}) {
        if (inputs == 0) continue;
        const auto [table, is_new] = tables_.try_emplace({matrix.format, inputs});
        if (is_new) table->second = learn_repack_table(matrix.format, inputs, kernels_);
        if (!table->second) return false;
      }
    }
    return true;
  }

  std::vector<float*> place_values(const Plan& plan, const gpu::HostWork& work) {
    std::vector<Value> used;
    for (const auto& it : work.sent) used.push_back(it.value);
    for (const Op& op : work.ops) used.push_back(*writes(op));
    const auto floats = [&](Value value) {
      return round_up(int64_t(work.rows) * plan.values[value].width + cpu::kSlackFloats, 16);
    };
    int64_t total = 0;
    for (const Value value : used) total += floats(value);
    auto* next = reinterpret_cast<float*>(values_.reserve(4 * total));
    std::vector<float*> places(plan.values.size());
    for (const Value value : used) places[value] = std::exchange(next, next + floats(value));
    return places;
  }

  const cpu::Kernels& kernels_ = cpu::supported_kernels().back();
  cpu::Weights weights_;
  cpu::Cache cache_;  // empty
  cpu::Pool pool_;
  cpu::Scratch values_, scratch_;
  Batch batch_;
  std::vector<int> loads_;
  int streamed_rows_ = 0;
  std::map<std::pair<Format, int>, std::optional<gpu::RepackTable>> tables_;  // by the inputs of a chunk
};

}  // namespace

std::shared_ptr<gpu::Host> hold_on_host(const Program& program, Precision precision,
                                        std::span<const Movable> moved, bool streams, int threads) {
  return std::make_shared<HostWeights>(program, precision, moved, streams, threads);
}

}  // namespace plancha

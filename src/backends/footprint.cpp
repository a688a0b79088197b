#include "backends/footprint.h"

#include <algorithm>
#include <set>

#include "backends/held.h"
#include "plan/arena.h"

namespace plancha {
namespace {

struct Usage {
  std::set<int> weights, cache_layers, state_layers;
};

Usage usage_of(const Program& program, LayerRange layers) {
  Usage usage;
  for (const Plan& plan : program.plans) {
    for (size_t op = 0; op < plan.ops.size(); ++op) {
      if (!layers.contains(plan.layers[op])) continue;
      const auto* embed = std::get_if<Embed>(&plan.ops[op]);
      visit_operands(plan.ops[op], [&](Operand kind, int index) {
        if (kind == Operand::kCache) usage.cache_layers.insert(index);
        if (kind == Operand::kState) usage.state_layers.insert(index);
        if (is_weight(kind) && !(embed && embed->on_host && index == embed->tokens))
          usage.weights.insert(index);
      });
    }
  }
  return usage;
}

}  // namespace

int64_t weight_bytes(const Program& program, Precision precision, LayerRange layers) {
  int64_t bytes = 0;
  for (const int weight : usage_of(program, layers).weights)
    bytes += held(program.weights[weight], precision).bytes;
  return bytes;
}

int64_t cache_bytes(const Program& program, Precision precision, int tokens, LayerRange layers) {
  int64_t bytes = 0;
  for (const int index : usage_of(program, layers).cache_layers) {
    const CacheLayer& layer = program.cache_layers[index];
    const int head =
        layer.eight_bit ? layer.head_dim + 4 : layer.head_dim * (precision == Precision::kFloat32 ? 4 : 2);
    bytes +=
        int64_t(2) * layer.kv_heads * head * (layer.window > 0 ? std::min(tokens, layer.window) : tokens);
  }
  return bytes;
}

int64_t state_bytes(const Program& program, LayerRange layers) {
  int64_t pieces = 0;
  for (const int index : usage_of(program, layers).state_layers)
    pieces += program.state_layers[index].pieces();
  return pieces * PageLayout({}, {}, program.state_layers).slot_bytes;
}

int64_t step_bytes(const Program& program, int rows) {
  constexpr int kRowsToAnOutput = 32;
  constexpr int64_t kMostScratchBytes = 192 << 20;
  int64_t values = 0, routed = 0, unpacked = 0;
  for (const Plan& plan : program.plans) {
    values = std::max(values, pack_arena(value_lifetimes(plan, rows, rows / kRowsToAnOutput, {}), 256).bytes);
    for (const Op& op : plan.ops) {
      for (const Weight matrix : operands(op, Operand::kMatrix))
        unpacked = std::max(unpacked, 2 * program.weights[matrix].rows() * program.weights[matrix].columns());
      if (const auto* it = std::get_if<Experts>(&op))
        routed = std::max(
            routed, it->chosen * (program.weights[it->down.matrix].columns() + plan.values[it->out].width));
    }
  }
  // Beside a number's four bytes, there is often a narrow copy of it.
  return values / 4 * 6 + routed * rows * 6 + std::min(unpacked, kMostScratchBytes);
}

}  // namespace plancha

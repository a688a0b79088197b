#include "backends/footprint.h"

#include <algorithm>
#include <set>

#include "backends/held.h"

namespace plancha {
namespace {

struct Usage {
  std::set<int> weights, cache_layers, state_layers;
};

Usage usage_of(const Program& program, LayerRange layers) {
  Usage usage;
  for (const Plan& plan : program.plans) {
    for (size_t op = 0; op < plan.ops.size(); ++op) {
      if (plan.layers[op] < layers.first || plan.layers[op] >= layers.end) continue;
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

}  // namespace plancha

#include "engine/pace.h"

#include <algorithm>

namespace plancha::engine {
namespace {

constexpr int kRowsBesideStreams = 512;
// About half a second of two fast cores.
constexpr int64_t kHostProducts = int64_t(1) << 38;
// The CPU reads its weights once for a block of this many rows or a few more, so more gain little.
constexpr int kHostBlock = 96;
// Attention multiplies floats, which takes this many times as long as the matrices' integers do.
constexpr int kFloatCost = 4;
constexpr int kSharedDivisor = 4;
// An encoder's inputs, such as patches, are allocated for each step. The allocator reuses memory of this
// size, where more would come from the system and take a fault for each page.
constexpr size_t kMostInputBytes = 24 << 20;

}  // namespace

Pace::Pace(const models::Network& network, const DeviceDescription& device)
    : on_host_(device.kind == DeviceKind::kCpu),
      most_rows_(device.step_rows *
                 (on_host_ || network.decoder ? 1 : encoder_rows_factor(network.hidden_size))) {
  const Program& program = network.program;
  const Plan& plan = program.plans[network.last_stack().plan];
  for (const Value input : plan.inputs)
    most_rows_ =
        std::min(most_rows_, std::max(int(kMostInputBytes / sizeof(float) / plan.values[input].width), 1));
  for (const Op& op : plan.ops) {
    if (const auto* linear = std::get_if<Linear>(&op);
        linear && plan.values[linear->out].rows == Rows::kTokens)
      for (const Linear::Segment& segment : linear->segments)
        row_products_ += program.weights[segment.matrix].rows() * program.weights[segment.matrix].columns();
    if (const auto* attention = std::get_if<Attention>(&op))
      attentions_.push_back({program.cache_layers[attention->cache_layer].window,
                             int64_t(2) * kFloatCost * plan.values[attention->out].width});
  }
}

int Pace::rows(int depth, bool shared, bool streams) const {
  if (!on_host_) return shared && streams ? std::min(most_rows_, kRowsBesideStreams) : most_rows_;
  int64_t products = row_products_;
  for (const auto [window, each] : attentions_)
    products += each * (window > 0 ? std::min(depth, window) : depth);
  int64_t rows = kHostProducts / (shared ? kSharedDivisor : 1) / products;
  // Alone, a step keeps a whole block while the matrices are most of its work.
  if (!shared && products < 2 * row_products_) rows = std::max<int64_t>(rows, kHostBlock);
  if (rows >= most_rows_) return most_rows_;
  rows -= rows % (rows >= kHostBlock ? kHostBlock : kPageTokens);
  return std::min(most_rows_, std::max(int(rows), kPageTokens));
}

}  // namespace plancha::engine

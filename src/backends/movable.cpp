#include "backends/movable.h"

#include <algorithm>
#include <map>
#include <set>

namespace plancha {
namespace {

std::vector<Weight> large_weights(const Op& op) {
  if (const auto* embed = std::get_if<Embed>(&op)) return {embed->tokens};
  const auto* experts = std::get_if<Experts>(&op);
  // A linear one is an adapter: too small to be worth the GPU's pause.
  if (experts && !experts->gate && experts->activation == Activation::kNone) return {};
  return operands(op, experts ? Operand::kStack : Operand::kMatrix);
}

// An MLP is a product with an activation, and the product that reads it.
Movable::Kind kind_in(const Plan& plan, const Op& op, std::set<Value>& activated) {
  using enum Movable::Kind;
  const auto* linear = std::get_if<Linear>(&op);
  if (!linear) return std::holds_alternative<Embed>(op) ? kTable : kExperts;
  if (plan.values[linear->out].rows == Rows::kOutputs) return kHead;
  if (linear->activation != Activation::kNone) activated.insert(linear->out);
  return activated.contains(linear->in) || activated.contains(linear->out) ? kMlp : kOther;
}

}  // namespace

double Movable::share_read() const {
  const auto* experts = std::get_if<Experts>(op);
  return experts ? double(experts->chosen) / experts->count : kind == Kind::kTable ? 0 : 1;
}

std::vector<Movable> movables(const Program& program) {
  using Use = std::pair<Operand, std::vector<Weight>>;  // how an op takes a weight, and with which others
  std::map<Weight, std::set<Use>> uses;
  std::vector<Movable> found;
  for (int index = 0; index < std::ssize(program.plans); ++index) {
    const Plan& plan = program.plans[index];
    std::set<Value> activated;
    for (size_t i = 0; i < plan.ops.size(); ++i) {
      const Op& op = plan.ops[i];
      const std::vector<Weight> weights = large_weights(op);
      if (!weights.empty()) {
        const Movable::Kind kind = kind_in(plan, op, activated);
        const auto* embed = std::get_if<Embed>(&op);
        if (!uses.contains(weights[0]) && !(embed && embed->on_host))
          found.push_back({kind, index, plan.layers[i], &op, weights});
      }
      visit_operands(op, [&](Operand kind, Weight weight) {
        if (is_weight(kind)) uses[weight].emplace(kind, weights);
      });
    }
  }
  std::erase_if(found, [&](const Movable& it) {
    return std::ranges::any_of(it.weights, [&](Weight weight) { return uses[weight].size() > 1; });
  });
  return found;
}

}  // namespace plancha

#include "models/given_embeddings.h"

#include <algorithm>
#include <cmath>

#include "checkpoint/views.h"

namespace plancha::models {
namespace {

const Embed& first_embed(const Plan& plan) {
  return std::get<Embed>(
      *std::ranges::find_if(plan.ops, [](const Op& op) { return std::holds_alternative<Embed>(op); }));
}

// The op whose result is that of transformers' embedding module, with any positions and types added.
size_t embedding_op(const Network& network, const Stack& stack) {
  const Plan& plan = network.program.plans[stack.plan];
  const Value value = network.embeds_first_state ? stack.hidden_states.front() : first_embed(plan).out;
  return std::ranges::find(plan.ops, value, writes) - plan.ops.begin();
}

// Whether its layers look the tokens up in tables of their own.
bool needs_ids(const Plan& plan) {
  return std::ranges::any_of(plan.ops, [tokens = first_embed(plan).tokens](const Op& op) {
    return std::holds_alternative<Embed>(op) && std::get<Embed>(op).tokens != tokens;
  });
}

}  // namespace

Stack::Given add_plan_for_rows(Network& network, const Stack& stack) {
  Plan plan = network.program.plans[stack.plan];
  const Embed embed = first_embed(plan);
  const size_t at = embedding_op(network, stack);
  const Value result = *writes(plan.ops[at]);
  const auto new_value = [&, shape = plan.values[result]] {
    plan.values.push_back(shape);
    return Value(plan.values.size()) - 1;
  };
  const Value looked_up = new_value(), kept = new_value(), given = new_value();
  plan.inputs = {kept, given};
  edit_operands(plan.ops[at], [&](Operand kind, Value& value) {
    if (kind == Operand::kWrite) value = looked_up;
  });
  std::vector<Op> added = {Map{.in = looked_up, .out = result, .factor = kept, .addend = given}};
  if (embed.positions || embed.token_types) {
    const Value words = new_value(), places = new_value();
    plan.ops[at] = Embed{looked_up, embed.tokens, embed.scale};
    std::get<Map>(added.front()).out = words;
    added.emplace_back(Embed{places, embed.tokens, 0, embed.positions, embed.token_types});
    added.emplace_back(Map{.in = words, .out = result, .addend = places});
  }
  plan.ops.insert(plan.ops.begin() + at + 1, added.begin(), added.end());
  plan.layers.insert(plan.layers.begin() + at + 1, added.size(), int(plan.layers[at]));
  const int width = plan.values[result].width;
  network.program.plans.push_back(std::move(plan));
  return {int(network.program.plans.size()) - 1, width,
          network.embeds_first_state ? 1 / network.hidden_scale : embed.scale};
}

void add_given_embeddings(Network& network) {
  for (std::optional<Stack>* stack : {&network.encoder, &network.decoder})
    if (*stack && !needs_ids(network.program.plans[(*stack)->plan]))
      (*stack)->given = add_plan_for_rows(network, **stack);
}

Matrix look_up_embeddings(const Network& network, std::span<const int32_t> tokens, bool stored) {
  const Stack& stack = network.last_stack();
  const Plan& plan = network.program.plans[stack.plan];
  const Embed& embed = first_embed(plan);
  const Tensor& table = network.program.weights[embed.tokens];
  const auto* norm = std::get_if<Norm>(&plan.ops[embedding_op(network, stack)]);  // which has no weight
  Matrix rows{std::ssize(tokens), table.columns()};
  for (const int32_t token : tokens) {
    const std::vector<float> row = slice_rows(table, token, 1).to_floats();
    float scale = network.embeds_first_state && !stored ? embed.scale : 1;
    if (norm && !stored) {
      float squares = 0;
      for (const float value : row) squares += value * scale * value * scale;
      scale /= std::sqrt(squares / float(row.size()) + norm->epsilon);
    }
    for (const float value : row) rows.values.push_back(value * scale);
  }
  return rows;
}

}  // namespace plancha::models

#include "plan/early_select.h"

#include <algorithm>
#include <map>

namespace plancha {

bool EarlySelect::suits(const Batch& batch) const {
  return std::ssize(batch.outputs) < batch.rows() &&
         std::ranges::all_of(
             batch.outputs, [](const Output& output) { return output.rows == 1; }) &&
         std::ranges::find_first_of(batch.wanted, changed) == batch.wanted.end();
}

std::optional<EarlySelect> select_early(const Plan& plan) {
  const auto on_tokens = [&](Value value) { return plan.values[value].rows == Rows::kTokens; };
  const auto reads_tokens = [&](const Op& op) { return std::ranges::any_of(reads(op), on_tokens); };
  const auto select =
      std::ranges::find_if(plan.ops, [](const Op& op) { return std::holds_alternative<Select>(op); });
  if (select == plan.ops.end() || std::any_of(select + 1, plan.ops.end(), reads_tokens)) return {};
  auto first = select;
  while (first != plan.ops.begin() && reads_tokens(first[-1]) &&
         operands(first[-1], Operand::kCache).empty() && operands(first[-1], Operand::kState).empty() &&
         !std::holds_alternative<Custom>(first[-1]))
    --first;
  if (first == select || writes(select[-1]) != std::get<Select>(*select).in) return {};

  EarlySelect early{{plan.values, {plan.ops.begin(), first}, plan.inputs}};
  std::map<Value, Value> selected;  // by the value with a row a token
  const auto narrow = [&](Value& value) {
    if (!selected.contains(value)) {
      selected[value] = Value(early.plan.values.size());
      early.plan.values.push_back({Rows::kOutputs, plan.values[value].width});
      early.plan.ops.emplace_back(Select{value, selected[value]});
    }
    value = selected[value];
  };
  for (auto place = first; place != select; ++place) {
    Op op = *place;
    edit_operands(op, [&](Operand kind, Value& value) {
      if (kind == Operand::kRead) narrow(value);
      if (kind != Operand::kWrite) return;
      early.changed.push_back(selected[value] = value);
      early.plan.values[value].rows = Rows::kOutputs;
      if (place + 1 == select) value = std::get<Select>(*select).out;
    });
    early.plan.ops.push_back(std::move(op));
  }
  early.plan.ops.insert(early.plan.ops.end(), select + 1, plan.ops.end());
  return early;
}

}  // namespace plancha

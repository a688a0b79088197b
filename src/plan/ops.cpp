#include "plan/ops.h"

namespace plancha {
namespace {

int* if_present(int& index) { return &index; }
int* if_present(std::optional<int>& index) { return index ? &*index : nullptr; }

void for_operands(Op& op, const auto& visit) {
  const auto each = [&](Operand kind, auto&... indices) {
    for (int* index : {if_present(indices)...})
      if (index) visit(kind, *index);
  };
  std::visit([&](auto& it) { it.operands(each); }, op);
}

}  // namespace

void edit_operands(Op& op, const OperandVisitor& visit) { for_operands(op, visit); }

void visit_operands(const Op& op, const std::function<void(Operand, int)>& visit) {
  for_operands(const_cast<Op&>(op), visit);  // which is given copies
}

std::vector<int> operands(const Op& op, Operand kind) {
  std::vector<int> found;
  visit_operands(op, [&](Operand its, int index) {
    if (its == kind) found.push_back(index);
  });
  return found;
}

std::optional<Value> writes(const Op& op) {
  std::optional<Value> found;
  visit_operands(op, [&](Operand kind, int index) {
    if (kind == Operand::kWrite) found = index;
  });
  return found;
}

std::string_view name_of(const Op& op) {
  return std::visit([](const auto& it) { return it.name; }, op);
}

}  // namespace plancha

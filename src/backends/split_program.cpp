#include "backends/split_program.h"

#include <algorithm>
#include <set>

namespace plancha {
namespace {

// Copies an item from a list to a shorter one, unless it is there, and makes the index point to the copy.
template <class Item>
void renumber(int& index, const std::vector<Item>& from, std::vector<Item>& to, std::map<int, int>& numbers) {
  const auto [entry, added] = numbers.emplace(index, int(to.size()));
  if (added) to.push_back(from[index]);
  index = entry->second;
}

// The part of each layer.
std::vector<int> owners_of(const Program& program, std::span<const int> layers) {
  std::vector<int> shared, owners;
  for (int part = 0; part < std::ssize(layers); ++part) shared.insert(shared.end(), layers[part], part);
  const std::vector<int> cuts = cut_points(program);
  for (size_t cut = 1; cut < cuts.size(); ++cut)
    owners.resize(cuts[cut], shared[cuts[cut - 1] * shared.size() / cuts.back()]);
  return owners;
}

}  // namespace

std::vector<int> cut_points(const Program& program) {
  std::set<int> tied;  // to the layer before
  int layers = 0;
  for (const Plan& plan : program.plans) {
    std::map<int, int> writers;  // by cache layer
    for (size_t index = 0; index < plan.ops.size(); ++index) {
      const int layer = plan.layers[index];
      layers = std::max(layers, layer + 1);
      if (const auto* op = std::get_if<RopeStore>(&plan.ops[index]); op && op->stores)
        writers[op->cache_layer] = layer;
      if (const auto* op = std::get_if<Attention>(&plan.ops[index]); op && writers.contains(op->cache_layer))
        for (int between = writers[op->cache_layer] + 1; between <= layer; ++between) tied.insert(between);
    }
  }
  std::vector<int> cuts;
  for (int layer = 0; layer <= layers; ++layer)
    if (!tied.contains(layer)) cuts.push_back(layer);
  return cuts;
}

SplitProgram split_program(const Program& program, std::span<const int> layers) {
  const std::vector<int> owners = owners_of(program, layers);
  SplitProgram split{std::vector<Program>(layers.size())};
  std::vector<std::map<int, int>> weights(layers.size()), cache_layers(layers.size()),
      state_layers(layers.size());
  for (const Plan& plan : program.plans) {
    std::vector<Stage>& stages = split.stages.emplace_back();
    for (size_t index = 0; index < plan.ops.size(); ++index) {
      const int owner = owners[plan.layers[index]];
      Program& part = split.parts[owner];
      if (stages.empty() || stages.back().part != owner) {
        stages.push_back({owner, int(part.plans.size())});
        part.plans.emplace_back();
      }
      Stage& stage = stages.back();
      Plan& piece = part.plans.back();
      Op& op = piece.ops.emplace_back(plan.ops[index]);
      piece.layers.push_back(plan.layers[index]);
      stage.has_outputs |= std::holds_alternative<Select>(op);
      stage.samples |= std::holds_alternative<Sample>(op);
      edit_operands(op, [&](Operand kind, int& operand) {
        if (kind == Operand::kCache)
          return renumber(operand, program.cache_layers, part.cache_layers, cache_layers[owner]);
        if (kind == Operand::kState)
          return renumber(operand, program.state_layers, part.state_layers, state_layers[owner]);
        if (is_weight(kind)) return renumber(operand, program.weights, part.weights, weights[owner]);
        const bool is_input = kind == Operand::kRead && !stage.values.contains(operand);
        if (is_input) stage.inputs.push_back(operand);
        if (kind == Operand::kWrite) stage.written.push_back(operand);
        renumber(operand, plan.values, piece.values, stage.values);
        if (is_input) piece.inputs.push_back(operand);
      });
    }
  }
  return split;
}

}  // namespace plancha

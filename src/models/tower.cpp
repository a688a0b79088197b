// Finds a model's tower, cuts it into stages, and joins it to the decoder.
#include <algorithm>
#include <array>
#include <set>

#include "base/error.h"
#include "models/given_embeddings.h"
#include "models/tower_family.h"

namespace plancha::models {
namespace {

const TowerFamily& tower_family(const Checkpoint& checkpoint) {
  const auto type = checkpoint.config.get<std::string>("model_type", "");
  for (const TowerFamily& family : tower_families())
    if (std::ranges::contains(family.model_types, type)) return family;
  if (checkpoint.config.has("vision_config"))
    fail(ErrorKind::kUnsupported, "the vision tower of '{:.60}' is not supported", type);
  fail(ErrorKind::kUnsupported, "{} has no vision tower{}", checkpoint.name,
       checkpoint.vocabulary ? ", and no mmproj file was found for it" : "");
}

Tensors tower_tensors(const Checkpoint& checkpoint, const TowerFamily& family) {
  constexpr std::string_view kOuter = "model.";
  Tensors own;
  for (const auto& [stored, tensor] : checkpoint.tensors) {
    std::string name = stored.substr(stored.starts_with(kOuter) ? kOuter.size() : 0);
    for (const auto& [other, usual] : family.other_names)
      if (const size_t at = name.find(other); at != name.npos) name.replace(at, other.size(), usual);
    if (std::ranges::any_of(family.modules, [&](std::string_view it) { return name.starts_with(it); }) &&
        !own.emplace(name, tensor).second)
      fail(ErrorKind::kBadFile, "{}: the tensor {} is there under two names", checkpoint.name, name);
  }
  return own;
}

// Ops [first, end) of the tower's one plan, as a further plan of its program.
Tower::Stage cut_stage(Tower& tower, const Plan& plan, size_t first, size_t end) {
  std::set<Value> later(tower.results.begin(), tower.results.end());
  for (const Op& op : std::span(plan.ops).subspan(end))
    for (const Value value : reads(op)) later.insert(value);
  Tower::Stage stage{int(tower.program.plans.size())};
  Plan& piece = tower.program.plans.emplace_back();
  std::map<Value, Value> numbers;
  for (size_t index = first; index < end; ++index) {
    piece.layers.push_back(plan.layers[index]);
    Op& op = piece.ops.emplace_back(plan.ops[index]);
    stage.merges |= std::holds_alternative<Select>(op);
    edit_operands(op, [&](Operand kind, Value& value) {
      if (kind != Operand::kRead && kind != Operand::kWrite) return;
      const auto [entry, added] = numbers.emplace(value, Value(piece.values.size()));
      if (added) piece.values.push_back(plan.values[value]);
      if (added && kind == Operand::kRead) {
        stage.inputs.push_back(value);
        piece.inputs.push_back(entry->second);
      } else if (added && later.contains(value)) {
        stage.outputs.push_back(value);
        stage.wanted.push_back(entry->second);
      }
      value = entry->second;
    });
  }
  return stage;
}

void cut_stages(Tower& tower, const std::vector<bool>& windowed) {
  Plan plan = std::exchange(tower.program.plans, {}).front();
  const auto has_windows = [&](size_t op) { return !windowed.empty() && windowed[plan.layers[op]]; };
  const auto cut = [&](std::vector<Tower::Stage>& stages, const auto& starts_stage) {
    for (size_t first = 0, end = 1; end <= plan.ops.size(); ++end) {
      if (end < plan.ops.size() && !starts_stage(end)) continue;
      stages.push_back(cut_stage(tower, plan, first, end));
      stages.back().windows = has_windows(std::exchange(first, end));
    }
  };
  cut(tower.whole, [&](size_t op) { return has_windows(op) != has_windows(op - 1); });
  // Queries that come a few at a time see all the keys as a source's.
  for (Op& op : plan.ops)
    if (auto* attention = std::get_if<Attention>(&op)) attention->mask = Mask::kCross;
  cut(tower.parted, [&](size_t op) {
    return plan.layers[op] != plan.layers[op - 1] || std::holds_alternative<Attention>(plan.ops[op]);
  });
}

int64_t products_of_a_row(const Program& program) {
  int64_t products = 1;
  const Plan& plan = program.plans.front();
  for (const Op& op : plan.ops)
    if (const auto* linear = std::get_if<Linear>(&op);
        linear && plan.values[linear->in].rows == Rows::kTokens)
      for (const Linear::Segment& segment : linear->segments)
        products += program.weights[segment.matrix].rows() * program.weights[segment.matrix].columns();
  return products;
}

// Makes a plan add a further input to a value, before anything reads that.
void add_input_to(Plan& plan, Value sum) {
  const Value before = Value(plan.values.size()), input = before + 1;
  plan.values.insert(plan.values.end(), 2, ValueShape(plan.values[sum]));
  plan.inputs.push_back(input);
  const auto at = std::ranges::find(plan.ops, sum, writes) - plan.ops.begin();
  edit_operands(plan.ops[at], [&](Operand kind, Value& value) {
    if (kind == Operand::kWrite) value = before;
  });
  plan.ops.insert(plan.ops.begin() + at + 1, Map{.in = before, .out = sum, .addend = input});
  plan.layers.insert(plan.layers.begin() + at + 1, int(plan.layers[at]));
}

void add_taker(Network& network, Tower& tower, TowerWriter::Sight sight) {
  tower.taker = add_plan_for_rows(network, *network.decoder);
  tower.blocks = sight != TowerWriter::Sight::kNone;
  Plan& plan = network.program.plans[tower.taker.plan];
  for (size_t layers = 1; layers < tower.results.size(); ++layers)
    add_input_to(plan, network.decoder->hidden_states[layers]);
  for (Op& op : plan.ops)
    if (auto* attention = std::get_if<Attention>(&op); attention && tower.blocks)
      attention->sees_blocks = sight == TowerWriter::Sight::kAllLayers ||
                               network.program.cache_layers[attention->cache_layer].window > 0;
}

}  // namespace

std::span<const TowerFamily> tower_families() {
  static const std::array kAll = {qwen3_tower(),  qwen2_5_tower(),        gemma3_tower(), smolvlm_tower(),
                                  gemma4_tower(), gemma4_unified_tower(), pixtral_tower()};
  return kAll;
}

Checkpoint vision_model(const Checkpoint& checkpoint) {
  Checkpoint vision = checkpoint.projector.empty() ? checkpoint : read_mmproj(checkpoint);
  const TowerFamily& family = tower_family(vision);
  vision.tensors = tower_tensors(vision, family);
  if (vision.tensors.empty()) fail(ErrorKind::kUnsupported, "{} has no weights of a tower", vision.name);
  Json whole = vision.config.json(), settings = Json::parse(family.defaults);
  settings.update(vision.config.get<Config>("vision_config", {}).json());
  whole["vision_config"] = std::move(settings);
  vision.config = {std::move(whole), vision.config.file()};
  return vision;
}

void add_tower(Network& network, const Checkpoint& vision) {
  const Config config = vision.config.get("vision_config");
  const BuildOptions options;
  Blueprint blueprint{config, options, Builder(vision.name, vision.tensors, {})};
  blueprint.builder.allow_unused({"position_ids"});
  TowerWriter writer(blueprint, vision.config, network);
  tower_family(vision).write(writer);
  Tower& tower = writer.tower;
  if (std::ssize(tower.results) > network.layers)
    config.refuse("", "adds rows after more layers than the decoder has", ErrorKind::kUnsupported);
  tower.program = blueprint.builder.finish();
  tower.row_products = products_of_a_row(tower.program);
  cut_stages(tower, writer.windowed);
  add_taker(network, tower, writer.sight);
  network.tower = std::make_shared<const Tower>(std::move(tower));
}

}  // namespace plancha::models

// The towers of Qwen2.5-VL, which attends in windows, and of Qwen3-VL and Qwen3.5, which interpolate a
// learned grid. Their decoders' rotary positions have three axes.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "checkpoint/views.h"
#include "models/tower_family.h"

namespace plancha::models {
namespace {

constexpr TowerWriter::Names kQwen3TowerNames{"norm1", "attn",           "proj",          "norm2",
                                              "",      "mlp.linear_fc1", "mlp.linear_fc2"},
    kQwen25TowerNames{"norm1", "attn", "proj", "norm2", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"};

// Returns how many of the decoder's rotary pairs each axis has.
std::vector<int> begin_qwen_tower(TowerWriter& writer, const std::vector<int>& usual_sections) {
  writer.read_sizes("depth", "num_heads");
  writer.set_cell(writer.vision.config, "spatial_merge_size", writer.vision.size("spatial_merge_size"));
  writer.activation = writer.vision.activation("hidden_act", "");
  writer.rotate(1e4);
  const Config rope = rope_parameters(writer.text);
  const auto sections = rope.get<std::vector<int>>("mrope_section", usual_sections);
  if (writer.decoder.ropes.size() != 1 || sections.size() != 3 || std::ranges::min(sections) < 0 ||
      std::ranges::max(sections) > kMaxHeadDim)
    rope.refuse("mrope_section", "must share the rotary pairs among three axes");
  return sections;
}

Value project_cells(const TowerWriter& writer, const Scope& merger, Value cells, std::string_view first,
                    std::string_view second) {
  const Value y =
      merger.linear({{first, merger.width(cells)}}, cells, {.bias = true, .activation = Activation::kGelu});
  return merger.linear({{second, writer.decoder.hidden_size}}, y, {.bias = true});
}

// The device weighs the four entries round each patch, since that many rows would be slow to send it.
Value interpolated_positions(TowerWriter& writer, const Scope& visual) {
  Tower& tower = writer.tower;
  const int count = writer.vision.size("num_position_embeddings"), side = int(std::sqrt(count));
  writer.vision.refuse_if(side < 2, "num_position_embeddings");
  tower.lookup = Tower::Lookup::kBilinear;
  tower.side = side;
  const Tensor table = visual.tensor("pos_embed.weight", {count, writer.hidden});
  const Weight spread =
      visual.add(make_tensor("ones", {writer.hidden, 1}, std::vector<float>(writer.hidden, 1)));
  std::optional<Value> sum;
  for (int corner = 0; corner < 4; ++corner) {
    const int offset = corner / 2 * side + corner % 2;
    const Value entries = visual.embed(visual.add(slice_rows(table, offset, count - offset)));
    tower.shares[corner] = visual.input(1);
    sum = visual.map({.in = entries, .factor = visual.linear({spread}, tower.shares[corner]), .addend = sum});
  }
  return *sum;
}

void write_qwen3_tower(TowerWriter& writer) {
  Tower& tower = writer.tower;
  const bool is_vl = writer.whole.get<std::string>("model_type").starts_with("qwen3_vl");
  const auto sections = begin_qwen_tower(writer, is_vl ? std::vector{24, 20, 20} : std::vector{11, 11, 10});
  for (int pair = 0; pair < writer.decoder.ropes.front().rotated() / 2; ++pair)
    tower.axes.push_back(pair < 3 * sections[pair % 3] ? pair % 3 : 0);
  writer.names = kQwen3TowerNames;

  const Scope visual = writer.root / "visual";
  const auto taps = is_vl
                        ? writer.vision.config.get<std::vector<int>>("deepstack_visual_indexes", {8, 16, 24})
                        : std::vector<int>();
  Value x = writer.embed_patches(visual / "patch_embed.proj", interpolated_positions(writer, visual), true,
                                 writer.vision.size("temporal_patch_size"));
  tower.results.resize(1);
  for (const Scope& layer : visual.layers("blocks", tower.layers)) {
    x = writer.block(layer, x);
    const auto tap = std::ranges::find(taps, layer.layer());
    if (tap == taps.end()) continue;
    const Scope merger = visual / formatted("deepstack_merger_list.{}", tap - taps.begin());
    const Value cells = writer.norm(merger, "norm", writer.merge(x, Pooling::kJoin));
    tower.results.push_back(project_cells(writer, merger, cells, "linear_fc1", "linear_fc2"));
  }
  const Value cells = writer.merge(writer.norm(visual, "merger.norm", x), Pooling::kJoin);
  tower.results.front() = project_cells(writer, visual / "merger", cells, "linear_fc1", "linear_fc2");
}

void write_qwen2_5_tower(TowerWriter& writer) {
  Tower& tower = writer.tower;
  const auto sections = begin_qwen_tower(writer, {16, 24, 24});
  for (int axis = 0; axis < 3; ++axis) tower.axes.insert(tower.axes.end(), sections[axis], axis);
  if (2 * std::ssize(tower.axes) != writer.decoder.ropes.front().rotated())
    writer.text.refuse("mrope_section", "must add up to half a head's width");
  writer.names = kQwen25TowerNames;
  writer.centred = false;
  tower.window = writer.vision.size("window_size") / tower.cell / tower.patch;
  writer.vision.refuse_if(tower.window == 0, "window_size");
  const auto full = writer.vision.config.get<std::vector<int>>("fullatt_block_indexes");
  for (int layer = 0; layer < tower.layers; ++layer)
    writer.windowed[layer] = !std::ranges::contains(full, layer);

  const Scope visual = writer.root / "visual";
  Value x =
      writer.embed_patches(visual / "patch_embed.proj", {}, false, writer.vision.size("temporal_patch_size"));
  for (const Scope& layer : visual.layers("blocks", tower.layers)) x = writer.block(layer, x);
  const Value cells = writer.merge(writer.norm(visual, "merger.ln_q", x), Pooling::kJoin);
  tower.results = {project_cells(writer, visual / "merger", cells, "mlp.0", "mlp.2")};
}

// GGUF has a kernel for each of two frames, and only their sum matters.
void read_qwen_tower(MmprojImport& file, const TowerWriter::Names& names) {
  constexpr const char* kSecond = "v.patch_embd.weight.1";
  Tensor& kernel = file.tensor("v.patch_embd.weight");
  if (kernel.shape.size() != 4 || kernel.shape != file.tensor(kSecond).shape)
    file.metadata.refuse(formatted("tensor {}", kSecond), "must be a kernel of the first one's shape");
  std::vector<float> sums = kernel.to_floats();
  std::ranges::transform(sums, file.tensor(kSecond).to_floats(), sums.begin(), std::plus());
  kernel.shape.insert(kernel.shape.begin() + 2, 1);
  kernel = make_tensor(kernel.name, kernel.shape, sums);
  file.tensors.erase(kSecond);
  file.vision.update({{"depth", file.size("block_count")},
                      {"num_heads", file.size("attention.head_count")},
                      {"spatial_merge_size", file.size("spatial_merge_size", 2)},
                      {"temporal_patch_size", 1}});
  file.name_blocks("visual.blocks", names);
  file.form.name_tensors({{"v.patch_embd", "visual.patch_embed.proj"}});
}

void read_qwen3_tower(MmprojImport& file) {
  read_qwen_tower(file, kQwen3TowerNames);
  file.vision["num_position_embeddings"] = file.tensor("v.position_embd.weight").rows();
  file.form.name_tensors({{"v.position_embd", "visual.pos_embed"},
                          {"v.post_ln", "visual.merger.norm"},
                          {"mm.0", "visual.merger.linear_fc1"},
                          {"mm.2", "visual.merger.linear_fc2"}});
  std::vector<int> taps;
  for (int layer = 0; layer < std::min(file.size("block_count"), kMostLayers); ++layer) {
    const std::string from = formatted("v.deepstack.{}.", layer),
                      to = formatted("visual.deepstack_merger_list.{}.", taps.size());
    if (!file.tensors.contains(from + "norm.weight")) continue;
    taps.push_back(layer);
    file.form.name_tensors(
        {{from + "norm", to + "norm"}, {from + "fc1", to + "linear_fc1"}, {from + "fc2", to + "linear_fc2"}});
  }
  file.vision["deepstack_visual_indexes"] = taps;
  const auto type = file.text["model_type"].get<std::string>();
  if (!type.starts_with(taps.empty() ? "qwen3_" : "qwen3_vl"))
    file.metadata.refuse("", formatted("is not the tower of a {} model", type), ErrorKind::kInvalidArgument);
  if (!type.starts_with("qwen3_vl")) file.whole["model_type"] = "qwen3_5";
}

void read_qwen2_5_tower(MmprojImport& file) {
  read_qwen_tower(file, kQwen25TowerNames);
  std::vector<int> full;
  const int period = file.size("n_wa_pattern");
  for (int layer = period - 1; layer < file.size("block_count"); layer += period) full.push_back(layer);
  file.vision.update({{"fullatt_block_indexes", full}, {"window_size", file.size("window_size", 112)}});
  file.form.name_tensors({{"v.post_ln", "visual.merger.ln_q"},
                          {"mm.0", "visual.merger.mlp.0"},
                          {"mm.2", "visual.merger.mlp.2"}});
}

}  // namespace

TowerFamily qwen3_tower() {
  return {.model_types = {"qwen3_vl", "qwen3_5", "qwen3_5_moe"},
          .defaults = R"({"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16,
              "hidden_act": "gelu_pytorch_tanh", "patch_size": 16, "spatial_merge_size": 2,
              "temporal_patch_size": 2, "num_position_embeddings": 2304})",
          .modules = {"visual."},
          .write = write_qwen3_tower,
          .projector = "qwen3vl_merger",
          .decoder = "qwen3_",
          .read = read_qwen3_tower};
}

TowerFamily qwen2_5_tower() {
  return {.model_types = {"qwen2_5_vl"},
          .defaults = R"({"depth": 32, "hidden_size": 3584, "intermediate_size": 3420, "num_heads": 16,
              "hidden_act": "silu", "patch_size": 14, "spatial_merge_size": 2, "temporal_patch_size": 2,
              "window_size": 112, "fullatt_block_indexes": [7, 15, 23, 31]})",
          .modules = {"visual."},
          .write = write_qwen2_5_tower,
          .projector = "qwen2.5vl_merger",
          .decoder = "qwen2_5_vl",
          .read = read_qwen2_5_tower};
}

}  // namespace plancha::models

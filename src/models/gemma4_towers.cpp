// Gemma 4's tower, whose layers are like its decoder's, and the 12B's, which has no layers at all.
#include <algorithm>
#include <cmath>

#include "checkpoint/views.h"
#include "models/tower_family.h"

namespace plancha::models {
namespace {

constexpr TowerWriter::Names kGemma4TowerNames{
    "input_layernorm", "self_attn",   "o_proj",       "pre_feedforward_layernorm",
    "mlp.gate_proj",   "mlp.up_proj", "mlp.down_proj"};
constexpr float kUnbounded = 1e30F;

Weight vector_of(const Scope& scope, const std::vector<float>& values) {
  return scope.add(make_tensor("constants", {std::ssize(values)}, values));
}

// Every row's token is 0, so a table of one row gives a constant.
Value constant_rows(const Scope& scope, int width, float value) {
  return scope.embed(scope.add(make_tensor("constant", {1, width}, std::vector<float>(width, value))));
}

// A bound for each column.
struct Bounds {
  std::vector<float> low, high;
  bool operator==(const Bounds&) const = default;

  // `side` is "input" or "output".
  void add(const Scope& module, std::string_view side, int64_t columns) {
    const auto bound = [&](std::string_view end) {
      const std::string name = formatted("{}_{}", side, end);
      return std::clamp(module.scalar(name), -kUnbounded, kUnbounded);
    };
    low.insert(low.end(), columns, bound("min"));
    high.insert(high.end(), columns, bound("max"));
  }
};

// x - relu(x - high), then x + relu(low - x), which leave what is within the bounds exactly as it is.
Value clamped(const Scope& scope, Value x, const Bounds& bounds) {
  const Value minus_ones = constant_rows(scope, scope.width(x), -1);
  for (const auto& [limits, sign] : {std::pair(&bounds.high, 1.0F), {&bounds.low, -1.0F}}) {
    const Value past = scope.map({.in = minus_ones, .vector = vector_of(scope, *limits), .addend = x});
    x = scope.map(
        {.in = past, .in_scale = sign, .activation = Activation::kRelu, .scale = -sign, .addend = x});
  }
  return x;
}

// Products side by side, which the config may have clamp their inputs and outputs.
Value clipped_linear(const TowerWriter& writer, const Scope& scope,
                     std::initializer_list<Projection> projections, Value in) {
  if (!writer.vision.config.get<bool>("use_clipped_linears", false)) return scope.linear(projections, in);
  const int width = scope.width(in);
  std::vector<Tensor> matrices;
  std::vector<Bounds> inputs;
  Bounds outputs;
  for (const Projection& projection : projections) {
    const Scope module = scope / projection.name;
    matrices.push_back(projection.view(module.tensor("weight", {projection.outputs, width})));
    inputs.emplace_back().add(module, "input", width);
    outputs.add(module, "output", projection.outputs);
  }
  // A product for each way of clamping the input, with zeros for the matrices that clamp it otherwise.
  std::optional<Value> sum;
  for (auto bounds = inputs.begin(); bounds != inputs.end(); ++bounds) {
    if (std::find(inputs.begin(), bounds, *bounds) != bounds) continue;
    Linear op{.in = clamped(scope, in, *bounds), .residual = sum};
    for (size_t i = 0; i < matrices.size(); ++i)
      op.segments.push_back({scope.add(inputs[i] == *bounds ? matrices[i] : adjusted(matrices[i], 0, 0))});
    sum = scope.linear(op);
  }
  return clamped(scope, *sum, outputs);
}

Value gemma4_tower_block(TowerWriter& writer, const Scope& layer, Value x) {
  const auto add_back = [&](std::string_view norm, Value y) {
    const Weight weight = (layer / norm).weight("weight", {writer.hidden});
    return layer.norm({.in = y, .weight = weight, .epsilon = writer.epsilon, .residual = x});
  };
  // Each half of a head pairs within itself: the first turns with the column, and the second with the row.
  const int64_t head_dim = writer.head_dim, quarter = head_dim / 4;
  const auto paired = [=](const Tensor& rows) {
    return reordered(rows, [=](int64_t row) {
      return row + (std::array{2, 0, 3, 1}[row % head_dim / quarter] - row % head_dim / quarter) * quarter;
    });
  };
  const Scope attention = layer / "self_attn";
  const int64_t queries = writer.heads * head_dim, keys = writer.kv_heads * head_dim;
  Value y = clipped_linear(writer, attention,
                           {{"q_proj", queries, {}, paired}, {"k_proj", keys, {}, paired}, {"v_proj", keys}},
                           writer.norm(layer, "input_layernorm", x));
  y = writer.attend(layer, y,
                    {.scale = 1,
                     .query_norm = attention.add(paired(attention.tensor("q_norm.weight", {head_dim}))),
                     .key_norm = attention.add(paired(attention.tensor("k_norm.weight", {head_dim}))),
                     .value_norm = true,
                     .epsilon = writer.epsilon});
  x = add_back("post_attention_layernorm", clipped_linear(writer, attention, {{"o_proj", writer.hidden}}, y));

  const Projection gate{"mlp.gate_proj", writer.intermediate}, up{"mlp.up_proj", writer.intermediate};
  y = writer.norm(layer, "pre_feedforward_layernorm", x);
  if (writer.vision.config.get<bool>("use_clipped_linears", false)) {
    const auto* activation = std::get_if<Activation>(&writer.activation);
    writer.vision.refuse_if(activation == nullptr, "hidden_activation");
    const Value gates = clipped_linear(writer, layer, {gate}, y);
    y = layer.map({.in = gates, .activation = *activation, .factor = clipped_linear(writer, layer, {up}, y)});
  } else {
    y = layer.linear({gate, up}, y, {.activation = writer.activation, .gated = true});
  }
  return add_back("post_feedforward_layernorm",
                  clipped_linear(writer, layer, {{"mlp.down_proj", writer.hidden}}, y));
}

// Gemma 4 has a pixel's three channels together, and a patch has each channel's pixels.
Tensor by_channel(const Tensor& tensor) { return deal_runs(tensor, {tensor.columns() / 3, 3, 0, true}); }
Tensor by_pixel(const Tensor& tensor) {
  const Tensor matrix = tensor.shape.size() > 2 ? flattened(tensor) : tensor;
  return deal_runs(matrix, {3, std::max<int64_t>(matrix.columns() / 3, 1), 0, true});
}

// The table has the columns' entries, then the rows'.
Value axis_positions(TowerWriter& writer, Tensor table) {
  writer.tower.lookup = Tower::Lookup::kAxes;
  writer.tower.side = int(table.rows() / 2);
  table.shape = {table.rows(), table.columns()};
  const Weight both = writer.root.add(table);
  return writer.root.embed({.tokens = both, .scale = 0, .positions = both, .token_types = both});
}

void end_gemma4_tower(TowerWriter& writer, Value x, std::string_view usual_sight) {
  constexpr std::string_view kSight = "use_bidirectional_attention";
  const Scope& root = writer.root;
  x = root.rms_norm(vector_of(root, std::vector<float>(writer.hidden, 1)), writer.merge(x, Pooling::kMean),
                    writer.epsilon);
  writer.tower.results = {
      root.linear({{"embed_vision.embedding_projection", writer.decoder.hidden_size}}, x)};
  if (!writer.text.is_null(kSight) &&
      writer.text.get<std::string>(kSight, std::string(usual_sight)) == "vision")
    writer.sight = TowerWriter::Sight::kWindowLayers;
  const int pad = writer.text.get<int>("pad_token_id", 0);
  if (pad < 0 || pad >= writer.decoder.vocab_size) writer.text.refuse("pad_token_id", "is not a token");
  writer.tower.placeholder = pad;
}

void write_gemma4_tower(TowerWriter& writer) {
  Blueprint& vision = writer.vision;
  writer.read_sizes();
  writer.set_cell(vision.config, "pooling_kernel_size", vision.size("pooling_kernel_size"));
  writer.kv_heads = vision.size("num_key_value_heads");
  vision.refuse_if(writer.heads % writer.kv_heads != 0, "num_key_value_heads");
  writer.head_dim = vision.size("head_dim");
  writer.centred = false;
  writer.epsilon = vision.epsilon("rms_norm_eps", 1e-6F);
  writer.activation = vision.activation("hidden_activation", "gelu_pytorch_tanh");
  writer.rotate(100);

  const Scope model = writer.root / "vision_tower";
  const int hidden = writer.hidden;
  const Value positions =
      axis_positions(writer, model.tensor("patch_embedder.position_embedding_table",
                                          {2, vision.size("position_embedding_size"), hidden}));
  Value x = writer.pixels();
  x = model.map({.in = x, .scale = 2, .addend = constant_rows(model, model.width(x), -1)});
  x = model.linear({{"patch_embedder.input_proj", hidden, {}, by_channel}}, x, {.residual = positions});
  for (const Scope& layer : model.layers("encoder.layers", writer.tower.layers))
    x = gemma4_tower_block(writer, layer, x);
  // These come after the cells' means in transformers, which is the same.
  x = model.map({.in = x, .scale = std::sqrt(float(hidden))});
  if (vision.config.get<bool>("standardize", false)) {
    x = model.map(
        {.in = constant_rows(model, hidden, -1), .vector = model.weight("std_bias", {hidden}), .addend = x});
    x = model.map({.in = x, .vector = model.weight("std_scale", {hidden})});
  }
  end_gemma4_tower(writer, x, "");
}

void write_gemma4_unified_tower(TowerWriter& writer) {
  constexpr float kLayerNormEpsilon = 1e-5F;
  const Blueprint& vision = writer.vision;
  writer.set_cell(vision.config, "pooling_kernel_size", vision.size("pooling_kernel_size"));
  writer.tower.patch = vision.size("patch_size") * std::exchange(writer.tower.cell, 1);
  writer.hidden = vision.size("mm_embed_dim");
  writer.epsilon = vision.epsilon("rms_norm_eps", 1e-6F);

  const Scope model = writer.root / "vision_embedder";
  const int side = vision.size("mm_posemb_size");
  Value x = writer.pixels();
  const auto of_pixels = [&](std::string_view name) {
    return model.add(by_channel(model.tensor(name, {model.width(x)})));
  };
  x = model.norm({.in = x,
                  .weight = of_pixels("patch_ln1.weight"),
                  .bias = of_pixels("patch_ln1.bias"),
                  .epsilon = kLayerNormEpsilon,
                  .centred = true});
  const Tensor matrix = model.tensor("patch_dense.weight", {writer.hidden, model.width(x)});
  x = model.linear({model.add(by_channel(matrix)), model.weight("patch_dense.bias", {writer.hidden})}, x);
  x = model.layer_norm("patch_ln2", x, kLayerNormEpsilon);
  const Tensor table = deal_runs(model.tensor("pos_embedding", {side, 2, writer.hidden}), {side, 2});
  x = model.layer_norm("pos_norm", model.map({.in = x, .addend = axis_positions(writer, table)}),
                       kLayerNormEpsilon);
  end_gemma4_tower(writer, x, "vision");
}

// Returns the length of each axis in the table of positions.
int64_t read_gemma4_projector(MmprojImport& file) {
  file.vision["pooling_kernel_size"] = file.size("projector.scale_factor", 3);
  // GGUF does not say, but of the published models only those with per-layer inputs are causal throughout.
  file.text["use_bidirectional_attention"] =
      file.text.value("hidden_size_per_layer_input", 0) == 0 ? Json("vision") : Json();
  file.form.name_tensors({{"mm.input_projection", "embed_vision.embedding_projection"}});
  Tensor& kernel = file.tensor("v.patch_embd.weight");
  kernel = by_pixel(kernel);
  return file.tensor("v.position_embd.weight").rows() / 2;
}

void read_gemma4_tower(MmprojImport& file) {
  const std::string layers = "vision_tower.encoder.layers";
  const int64_t head_dim = std::max<int64_t>(file.tensor("v.blk.0.attn_q_norm.weight").columns(), 1);
  const int64_t side = read_gemma4_projector(file);
  file.vision.update({{"position_embedding_size", side},
                      {"head_dim", head_dim},
                      {"num_key_value_heads", file.tensor("v.blk.0.attn_k.weight").rows() / head_dim},
                      {"rms_norm_eps", file.vision.value("layer_norm_eps", Json())},
                      {"use_clipped_linears", file.tensors.contains("v.blk.0.attn_q.input_max")},
                      {"standardize", file.tensors.contains("v.std_bias")}});
  file.name_blocks(layers, kGemma4TowerNames);
  file.form.name_tensors(
      {{"v.blk.#.attn_post_norm", layers + ".#.post_attention_layernorm"},
       {"v.blk.#.ffn_post_norm", layers + ".#.post_feedforward_layernorm"},
       {"v.patch_embd", "vision_tower.patch_embedder.input_proj"},
       {"v.position_embd", "vision_tower.patch_embedder.position_embedding_table", kOther, kBare},
       {"v.std_bias", "vision_tower.std_bias", kOther, kWhole},
       {"v.std_scale", "vision_tower.std_scale", kOther, kWhole}});
}

void read_gemma4_unified_tower(MmprojImport& file) {
  const int64_t side = read_gemma4_projector(file);
  file.vision.update({{"mm_posemb_size", side}, {"mm_embed_dim", file.size("embedding_length")}});
  Tensor& table = file.tensor("v.position_embd.weight");
  table = deal_runs(table, {2, std::max<int64_t>(side, 1)});
  table.shape = {side, 2, table.columns()};
  file.form.name_tensors({{"v.patch_embd", "vision_embedder.patch_dense"},
                          {"v.patch_norm.1", "vision_embedder.patch_ln1", kOther, kPlain, by_pixel},
                          {"v.patch_norm.2", "vision_embedder.patch_ln2"},
                          {"v.patch_norm.3", "vision_embedder.pos_norm"},
                          {"v.position_embd", "vision_embedder.pos_embedding", kOther, kBare}});
}

}  // namespace

TowerFamily gemma4_tower() {
  return {.model_types = {"gemma4"},
          .defaults = R"({"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16,
              "num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 64, "pooling_kernel_size": 3,
              "patch_size": 16, "position_embedding_size": 10240})",
          .modules = {"vision_tower.", "embed_vision."},
          .other_names = {{".linear.", "."}},
          .write = write_gemma4_tower,
          .projector = "gemma4v",
          .decoder = "gemma4",
          .read = read_gemma4_tower};
}

TowerFamily gemma4_unified_tower() {
  return {.model_types = {"gemma4_unified"},
          .defaults =
              R"({"patch_size": 16, "pooling_kernel_size": 3, "mm_embed_dim": 3840, "mm_posemb_size": 1120})",
          .modules = {"vision_embedder.", "embed_vision."},
          .other_names = {{"embed_vision.multimodal_embedder.", "embed_vision."},
                          {"embed_vision.p", "vision_embedder.p"}},
          .write = write_gemma4_unified_tower,
          .projector = "gemma4uv",
          .decoder = "gemma4",
          .read = read_gemma4_unified_tower};
}

}  // namespace plancha::models

#include "models/delta_net.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "checkpoint/stacks.h"
#include "checkpoint/views.h"
#include "models/gguf.h"

namespace plancha::models {
namespace {

constexpr int kDeltaNetPeriod = 4;  // of attention layers
constexpr std::string_view kLinearKind = "linear_attention", kRecurrentKey = "attention.recurrent_layers";

// transformers keeps each key head's value heads together. GGUF tiles them: first one for every key head.
struct ValueHeads {
  enum Change { kNone, kTile, kGroup };

  ValueHeads(const Config& config, Change change) {
    const int64_t keys = size_in(config, "linear_num_key_heads"),
                  values = size_in(config, "linear_num_value_heads");
    if (values % keys != 0) config.refuse("linear_num_key_heads", "must divide linear_num_value_heads");
    Runs runs{change == kNone ? 1 : keys, values / keys};
    if (change == kGroup) std::swap(runs.groups, runs.members);
    const auto deal = [&](int64_t first, bool of_columns) {
      return [=](const Tensor& it) { return deal_runs(it, {runs.groups, runs.members, first, of_columns}); };
    };
    rows = deal(0, false);
    channels = deal(2 * keys * config.get<int>("linear_key_head_dim"), false);
    columns = deal(0, true);
  }

  TensorView rows, channels, columns;  // channels: rows that follow the queries' and the keys'
};

// Qwen3-Next has two projections, each with a key head's rows together: queries, keys, values and gates in
// one, and b and a in the other. Its GGUF form keeps transformers' order of value heads.
bool is_fused(const Config& config) { return config.get<std::string>("model_type") == "qwen3_next"; }

// The queries, keys and values, and then the gates.
std::pair<Tensor, Tensor> divide_qkvz(const Tensor& fused, const StateLayer& state) {
  const int64_t values = int64_t(state.value_heads / state.key_heads) * state.value_dim;
  const std::vector<Tensor> parts = unweave(fused, {state.key_dim, state.key_dim, values, values});
  return {weave({parts[0], parts[1], parts[2]}, 1), parts[3]};
}

Tensor with_each(const Tensor& tensor, const std::function<double(double)>& function) {
  std::vector<float> values = tensor.to_floats();
  std::ranges::transform(values, values.begin(), function);
  return make_tensor(tensor.name, tensor.shape, values);
}

Tensor decay_rates(const Tensor& logs) {
  return with_each(logs, [](double log) { return -std::exp(log); });
}

Tensor decay_logs(const Tensor& rates) {
  return with_each(rates, [&](double rate) {
    if (!(rate <= 0)) fail(ErrorKind::kBadFile, "tensor {} has a rate of decay above 0", rates.name);
    return std::log(-rate);
  });
}

Value delta_block(Blueprint& blueprint, const Decoder& decoder, const StateLayer& state, const Scope& layer,
                  Value x) {
  const Scope delta = layer / "linear_attn";
  const int64_t hidden = layer.width(x), heads = state.value_heads, values = heads * state.value_dim,
                channels = 2 * state.key_heads * state.key_dim + values;
  // Quantised columns cannot be reordered, so what was read from GGUF runs in GGUF's order.
  const Tensor out = delta.tensor("out_proj.weight", {hidden, values});
  const bool tiled = is_dealt(out);
  const ValueHeads order(blueprint.config, tiled ? ValueHeads::kTile : ValueHeads::kNone);
  const auto rows = [&](std::string_view name, const std::vector<int64_t>& shape) {
    return order.rows(delta.tensor(name, shape));
  };
  Tensor taps = order.channels(delta.tensor("conv1d.weight", {channels, 1, state.taps}));
  taps.shape = {channels, state.taps};

  Tensor qkv, z, b, a;
  if (is_fused(blueprint.config)) {
    std::tie(qkv, z) = divide_qkvz(delta.tensor("in_proj_qkvz.weight", {channels + values, hidden}), state);
    const int64_t group = heads / state.key_heads;
    const std::vector<Tensor> both =
        unweave(delta.tensor("in_proj_ba.weight", {2 * heads, hidden}), {group, group});
    b = both[0], a = both[1];
  } else {
    qkv = order.channels(delta.tensor("in_proj_qkv.weight", {channels, hidden}));
    z = rows("in_proj_z.weight", {values, hidden});
    b = rows("in_proj_b.weight", {heads, hidden}), a = rows("in_proj_a.weight", {heads, hidden});
  }

  const Value projected = delta.linear(
      {.in = decoder.pre_norm(layer / "input_layernorm", x),
       .segments = {{delta.add(qkv, kValue)}, {delta.add(z, kOther)}, {delta.add(join_rows(b, a))}}});
  const Value y = delta.scan({.in = projected,
                              .state_layer = blueprint.builder.add_state_layer(state),
                              .convolution = delta.add(taps),
                              .decay_rate = delta.add(decay_rates(rows("A_log", {heads}))),
                              .decay_bias = delta.add(rows("dt_bias", {heads})),
                              .norm = delta.weight("norm.weight", {state.value_dim}),
                              .epsilon = decoder.epsilon,
                              .tiled = tiled});
  return delta.linear({.in = y, .segments = {{delta.add(order.columns(out), kOther)}}, .residual = x});
}

std::function<bool(int)> all_but_each(int period) {
  return [=](int layer) { return (layer + 1) % period != 0; };
}

void name_delta_net(GgufForm& form, const Config& config, ValueHeads::Change change,
                    const TensorView& decays) {
  const ValueHeads order(config, is_fused(config) ? ValueHeads::kNone : change);
  form.name_tensors(
      {{"blk.#.attn_qkv", "model.layers.#.linear_attn.in_proj_qkv", kValue, kPlain, order.channels},
       {"blk.#.attn_gate", "model.layers.#.linear_attn.in_proj_z", kOther, kPlain, order.rows},
       {"blk.#.ssm_in", "model.layers.#.linear_attn.in_proj_qkvz", kValue},
       {"blk.#.ssm_ba", "model.layers.#.linear_attn.in_proj_ba", kOther, kTable},
       {"blk.#.ssm_beta", "model.layers.#.linear_attn.in_proj_b", kOther, kTable, order.rows},
       {"blk.#.ssm_alpha", "model.layers.#.linear_attn.in_proj_a", kOther, kTable, order.rows},
       {"blk.#.ssm_conv1d", "model.layers.#.linear_attn.conv1d", kOther, kTaps, order.channels},
       {"blk.#.ssm_dt.bias", "model.layers.#.linear_attn.dt_bias", kOther, kWhole, order.rows},
       {"blk.#.ssm_a", "model.layers.#.linear_attn.A_log", kOther, kWhole,
        [=](const Tensor& it) { return decays(order.rows(it)); }},
       {"blk.#.ssm_norm", "model.layers.#.linear_attn.norm"},
       {"blk.#.ssm_out", "model.layers.#.linear_attn.out_proj", kOther, kPlain, order.columns}});
}

// What llama.cpp's converter took apart.
void fuse_qkvz(GgufImport& file, const std::string& prefix, int64_t keys) {
  if (!file.has(prefix + "attn_qkv.weight") || !file.has(prefix + "attn_gate.weight")) return;
  const Tensor qkv = file.tensors.extract(prefix + "attn_qkv.weight").mapped(),
               z = file.tensors.extract(prefix + "attn_gate.weight").mapped();
  Tensor fused =
      weave({slice_rows(qkv, 0, keys), slice_rows(qkv, keys, keys), slice_rows(qkv, 2 * keys, z.rows()), z},
            file.config["linear_num_key_heads"]);
  fused.name = prefix + "ssm_in.weight";
  if (qkv.rows() != 2 * keys + z.rows() || !file.tensors.emplace(fused.name, fused).second)
    file.metadata.refuse("tensor " + qkv.name, "does not go with the layer's others");
}

}  // namespace

void use_delta_net(Blueprint& blueprint, Decoder& decoder) {
  const StateLayer state{.taps = blueprint.size("linear_conv_kernel_dim"),
                         .key_heads = blueprint.size("linear_num_key_heads"),
                         .value_heads = blueprint.size("linear_num_value_heads"),
                         .key_dim = blueprint.size("linear_key_head_dim"),
                         .value_dim = blueprint.size("linear_value_head_dim")};
  blueprint.refuse_if(state.taps > kMaxTaps, "linear_conv_kernel_dim");
  blueprint.refuse_if(state.key_dim > kMaxStateDim, "linear_key_head_dim");
  blueprint.refuse_if(state.value_dim > kMaxStateDim, "linear_value_head_dim");
  for (const char* key : {"hidden_act", "output_gate_type"}) {  // the first follows the convolution too
    const auto name = blueprint.config.get<std::string>(key, "silu");
    blueprint.refuse_if(name != "silu" && name != "swish", key);
  }
  decoder.set_recurrent(
      kLinearKind, all_but_each(blueprint.size("full_attention_interval", kDeltaNetPeriod)),
      [&, state](const Scope& layer, Value x) { return delta_block(blueprint, decoder, state, layer, x); });
}

void add_delta_net(GgufForm& form) {
  form.settings.insert(form.settings.end(),
                       {{"ssm.conv_kernel", "linear_conv_kernel_dim"},
                        {"ssm.state_size", "linear_key_head_dim"},
                        {"ssm.group_count", "linear_num_key_heads"},
                        {"ssm.time_step_rank", "linear_num_value_heads"},
                        {"full_attention_interval", "full_attention_interval", kOptionalSize}});
}

void read_delta_net(GgufImport& file) {
  Json& config = file.config;
  const int64_t heads = config["linear_num_value_heads"], values = file.get<int>("ssm.inner_size"),
                keys =
                    config["linear_num_key_heads"].get<int64_t>() * config["linear_key_head_dim"].get<int>();
  if (values <= 0 || values % heads != 0)
    file.refuse("ssm.inner_size", "must be a multiple of ssm.time_step_rank", ErrorKind::kBadFile);
  config["linear_value_head_dim"] = values / heads;
  const auto stated = file.find(kRecurrentKey) ? file.by_layer<bool>(kRecurrentKey) : std::vector<bool>();
  const auto usually = all_but_each(config.value("full_attention_interval", kDeltaNetPeriod));
  const int layers = std::min(config["num_hidden_layers"].get<int>(), kMostLayers),
            predicting = file.get<int>("nextn_predict_layers", 0);
  for (int layer = 0; layer < layers; ++layer) {
    const bool recurrent =
        layer + int64_t(predicting) < layers && (stated.empty() ? usually(layer) : stated[layer]);
    config["layer_types"].push_back(recurrent ? kLinearKind : "full_attention");
    const std::string prefix = formatted("blk.{}.", layer);
    if (!recurrent) divide_qkv(file, layer, 2 * config["num_attention_heads"].get<int64_t>());
    file.divide(prefix, "attn_qkv_gate", {{"attn_qkv", 2 * keys + values}}, "attn_gate");
    file.divide(prefix, "ssm_beta_alpha", {{"ssm_beta", heads}}, "ssm_alpha");
    if (config["model_type"] == "qwen3_next") fuse_qkvz(file, prefix, keys);
  }
  name_delta_net(file.form, {config, file.metadata.file()}, ValueHeads::kGroup, decay_logs);
}

void write_delta_net(GgufExport& file) {
  const Config& config = file.config;
  const int period = config.get<int>("full_attention_interval", kDeltaNetPeriod);
  file.setting("full_attention_interval") = period;
  file.setting(kRecurrentKey) =
      layers_of_kind(config, file.network.layers, kLinearKind, all_but_each(period));
  if (file.network.prediction) file.setting(kRecurrentKey).push_back(false);
  file.setting("ssm.inner_size") =
      config.get<int>("linear_num_value_heads") * config.get<int>("linear_value_head_dim");
  for (const auto& [name, tensor] : Tensors(file.tensors)) {
    const size_t at = name.find("in_proj_qkvz.weight");
    if (at == name.npos) continue;
    file.tensors.erase(name);
    std::tie(file.tensors[name.substr(0, at) + "in_proj_qkv.weight"],
             file.tensors[name.substr(0, at) + "in_proj_z.weight"]) =
        divide_qkvz(tensor, file.network.program.state_layers.front());
  }
  name_delta_net(file.form, config, ValueHeads::kTile, decay_rates);
}

}  // namespace plancha::models

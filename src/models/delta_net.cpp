#include "models/delta_net.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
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

  const Value projected = delta.linear(
      {.in = decoder.pre_norm(layer / "input_layernorm", x),
       .segments = {
           {delta.add(order.channels(delta.tensor("in_proj_qkv.weight", {channels, hidden})), kValue)},
           {delta.add(rows("in_proj_z.weight", {values, hidden}), kOther)},
           {delta.add(join_rows(rows("in_proj_b.weight", {heads, hidden}),
                                rows("in_proj_a.weight", {heads, hidden})))}}});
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

void name_delta_net(GgufForm& form, const ValueHeads& order, const TensorView& decays) {
  form.name_tensors(
      {{"blk.#.attn_qkv", "model.layers.#.linear_attn.in_proj_qkv", kValue, kPlain, order.channels},
       {"blk.#.attn_gate", "model.layers.#.linear_attn.in_proj_z", kOther, kPlain, order.rows},
       {"blk.#.ssm_beta", "model.layers.#.linear_attn.in_proj_b", kOther, kTable, order.rows},
       {"blk.#.ssm_alpha", "model.layers.#.linear_attn.in_proj_a", kOther, kTable, order.rows},
       {"blk.#.ssm_conv1d", "model.layers.#.linear_attn.conv1d", kOther, kTaps, order.channels},
       {"blk.#.ssm_dt.bias", "model.layers.#.linear_attn.dt_bias", kOther, kWhole, order.rows},
       {"blk.#.ssm_a", "model.layers.#.linear_attn.A_log", kOther, kWhole,
        [=](const Tensor& it) { return decays(order.rows(it)); }},
       {"blk.#.ssm_norm", "model.layers.#.linear_attn.norm"},
       {"blk.#.ssm_out", "model.layers.#.linear_attn.out_proj", kOther, kPlain, order.columns}});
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
  }
  name_delta_net(file.form, ValueHeads({config, file.metadata.file()}, ValueHeads::kGroup), decay_logs);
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
  name_delta_net(file.form, ValueHeads(config, ValueHeads::kTile), decay_rates);
}

}  // namespace plancha::models

#include "models/decoder.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/views.h"

namespace plancha::models {
namespace {

// transformers rotates the first `rotated` elements of a head, pairing i with i + rotated / 2. Our op pairs i
// with i + head_dim / 2, so those pairs move there, and the other elements fill the places that do not turn.
Tensor paired_for_rope(const Tensor& tensor, int head_dim, int rotated) {
  if (rotated == head_dim) return tensor;
  return reordered(tensor, [=](int64_t row) {
    const int64_t index = row % head_dim, half = head_dim / 2, pairs = rotated / 2;
    const int64_t side = index / half, place = index % half;
    return row - index +
           (place < pairs ? side * pairs + place : rotated + side * (half - pairs) + place - pairs);
  });
}

}  // namespace

Decoder::Decoder(Blueprint& blueprint, std::string_view activation_key)
    : root(blueprint.builder.root()),
      model(blueprint.builder.base(root.has("transformer") ? "transformer" : "model")),
      tied(blueprint.config.get<bool>("tie_word_embeddings", false)),
      epsilon(blueprint.epsilon("rms_norm_eps", 1e-6F)),
      activation(blueprint.activation(activation_key, "silu")),
      blueprint_(blueprint),
      network_(blueprint.network),
      config_(blueprint.config),
      causal_(!is_bidirectional(config_)) {
  if (network_.task == Task::kSeq2SeqLM) blueprint.refuse_task();
  // Each publisher of such classifiers pools in its own way, in code that only it has.
  if (!causal_ && (network_.generates() || network_.task == Task::kSequenceClassification))
    config_.refuse(config_.get<bool>("is_causal", true) ? "use_bidirectional_attention" : "is_causal",
                   formatted("makes the model an encoder, which has no {} head", task_name(network_.task)),
                   ErrorKind::kUnsupported);
  blueprint.refuse_if(config_.has("dual_chunk_attention_config"), "dual_chunk_attention_config");
  blueprint.read_sizes();
  const int kv_heads = blueprint.size("num_key_value_heads", network_.heads);
  if (network_.heads % kv_heads != 0)
    config_.refuse("num_key_value_heads", "must divide num_attention_heads");
  layers.assign(network_.layers, {kv_heads, blueprint.size("head_dim", network_.hidden_size / network_.heads),
                                  blueprint.size("intermediate_size")});
  blueprint.builder.allow_unused({"rotary_emb."});
}

void Decoder::set_windows(int window, const std::function<bool(int)>& slides) {
  const std::vector<bool> sliding = layers_of_kind(config_, network_.layers, "sliding_attention", slides);
  for (int layer = 0; layer < network_.layers; ++layer) {
    blueprint_.refuse_if(sliding[layer] && window == 0 && config_.has("layer_types"), "layer_types");
    if (sliding[layer]) layers[layer].window = window;
  }
}

void Decoder::set_recurrent(std::string_view kind, const std::function<bool(int)>& usually, Block block) {
  if (!causal_)
    config_.refuse("", "is bidirectional, which recurrent layers cannot be", ErrorKind::kUnsupported);
  const std::vector<bool> recurrent = layers_of_kind(config_, network_.layers, kind, usually);
  if (!std::ranges::contains(recurrent, false))
    config_.refuse("layer_types", "has no attention layer, which is not supported", ErrorKind::kUnsupported);
  for (int layer = 0; layer < network_.layers; ++layer) layers[layer].recurrent = recurrent[layer];
  recurrent_block_ = std::move(block);
}

int Decoder::stated_window() const {
  return config_.has("sliding_window") ? blueprint_.size("sliding_window") : 0;
}

int Decoder::add_rope(int head_dim, const RopeOptions& options) {
  Rope& rope =
      network_.ropes.emplace_back(config_, head_dim, config_.get<int>("max_position_embeddings"), options);
  if (options.layer_type.empty() && root.has("rope_freqs.weight"))
    rope.divide(root.tensor("rope_freqs.weight", {rope.rotated() / 2}).to_floats());
  network_.context = std::max(network_.context, rope.context());
  return int(network_.ropes.size()) - 1;
}

void Decoder::rotate_all(const RopeOptions& options) {
  const int table = add_rope(layers.front().head_dim, options);
  for (Layer& layer : layers) layer.rotary = table;
}

void Decoder::divide(int layer, std::string_view name, const std::vector<int64_t>& shape,
                     std::initializer_list<Part> parts) {
  const std::string path = formatted("{}layers.{}", root.has("model") ? "model." : "", layer);
  const Tensor whole = (root / path).tensor(name, shape);
  for (const auto& [part, first_row, rows] : parts) {
    if ((root / path).has(part)) config_.refuse("", formatted("has no use for the tensor {}.{}", path, part));
    blueprint_.builder.adopt(path, {{std::string(part), slice_rows(whole, first_row, rows)}});
  }
}

void Decoder::divide_gate_and_up(std::string_view name) {
  for (int layer = 0; layer < network_.layers; ++layer) {
    const int width = layers[layer].intermediate;
    divide(layer, name, {2 * width, network_.hidden_size},
           {{"mlp.gate_proj.weight", 0, width}, {"mlp.up_proj.weight", width, width}});
  }
}

Weight Decoder::norm_weight(const Scope& module, int width, const TensorView& view) const {
  const Tensor weight = view(module.tensor("weight", {width}));
  return module.add(offset_norms ? adjusted(weight, 1) : weight);
}

Weight Decoder::ones(int width) const {
  return root.add(make_tensor("ones", {width}, std::vector<float>(width, 1)));
}

Value Decoder::pre_norm(const Scope& module, Value x) const {
  return module.rms_norm(norm_weight(module, network_.hidden_size), x,
                         epsilon / (residual_scale * residual_scale));
}

Value Decoder::add_back(const Scope& block, const Projection& projection, bool bias, Value y,
                        const Scope& post_norm, Value x, float scale) const {
  if (!post_epsilon) return block.linear({projection}, y, {.bias = bias, .residual = x});
  y = block.linear({projection}, y, {.bias = bias});
  return block.norm({.in = y,
                     .weight = norm_weight(post_norm, network_.hidden_size),
                     .epsilon = *post_epsilon,
                     .residual = x,
                     .scale = scale});
}

Value Decoder::embed() {
  (causal_ ? network_.decoder : network_.encoder) = Stack{blueprint_.builder.begin_plan()};
  tokens = vocabulary(blueprint_, model / "embed_tokens", root / "lm_head", tied);
  return model.embed({.tokens = tokens.table, .scale = embedding_scale / residual_scale});
}

Value Decoder::attention_block(const Scope& layer, Value x) {
  const Layer& shape = layers[layer.layer()];
  const Scope attention = layer / "self_attn";
  // An encoder needs its keys for one op only, so its layers take turns in one cache layer.
  if (shape.shares || (!causal_ && !cache_layers.empty())) {
    cache_layers.push_back(int(cache_layers[shape.shares.value_or(0)]));
  } else {
    cache_layers.push_back(
        blueprint_.builder.add_cache_layer({shape.kv_heads, shape.head_dim, causal_ ? shape.window : 0}));
  }
  AttentionOptions options{.heads = network_.heads,
                           .cache_layer = cache_layers.back(),
                           .mask = causal_ ? Mask::kCausal : Mask::kBidirectional,
                           .scale = attention_scale,
                           .rotary = shape.rotary,
                           .query_rotary = shape.query_rotary,
                           .value_norm = value_norm && !shape.shares,
                           .stores = !shape.shares,
                           .radius = causal_ ? 0 : shape.window,
                           .soft_cap = attention_cap};
  if (sinks) options.sinks = attention.weight("sinks", {network_.heads});
  const int rotated = shape.rotary ? network_.ropes[*shape.rotary].rotated() : shape.head_dim;
  const auto paired = [&](const Tensor& rows) { return paired_for_rope(rows, shape.head_dim, rotated); };
  if (head_norms != HeadNorms::kNone) {
    const auto weight = [&](std::string_view name) {
      return head_norms == HeadNorms::kLearned ? norm_weight(attention / name, shape.head_dim, paired)
                                               : ones(shape.head_dim);
    };
    options.query_norm = weight(names.query_norm);
    if (options.stores) options.key_norm = weight(names.key_norm);
    options.epsilon = epsilon;
  }
  const int64_t queries = int64_t(network_.heads) * shape.head_dim,
                keys = int64_t(shape.kv_heads) * shape.head_dim;
  const bool with_gates = attention_gate == Gate::kAfterEachQuery;
  const auto part = [&](const Tensor& rows, int64_t first) {
    return with_gates ? slice_rows(deal_runs(rows, {network_.heads, 2}), first, queries) : rows;
  };
  const Projection query{"q_proj", with_gates ? 2 * queries : queries, WeightRole::kOther,
                         [&](const Tensor& rows) { return paired(part(rows, 0)); }},
      gate{with_gates ? "q_proj" : "gate_proj", query.outputs, WeightRole::kOther,
           [&](const Tensor& rows) { return part(rows, queries); }};
  const Value normed = pre_norm(layer / names.attention_norm, x);
  const Value projected =
      options.stores
          ? attention.linear({query,
                              {"k_proj", keys, WeightRole::kOther, paired},
                              {shape.values_from_keys ? "k_proj" : "v_proj", keys, WeightRole::kValue}},
                             normed, {.bias = qkv_bias})
          : attention.linear({query}, normed, {.bias = qkv_bias});
  if (attention_gate != Gate::kNone)
    options.gate = attention.linear({gate}, normed, {.bias = with_gates && qkv_bias});
  return add_back(attention, {names.attention_out, network_.hidden_size}, out_bias,
                  attention.attention(projected, options), layer / "post_attention_layernorm", x, 1);
}

Value Decoder::mlp_block(const Scope& layer, Value x) const {
  const Layer& shape = layers[layer.layer()];
  if (shape.sparse) return sparse_block(layer, x);
  Value y = pre_norm(layer / (post_epsilon ? "pre_feedforward_layernorm" : names.mlp_norm), x);
  y = layer.linear({{names.gate, shape.intermediate}, {names.up, shape.intermediate}}, y,
                   {.bias = mlp_bias, .activation = activation, .gated = true});
  return add_back(layer, {names.down, network_.hidden_size, WeightRole::kDown}, mlp_bias, y,
                  layer / "post_feedforward_layernorm", x, shape.scale);
}

Value Decoder::mlp(const Scope& module, int width, Value in) const {
  const Value y = module.linear({{"gate_proj", width}, {"up_proj", width}}, in,
                                {.activation = activation, .gated = true});
  return module.linear({{"down_proj", network_.hidden_size, WeightRole::kDown}}, y);
}

Value Decoder::blocks(Value x, const Block& last_block) {
  network_.hidden_scale = residual_scale;
  for (const Scope& layer : model.layers("layers", network_.layers)) {
    (causal_ ? network_.decoder : network_.encoder)->hidden_states.push_back(x);
    x = layers[layer.layer()].recurrent ? recurrent_block_(layer, x) : attention_block(layer, x);
    x = mlp_block(layer, x);
    if (last_block) x = last_block(layer, x);
  }
  return x;
}

Value Decoder::final_norm(Value x) const {
  // The logits' factor goes into the norm.
  const float folded = tokens.head ? logit_scale : 1;
  network_.last_hidden_scale = 1 / folded;
  Tensor norm = (model / names.final_norm).tensor("weight", {network_.hidden_size});
  if (offset_final_norm || folded != 1) norm = adjusted(norm, offset_final_norm ? 1 : 0, folded);
  return model.rms_norm(model.add(norm), x, epsilon / (residual_scale * residual_scale));
}

void Decoder::write(Value x, const Block& last_block) {
  decoder_head(
      blueprint_, blocks(x, last_block), tokens, [&](Value in) { return final_norm(in); }, logit_cap);
}

}  // namespace plancha::models

#include "models/decoder.h"

#include "base/error.h"
#include "checkpoint/views.h"

namespace plancha::models {

Decoder::Decoder(Blueprint& blueprint, std::string_view activation_key)
    : root(blueprint.builder.root()),
      model(blueprint.builder.base(root.has("transformer") ? "transformer" : "model")),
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
  network_.hidden_size = blueprint.size("hidden_size");
  network_.heads = blueprint.size("num_attention_heads");
  network_.layers = blueprint.layer_count("num_hidden_layers");
  network_.vocab_size = blueprint.size("vocab_size");
  const int kv_heads = blueprint.size("num_key_value_heads", network_.heads);
  if (network_.heads % kv_heads != 0)
    config_.refuse("num_key_value_heads", "must divide num_attention_heads");
  layers.assign(network_.layers, {kv_heads, blueprint.size("head_dim", network_.hidden_size / network_.heads),
                                  blueprint.size("intermediate_size")});
  blueprint.builder.allow_unused({"rotary_emb."});
}

void Decoder::set_windows(int window, const std::function<bool(int)>& slides) {
  const auto kinds = config_.get<std::vector<std::string>>("layer_types", {});
  if (!kinds.empty() && kinds.size() != layers.size())
    config_.refuse("layer_types", "must have an entry a layer");
  for (int layer = 0; layer < network_.layers; ++layer) {
    if (kinds.empty() ? !slides(layer) : kinds[layer] == "full_attention") continue;
    blueprint_.refuse_if(!kinds.empty() && (kinds[layer] != "sliding_attention" || window == 0),
                         "layer_types");
    layers[layer].window = window;
  }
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
  for (const auto& [part, first_row, rows, order] : parts) {
    if ((root / path).has(part)) config_.refuse("", formatted("has no use for the tensor {}.{}", path, part));
    const Tensor slice = slice_rows(whole, first_row, rows);
    blueprint_.builder.adopt(path, {{std::string(part), order ? reordered(slice, order) : slice}});
  }
}

void Decoder::divide_gate_and_up(std::string_view name) {
  for (int layer = 0; layer < network_.layers; ++layer) {
    const int width = layers[layer].intermediate;
    divide(layer, name, {2 * width, network_.hidden_size},
           {{"mlp.gate_proj.weight", 0, width}, {"mlp.up_proj.weight", width, width}});
  }
}

Weight Decoder::norm_weight(const Scope& module, int width) const {
  const Tensor weight = module.tensor("weight", {width});
  return module.add(offset_norms ? adjusted(weight, 1) : weight);
}

Weight Decoder::ones(int width) const {
  return root.add(make_tensor("ones", {width}, std::vector<float>(width, 1)));
}

Value Decoder::pre_norm(const Scope& module, Value x) const {
  return module.rms_norm(norm_weight(module, network_.hidden_size), x,
                         epsilon / (residual_scale * residual_scale));
}

Value Decoder::add_back(const Scope& block, Projection projection, bool bias, Value y, const Scope& post_norm,
                        Value x, float scale) const {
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
  tokens_ = vocabulary(blueprint_, model / "embed_tokens", root / "lm_head",
                       config_.get<bool>("tie_word_embeddings", false));
  return model.embed({.tokens = tokens_.table, .scale = embedding_scale / residual_scale});
}

Value Decoder::attention_block(const Scope& layer, Value x) {
  const Layer& shape = layers[layer.layer()];
  const Scope attention = layer / "self_attn";
  // An encoder needs its keys for one op only, so its layers take turns in one cache layer.
  if (shape.shares || (!causal_ && !cache_layers_.empty())) {
    cache_layers_.push_back(int(cache_layers_[shape.shares.value_or(0)]));
  } else {
    cache_layers_.push_back(
        blueprint_.builder.add_cache_layer({shape.kv_heads, shape.head_dim, causal_ ? shape.window : 0}));
  }
  AttentionOptions options{.heads = network_.heads,
                           .cache_layer = cache_layers_.back(),
                           .mask = causal_ ? Mask::kCausal : Mask::kBidirectional,
                           .scale = attention_scale,
                           .rotary = shape.rotary,
                           .query_rotary = shape.query_rotary,
                           .value_norm = value_norm && !shape.shares,
                           .stores = !shape.shares,
                           .radius = causal_ ? 0 : shape.window,
                           .soft_cap = attention_cap};
  if (head_norms != HeadNorms::kNone) {
    const auto weight = [&](std::string_view name) {
      return head_norms == HeadNorms::kLearned ? norm_weight(attention / name, shape.head_dim)
                                               : ones(shape.head_dim);
    };
    options.query_norm = weight("q_norm");
    if (options.stores) options.key_norm = weight("k_norm");
    options.epsilon = epsilon;
  }
  const int queries = network_.heads * shape.head_dim, keys = shape.kv_heads * shape.head_dim;
  const Value normed = pre_norm(layer / "input_layernorm", x);
  const Value projected =
      options.stores
          ? attention.linear({{"q_proj", queries}, {"k_proj", keys}, {"v_proj", keys, WeightRole::kValue}},
                             normed, {.bias = qkv_bias})
          : attention.linear({{"q_proj", queries}}, normed, {.bias = qkv_bias});
  if (attention_gate) options.gate = attention.linear({{"gate_proj", queries}}, normed);
  return add_back(attention, {"o_proj", network_.hidden_size}, out_bias,
                  attention.attention(projected, options), layer / "post_attention_layernorm", x, 1);
}

Value Decoder::mlp_block(const Scope& layer, Value x) const {
  const Layer& shape = layers[layer.layer()];
  const Scope mlp = layer / "mlp";
  Value y = pre_norm(layer / (post_epsilon ? "pre_feedforward_layernorm" : "post_attention_layernorm"), x);
  y = mlp.linear({{"gate_proj", shape.intermediate}, {"up_proj", shape.intermediate}}, y,
                 {.bias = mlp_bias, .activation = activation, .gated = true});
  return add_back(mlp, {"down_proj", network_.hidden_size, WeightRole::kDown}, mlp_bias, y,
                  layer / "post_feedforward_layernorm", x, shape.scale);
}

void Decoder::write(Value x, const std::function<Value(const Scope&, Value)>& last_block) {
  for (const Scope& layer : model.layers("layers", network_.layers)) {
    (causal_ ? network_.decoder : network_.encoder)->hidden_states.push_back(x);
    x = mlp_block(layer, attention_block(layer, x));
    if (last_block) x = last_block(layer, x);
  }
  // The logits' factor goes into the final norm.
  const float folded = tokens_.head ? logit_scale : 1;
  network_.hidden_scale = residual_scale;
  network_.last_hidden_scale = 1 / folded;
  Tensor norm = model.tensor("norm.weight", {network_.hidden_size});
  if (offset_final_norm || folded != 1) norm = adjusted(norm, offset_final_norm ? 1 : 0, folded);
  const auto final_norm = [&](Value in) {
    return model.rms_norm(model.add(norm), in, epsilon / (residual_scale * residual_scale));
  };
  decoder_head(blueprint_, x, tokens_, final_norm, logit_cap);
}

}  // namespace plancha::models

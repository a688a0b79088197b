#include "models/decoder.h"

namespace plancha::models {

Decoder::Decoder(Blueprint& blueprint)
    : root(blueprint.builder.root()),
      model(blueprint.builder.base(root.has("transformer") ? "transformer" : "model")),
      epsilon(blueprint.epsilon("rms_norm_eps", 1e-6F)),
      activation(blueprint.activation("hidden_act", "silu")),
      blueprint_(blueprint),
      network_(blueprint.network),
      config_(blueprint.config) {
  if (network_.task == Task::kSeq2SeqLM) blueprint.refuse_task();
  blueprint.refuse_if(!config_.get<bool>("is_causal", true), "is_causal");
  blueprint.refuse_if(config_.get<bool>("use_bidirectional_attention", false), "use_bidirectional_attention");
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

void Decoder::rotate_all(const RopeOptions& options) {
  const int head_dim = layers.front().head_dim;
  Rope& rope =
      network_.ropes.emplace_back(config_, head_dim, config_.get<int>("max_position_embeddings"), options);
  if (root.has("rope_freqs.weight"))
    rope.divide(root.tensor("rope_freqs.weight", {rope.rotated() / 2}).to_floats());
  network_.context = rope.context();
  for (Layer& layer : layers) layer.rotary = int(network_.ropes.size()) - 1;
}

Value Decoder::attention_block(const Scope& layer, Value x) {
  const Layer& shape = layers[layer.layer()];
  const Scope attention = layer / "self_attn";
  const int queries = network_.heads * shape.head_dim, keys = shape.kv_heads * shape.head_dim;
  AttentionOptions options{
      .heads = network_.heads,
      .cache_layer = blueprint_.builder.add_cache_layer({shape.kv_heads, shape.head_dim, shape.window}),
      .mask = Mask::kCausal,
      .rotary = shape.rotary};
  if (head_norms) {
    options.query_norm = attention.weight("q_norm.weight", {shape.head_dim});
    options.key_norm = attention.weight("k_norm.weight", {shape.head_dim});
    options.epsilon = epsilon;
  }
  Value y = layer.rms_norm("input_layernorm", x, epsilon);
  y = attention.linear({{"q_proj", queries}, {"k_proj", keys}, {"v_proj", keys, WeightRole::kValue}}, y,
                       {.bias = qkv_bias});
  y = attention.attention(y, options);
  return attention.linear({{"o_proj", network_.hidden_size}}, y, {.bias = out_bias, .residual = x});
}

Value Decoder::mlp_block(const Scope& layer, Value x) const {
  const Scope mlp = layer / "mlp";
  const int width = layers[layer.layer()].intermediate;
  Value y = layer.rms_norm("post_attention_layernorm", x, epsilon);
  y = mlp.linear({{"gate_proj", width}, {"up_proj", width}}, y,
                 {.bias = mlp_bias, .activation = activation, .gated = true});
  return mlp.linear({{"down_proj", network_.hidden_size, WeightRole::kDown}}, y,
                    {.bias = mlp_bias, .residual = x});
}

void Decoder::write() {
  Stack& stack = network_.decoder.emplace(Stack{blueprint_.builder.begin_plan()});
  const Vocabulary tokens = vocabulary(blueprint_, model / "embed_tokens", root / "lm_head",
                                       config_.get<bool>("tie_word_embeddings", false));
  Value x = model.embed(tokens.table);
  for (const Scope& layer : model.layers("layers", network_.layers)) {
    stack.hidden_states.push_back(x);
    x = mlp_block(layer, attention_block(layer, x));
  }
  decoder_head(blueprint_, x, tokens, [&](Value in) { return model.rms_norm("norm", in, epsilon); });
}

}  // namespace plancha::models

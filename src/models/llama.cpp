// Llama 2 and 3, Mistral, Qwen2 and Qwen3.
#include "base/error.h"
#include "models/family.h"

namespace plancha::models {
namespace {

// The window of each layer, 0 for none.
std::vector<int> windows(const Blueprint& blueprint, std::string_view type) {
  const Config& config = blueprint.config;
  const int layers = blueprint.network.layers;
  const bool sliding =
      type == "mistral" || (type != "llama" && config.get<bool>("use_sliding_window", false));
  const int window =
      sliding && !config.is_null("sliding_window") ? blueprint.size("sliding_window", 4096) : 0;
  std::vector<int> result(layers, window);
  const auto kinds = config.get<std::vector<std::string>>("layer_types", {});
  if (!kinds.empty() && int(kinds.size()) != layers)
    config.refuse("layer_types", "must have an entry a layer");
  const int full_layers = type == "mistral" ? 0 : config.get<int>("max_window_layers", 28);
  for (int layer = 0; layer < layers; ++layer) {
    const bool full = kinds.empty() ? layer < full_layers : kinds[layer] == "full_attention";
    blueprint.refuse_if(!kinds.empty() && !full && (kinds[layer] != "sliding_attention" || window == 0),
                        "layer_types");
    if (full) result[layer] = 0;
  }
  return result;
}

}  // namespace

void llama(Blueprint& blueprint) {
  const Config& config = blueprint.config;
  Network& network = blueprint.network;
  const auto type = config.get<std::string>("model_type");
  if (network.task == Task::kSeq2SeqLM) blueprint.refuse_task();
  blueprint.refuse_if(!config.get<bool>("is_causal", true), "is_causal");
  blueprint.refuse_if(config.get<bool>("use_bidirectional_attention", false), "use_bidirectional_attention");
  blueprint.refuse_if(config.has("dual_chunk_attention_config"), "dual_chunk_attention_config");

  const int hidden = network.hidden_size = blueprint.size("hidden_size");
  const int heads = network.heads = blueprint.size("num_attention_heads");
  const int kv_heads = blueprint.size("num_key_value_heads", heads);
  if (heads % kv_heads != 0) config.refuse("num_key_value_heads", "must divide num_attention_heads");
  const int head_dim = blueprint.size("head_dim", type == "qwen3" ? 128 : hidden / heads);
  if (head_dim % 2 != 0) config.refuse("head_dim", "must be even for RoPE");
  const int intermediate = blueprint.size("intermediate_size");
  const float epsilon = blueprint.epsilon("rms_norm_eps", 1e-6F);
  const AnyActivation activation = blueprint.activation("hidden_act", "silu");
  const bool attention_bias =
      (type == "llama" || type == "qwen3") && config.get<bool>("attention_bias", false);
  const bool mlp_bias = type == "llama" && config.get<bool>("mlp_bias", false);
  network.layers = blueprint.layer_count("num_hidden_layers");
  network.vocab_size = blueprint.size("vocab_size");
  for (const int window : windows(blueprint, type))
    blueprint.builder.add_cache_layer({kv_heads, head_dim, window});

  const Scope root = blueprint.builder.root();
  const Scope model = blueprint.builder.base(root.has("transformer") ? "transformer" : "model");
  blueprint.builder.allow_unused({"rotary_emb."});
  const int trained = config.get<int>("max_position_embeddings", type == "llama" ? 2048 : 32768);
  Rope& rope = network.ropes.emplace_back(config, head_dim, trained);
  if (root.has("rope_freqs.weight"))
    rope.divide(root.tensor("rope_freqs.weight", {head_dim / 2}).to_floats());
  network.context = rope.context();

  Stack& stack = network.decoder.emplace(Stack{blueprint.builder.begin_plan()});
  const Vocabulary tokens = vocabulary(blueprint, model / "embed_tokens", root / "lm_head",
                                       config.get<bool>("tie_word_embeddings", false));
  Value x = model.embed(tokens.table);
  for (const Scope& layer : model.layers("layers", network.layers)) {
    stack.hidden_states.push_back(x);
    const Scope attention = layer / "self_attn", mlp = layer / "mlp";
    AttentionOptions options{
        .heads = heads, .cache_layer = layer.layer(), .mask = Mask::kCausal, .rotary = 0};
    if (type == "qwen3") {
      options.query_norm = attention.weight("q_norm.weight", {head_dim});
      options.key_norm = attention.weight("k_norm.weight", {head_dim});
      options.epsilon = epsilon;
    }
    Value y = layer.rms_norm("input_layernorm", x, epsilon);
    y = attention.linear({{"q_proj", heads * head_dim},
                          {"k_proj", kv_heads * head_dim},
                          {"v_proj", kv_heads * head_dim, WeightRole::kValue}},
                         y, {.bias = attention_bias || type == "qwen2"});
    y = attention.attention(y, options);
    x = attention.linear({{"o_proj", hidden}}, y, {.bias = attention_bias, .residual = x});

    y = layer.rms_norm("post_attention_layernorm", x, epsilon);
    y = mlp.linear({{"gate_proj", intermediate}, {"up_proj", intermediate}}, y,
                   {.bias = mlp_bias, .activation = activation, .gated = true});
    x = mlp.linear({{"down_proj", hidden, WeightRole::kDown}}, y, {.bias = mlp_bias, .residual = x});
  }
  decoder_head(blueprint, x, tokens, [&](Value in) { return model.rms_norm("norm", in, epsilon); });
}

}  // namespace plancha::models

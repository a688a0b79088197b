#include <cmath>

#include "models/gguf.h"

namespace plancha::models {
namespace {

void write_gpt2(Blueprint& blueprint) {
  const Config& config = blueprint.config;
  Network& network = blueprint.network;
  if (network.task == Task::kSeq2SeqLM) blueprint.refuse_task();
  blueprint.refuse_if(!config.get<bool>("is_causal", true), "is_causal");
  const int hidden = network.hidden_size = blueprint.size("n_embd", 768);
  const int heads = network.heads = blueprint.size("n_head", 12);
  const int head_dim = blueprint.even_head_dim("n_head");
  const int intermediate = blueprint.size("n_inner", 4 * hidden);
  const float epsilon = blueprint.epsilon("layer_norm_epsilon", 1e-5F);
  const AnyActivation activation = blueprint.activation("activation_function", "gelu_new");
  const float scale = config.get<bool>("scale_attn_weights", true) ? 1 / std::sqrt(float(head_dim)) : 1;
  const bool scale_by_layer = config.get<bool>("scale_attn_by_inverse_layer_idx", false);
  network.layers = blueprint.layer_count("n_layer", 12);
  network.vocab_size = blueprint.size("vocab_size", 50257);
  network.context = network.position_rows = blueprint.size("n_positions", 1024);

  const Scope model = blueprint.builder.base("transformer");
  blueprint.builder.allow_unused({".attn.bias", ".attn.masked_bias", "multiple_choice_head."});
  Stack& stack = network.decoder.emplace(Stack{blueprint.builder.begin_plan()});
  const Vocabulary tokens = vocabulary(blueprint, model / "wte", blueprint.builder.root() / "lm_head",
                                       config.get<bool>("tie_word_embeddings", true));
  Value x = model.embed(tokens.table, model.weight("wpe.weight", {network.position_rows, hidden}));
  for (const Scope& layer : model.layers("h", network.layers)) {
    stack.hidden_states.push_back(x);
    Value y = layer.layer_norm("ln_1", x, epsilon);
    y = layer.linear({{"attn.c_attn", 3 * hidden, WeightRole::kValue}}, y,
                     {.bias = true, .transposed = true});
    y = layer.attention(y, {.heads = heads,
                            .cache_layer = blueprint.builder.add_cache_layer({heads, head_dim}),
                            .mask = Mask::kCausal,
                            .scale = scale_by_layer ? scale / float(layer.layer() + 1) : scale});
    x = layer.linear({{"attn.c_proj", hidden}}, y, {.bias = true, .residual = x, .transposed = true});

    y = layer.layer_norm("ln_2", x, epsilon);
    y = layer.linear({{"mlp.c_fc", intermediate}}, y,
                     {.bias = true, .activation = activation, .transposed = true});
    x = layer.linear({{"mlp.c_proj", hidden, WeightRole::kDown}}, y,
                     {.bias = true, .residual = x, .transposed = true});
  }
  decoder_head(blueprint, x, tokens, [&](Value in) { return model.layer_norm("ln_f", in, epsilon); });
}

void write_gpt2_settings(GgufExport& file) {
  file.require("activation_function", {"gelu_new", "gelu_pytorch_tanh"});
  file.require("scale_attn_weights", {true});
  file.require("scale_attn_by_inverse_layer_idx", {false});
  file.setting("feed_forward_length") =
      file.config.get<int64_t>("n_inner", 4 * file.config.get<int64_t>("n_embd"));
}

}  // namespace

Family gpt2() {
  return {.model_types = {"gpt2"},
          .write = write_gpt2,
          .gguf = {.architecture = "gpt2",
                   .model_class = "GPT2LMHeadModel",
                   .prefix = "transformer.",
                   .settings = {{"context_length", "n_positions"},
                                {"embedding_length", "n_embd"},
                                {"block_count", "n_layer"},
                                {"feed_forward_length", "n_inner", kOptionalSize},
                                {"attention.head_count", "n_head"},
                                {"attention.layer_norm_epsilon", "layer_norm_epsilon", kReal}},
                   .tensors = {{"token_embd", "transformer.wte", kEmbedding},
                               {"position_embd", "transformer.wpe", kOther, kTable},
                               {"blk.#.attn_norm", "transformer.h.#.ln_1"},
                               {"blk.#.attn_qkv", "transformer.h.#.attn.c_attn", kValue, kTransposed},
                               {"blk.#.attn_output", "transformer.h.#.attn.c_proj", kOther, kTransposed},
                               {"blk.#.ffn_norm", "transformer.h.#.ln_2"},
                               {"blk.#.ffn_up", "transformer.h.#.mlp.c_fc", kOther, kTransposed},
                               {"blk.#.ffn_down", "transformer.h.#.mlp.c_proj", kDown, kTransposed},
                               {"output_norm", "transformer.ln_f"},
                               {"output", "lm_head", kHead}},
                   .write = write_gpt2_settings}};
}

}  // namespace plancha::models

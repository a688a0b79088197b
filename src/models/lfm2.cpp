// LFM2: Qwen3 under other names, with a short gated convolution in place of attention in most layers.
#include <algorithm>

#include "base/arithmetic.h"
#include "base/strings.h"
#include "models/decoder.h"
#include "models/gguf.h"

namespace plancha::models {
namespace {

constexpr RopeOptions kLfm2Rope{.theta = 1e6};

int lfm2_mlp_width(const Blueprint& blueprint) {
  const Config& config = blueprint.config;
  const int stated = blueprint.size(config.has("block_ff_dim") ? "block_ff_dim" : "intermediate_size");
  if (!config.get<bool>("block_auto_adjust_ff_dim", false)) return stated;
  const int two_thirds = 2 * stated / 3;
  if (!config.has("block_ffn_dim_multiplier")) return two_thirds;
  const double scaled = config.get<double>("block_ffn_dim_multiplier") * two_thirds;
  return round_up(int(std::clamp(scaled, 0.0, 1e9)), blueprint.size("block_multiple_of"));
}

void write_lfm2(Blueprint& blueprint) {
  const Config& config = blueprint.config;
  blueprint.refuse_if(config.get<bool>("conv_bias", false), "conv_bias");
  for (const std::string& name : config.get<std::vector<std::string>>("architectures", {}))
    blueprint.refuse_if(name.contains("Bidirectional"), "architectures");  // only its own code says how
  Decoder decoder(blueprint, /*activation_key=*/"");
  decoder.names = {"operator_norm",   "q_layernorm",     "k_layernorm",     "out_proj",      "ffn_norm",
                   "feed_forward.w1", "feed_forward.w3", "feed_forward.w2", "embedding_norm"};
  decoder.tied = config.get<bool>("tie_embedding", decoder.tied);
  decoder.epsilon = blueprint.epsilon("norm_eps", 1e-5F);
  decoder.head_norms = Decoder::HeadNorms::kLearned;
  for (Decoder::Layer& layer : decoder.layers) layer.intermediate = lfm2_mlp_width(blueprint);
  decoder.rotate_all(kLfm2Rope);

  const int hidden = blueprint.network.hidden_size, taps = blueprint.size("conv_L_cache");
  blueprint.refuse_if(taps > kMaxTaps, "conv_L_cache");
  const auto convolution_block = [&](const Scope& layer, Value x) {
    Tensor weights = layer.tensor("conv.conv.weight", {hidden, 1, taps});
    weights.shape = {hidden, taps};
    Value y = layer.linear({{"conv.in_proj", 3 * hidden}}, decoder.pre_norm(layer / "operator_norm", x));
    y = layer.scan({.in = y,
                    .state_layer = blueprint.builder.add_state_layer({taps, hidden}),
                    .convolution = layer.add(weights)});
    return layer.linear({{"conv.out_proj", hidden}}, y, {.residual = x});
  };
  const auto attending = config.find<std::vector<int>>("full_attn_idxs");
  decoder.set_recurrent(
      "conv", [&](int layer) { return attending && !std::ranges::contains(*attending, layer); },
      convolution_block);
  decoder.write();
}

// A layer with a convolution has 0 key heads.
void read_lfm2_settings(GgufImport& file) {
  Json& config = file.config;
  for (const int heads : file.by_layer<int>("attention.head_count_kv")) {
    config["layer_types"].push_back(heads == 0 ? "conv" : "full_attention");
    if (heads != 0 && *config.emplace("num_key_value_heads", heads).first != heads)
      file.refuse("attention.head_count_kv", "differs between layers");
  }
  config["block_auto_adjust_ff_dim"] = false;
  read_decoder_gguf(file);
  for (int layer = 0; layer < int(config["layer_types"].size()); ++layer)
    divide_qkv(file, layer, config["num_attention_heads"]);
}

void write_lfm2_settings(GgufExport& file) {
  write_decoder_gguf(file, kLfm2Rope);
  file.rename_tensors({{"model.", ""}});
  file.setting("feed_forward_length") = file.tensors.at("layers.0.feed_forward.w1.weight").rows();
  for (int layer = 0; layer < file.network.layers; ++layer)
    file.setting("attention.head_count_kv")
        .push_back(file.tensors.contains(formatted("layers.{}.conv.conv.weight", layer))
                       ? 0
                       : file.network.program.cache_layers.front().kv_heads);
}

GgufForm lfm2_gguf() {
  GgufForm form = decoder_gguf("lfm2", "Lfm2ForCausalLM", kPlain);
  form.leave_out({"attention.head_count_kv", "attention.layer_norm_rms_epsilon", "output_norm"});
  form.settings.insert(form.settings.end(), {{"attention.layer_norm_rms_epsilon", "norm_eps", kReal},
                                             {"shortconv.l_cache", "conv_L_cache"}});
  form.name_tensors({{"blk.#.attn_norm", "model.layers.#.operator_norm"},
                     {"blk.#.attn_q_norm", "model.layers.#.self_attn.q_layernorm"},
                     {"blk.#.attn_k_norm", "model.layers.#.self_attn.k_layernorm"},
                     {"blk.#.attn_output", "model.layers.#.self_attn.out_proj"},
                     {"blk.#.shortconv.in_proj", "model.layers.#.conv.in_proj"},
                     {"blk.#.shortconv.conv", "model.layers.#.conv.conv", kOther, kTaps},
                     {"blk.#.shortconv.out_proj", "model.layers.#.conv.out_proj"},
                     {"blk.#.ffn_norm", "model.layers.#.ffn_norm"},
                     {"blk.#.ffn_gate", "model.layers.#.feed_forward.w1"},
                     {"blk.#.ffn_up", "model.layers.#.feed_forward.w3"},
                     {"blk.#.ffn_down", "model.layers.#.feed_forward.w2", kDown},
                     {"token_embd_norm", "model.embedding_norm"}});
  form.read = read_lfm2_settings;
  form.write = write_lfm2_settings;
  return form;
}

}  // namespace

Family lfm2() {
  return {.model_types = {"lfm2"},
          .write = write_lfm2,
          .defaults = R"({"vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288,
              "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "norm_eps": 1e-5,
              "max_position_embeddings": 128000, "tie_word_embeddings": true, "conv_L_cache": 3,
              "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1, "block_multiple_of": 256})",
          .gguf = lfm2_gguf(),
          .wrapper = "lfm2_vl"};
}

}  // namespace plancha::models

// Gemma 3: Gemma 2 with normed queries and keys in place of caps, and a rotary table for each kind of layer.
// EmbeddingGemma is its bidirectional form.
#include <cmath>

#include "models/gemma.h"
#include "models/gguf.h"

namespace plancha::models {
namespace {

constexpr int kGemma3Period = 6;          // of full layers
constexpr int kGemma3LargestLayers = 62;  // the 27B's
constexpr RopeOptions kGemma3Full{.layer_type = "full_attention", .theta = 1e6};
constexpr RopeOptions kGemma3Sliding{
    .layer_type = "sliding_attention", .theta_key = "rope_local_base_freq", .scaled = false};

void write_gemma3(Blueprint& blueprint) {
  const Config& config = blueprint.config;
  blueprint.refuse_if(config.has("attn_logit_softcapping"), "attn_logit_softcapping");
  Decoder decoder = gemma_decoder(blueprint, blueprint.size("sliding_window_pattern", kGemma3Period));
  decoder.offset_norms = decoder.offset_final_norm = true;
  decoder.head_norms = Decoder::HeadNorms::kLearned;
  decoder.attention_scale = 1 / std::sqrt(blueprint.factor("query_pre_attn_scalar", 256));
  std::optional<int> tables[2];
  for (Decoder::Layer& layer : decoder.layers) {
    std::optional<int>& table = tables[layer.window > 0];
    if (!table) table = decoder.add_rope(layer.head_dim, layer.window > 0 ? kGemma3Sliding : kGemma3Full);
    layer.rotary = table;
    if (config.get<bool>("use_bidirectional_attention", false)) {
      blueprint.refuse_if(layer.window == 1, "sliding_window");
      layer.window /= 2;  // it is stated for both sides together
    }
  }
  decoder.write();
}

void read_gemma3_settings(GgufImport& file) {
  read_decoder_gguf(file);
  read_window_pattern(file, kGemma3Period);
  file.config["rope_local_base_freq"] = file.get<float>("rope.freq_base_swa", 1e4);
  file.config["query_pre_attn_scalar"] = implied_query_scalar({file.config, ""}, kGemma3LargestLayers);
  file.expect("rope.scaling.attn_factor", 1);
}

void write_gemma3_settings(GgufExport& file) {
  write_decoder_gguf(file, kGemma3Full);
  write_window_period(file);
  file.require("query_pre_attn_scalar", {implied_query_scalar(file.config, kGemma3LargestLayers)});
  if (!file.config.get<bool>("use_bidirectional_attention", false)) file.require("is_causal", {true});
  const Config sliding = rope_parameters(file.config, kGemma3Sliding);
  file.require(sliding, "rope_type", {"default"});
  file.setting("rope.freq_base_swa") = sliding.get<float>("rope_theta");
}

GgufForm gemma3_gguf(std::string_view architecture, std::string_view model_class) {
  GgufForm form = gemma_gguf(architecture, model_class, kPlusOne);
  form.settings.push_back({"final_logit_softcapping", "final_logit_softcapping", kOptionalReal});
  form.read = [](GgufImport& file) {
    read_gemma3_settings(file);
    file.expect("attention.causal", true);
  };
  form.write = write_gemma3_settings;
  return form;
}

GgufForm encoder_gguf_form() {
  GgufForm form = gemma3_gguf("gemma-embedding", "Gemma3TextModel");
  form.read = [](GgufImport& file) {
    read_gemma3_settings(file);
    file.config["use_bidirectional_attention"] = true;
    file.config.erase("is_causal");
    file.ignore({"dense_2_feat_", "dense_3_feat_"});  // their tensors have the shapes
  };
  return form;
}

}  // namespace

Family gemma3() {
  return {.model_types = {"gemma3_text"},
          .write = write_gemma3,
          .defaults = R"({"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
              "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
              "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072, "rms_norm_eps": 1e-6,
              "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "sliding_window": 4096})",
          .gguf = gemma3_gguf("gemma3", "Gemma3ForCausalLM"),
          .encoder_gguf = encoder_gguf_form(),
          .wrapper = "gemma3"};
}

}  // namespace plancha::models

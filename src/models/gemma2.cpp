// Gemma 2: norms before and after each block, windows on every other layer, and soft caps.
#include <algorithm>
#include <cmath>

#include "models/gemma.h"
#include "models/gguf.h"

namespace plancha::models {
namespace {

constexpr int kGemma2Period = 2;          // of full layers
constexpr int kGemma2LargestLayers = 46;  // the 27B's

void write_gemma2(Blueprint& blueprint) {
  blueprint.refuse_if(blueprint.config.get<bool>("use_bidirectional_attention", false),
                      "use_bidirectional_attention");
  Decoder decoder = gemma_decoder(blueprint, kGemma2Period);
  decoder.offset_norms = decoder.offset_final_norm = true;
  decoder.attention_scale = 1 / std::sqrt(blueprint.factor("query_pre_attn_scalar", 256));
  decoder.attention_cap = blueprint.factor("attn_logit_softcapping", 0);
  decoder.rotate_all();
  decoder.write();
}

GgufForm gemma2_gguf() {
  GgufForm form = gemma_gguf("gemma2", "Gemma2ForCausalLM", kPlusOne);
  std::erase_if(form.tensors,
                [](const GgufTensorName& name) { return name.gguf == "output"; });  // always tied
  form.settings.insert(form.settings.end(),
                       {{"attn_logit_softcapping", "attn_logit_softcapping", kOptionalReal},
                        {"final_logit_softcapping", "final_logit_softcapping", kOptionalReal}});
  form.read = [](GgufImport& file) {
    read_decoder_gguf(file);
    file.config["sliding_window"] = 4096;
    read_window_pattern(file, kGemma2Period);
    file.expect("rope.freq_base_swa", file.config["rope_theta"]);
    file.config["query_pre_attn_scalar"] = implied_query_scalar({file.config, ""}, kGemma2LargestLayers);
  };
  form.write = [](GgufExport& file) {
    write_decoder_gguf(file);
    write_window_period(file);
    file.require("query_pre_attn_scalar", {implied_query_scalar(file.config, kGemma2LargestLayers)});
    for (const char* cap : {"attn_logit_softcapping", "final_logit_softcapping"})
      if (!file.config.has(cap))
        file.config.refuse(cap, "is null, which GGUF cannot record", ErrorKind::kUnsupported);
  };
  return form;
}

}  // namespace

Decoder gemma_decoder(Blueprint& blueprint, int period) {
  Decoder decoder(blueprint, "hidden_activation");
  decoder.qkv_bias = decoder.out_bias = blueprint.config.get<bool>("attention_bias", false);
  decoder.post_epsilon = decoder.epsilon;
  decoder.embedding_scale = std::sqrt(float(blueprint.network.hidden_size));
  blueprint.network.embeds_first_state = true;
  decoder.logit_cap = blueprint.factor("final_logit_softcapping", 0);
  decoder.set_windows(decoder.stated_window(), [=](int layer) { return (layer + 1) % period != 0; });
  return decoder;
}

GgufForm gemma_gguf(std::string_view architecture, std::string_view model_class,
                    GgufTensorName::Layout norms) {
  GgufForm form = decoder_gguf(architecture, model_class, kPlain);
  name_post_norms(form, norms);
  form.name_tensors({{"blk.#.attn_q_norm", "model.layers.#.self_attn.q_norm", kOther, norms},
                     {"blk.#.attn_k_norm", "model.layers.#.self_attn.k_norm", kOther, norms},
                     {"output_norm", "model.norm", kOther, norms}});
  form.end_tokens = {"<eos>", "<end_of_turn>"};
  return form;
}

int implied_query_scalar(const Config& config, int largest_layers) {
  const int even = config.get<int>("hidden_size") / config.get<int>("num_attention_heads");
  return config.get<int>("num_hidden_layers") == largest_layers ? even : config.get<int>("head_dim", even);
}

void write_window_period(GgufExport& file) {
  const std::vector<bool> slides = sliding_layers(file.network);
  const auto period = std::ranges::find(slides, false) - slides.begin() + 1;
  for (int layer = 0; layer < std::ssize(slides); ++layer)
    if (slides[layer] != ((layer + 1) % period != 0)) file.require("layer_types", {});
  file.setting("attention.sliding_window_pattern") = period;
  if (period > 1) file.setting("attention.sliding_window") = file.config.get<int>("sliding_window");
}

Family gemma2() {
  return {.model_types = {"gemma2"},
          .write = write_gemma2,
          .defaults = R"({"num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
              "max_position_embeddings": 8192, "rms_norm_eps": 1e-6, "tie_word_embeddings": true,
              "query_pre_attn_scalar": 256, "sliding_window": 4096, "final_logit_softcapping": 30,
              "attn_logit_softcapping": 50})",
          .gguf = gemma2_gguf()};
}

}  // namespace plancha::models

// Muse Glimmer: gated attention, norms before and after each block, and full layers that know no positions.
#include <algorithm>
#include <cmath>

#include "base/strings.h"
#include "models/decoder.h"
#include "models/gguf.h"

namespace plancha::models {
namespace {

constexpr int kMuseGlimmerPeriod = 4;  // of full layers, counted back from the last

bool is_usually_full(int layer, int layers) { return (layers - 1 - layer) % kMuseGlimmerPeriod == 0; }

// Of layer_rope_theta, transformers reads only whether an entry is 0.
std::vector<bool> layers_with_rope(const Config& config, int layers) {
  const auto bases = config.get<std::vector<float>>("layer_rope_theta", {});
  const auto base = rope_parameters(config).get<float>("rope_theta");
  if (!bases.empty() && std::ssize(bases) != layers)
    config.refuse("layer_rope_theta", "must have an entry a layer");
  std::vector<bool> rotates;
  for (int layer = 0; layer < layers; ++layer) {
    rotates.push_back(bases.empty() ? !is_usually_full(layer, layers) : bases[layer] != 0);
    if (!bases.empty() && rotates.back() && bases[layer] != base)
      config.refuse("layer_rope_theta", "may hold only 0 and rope_theta", ErrorKind::kUnsupported);
  }
  return rotates;
}

void write_muse_glimmer(Blueprint& blueprint) {
  const Network& network = blueprint.network;
  Decoder decoder(blueprint, "hidden_activation");
  decoder.qkv_bias = decoder.out_bias = blueprint.config.get<bool>("attention_bias", false);
  decoder.offset_norms = true;
  decoder.attention_gate = Decoder::Gate::kOwn;
  decoder.post_epsilon = blueprint.epsilon("post_norm_eps", 1e-8F);
  decoder.head_norms = Decoder::HeadNorms::kWeightless;
  decoder.attention_scale =
      blueprint.factor("qk_scale_factor", 1) / std::sqrt(float(decoder.layers.front().head_dim));
  decoder.logit_scale = blueprint.factor("output_multiplier", 1);
  decoder.logit_cap = blueprint.factor("final_logit_softcapping", 0);
  decoder.set_windows(decoder.stated_window(),
                      [&](int layer) { return !is_usually_full(layer, network.layers); });
  decoder.rotate_all();
  const std::vector<bool> rotates = layers_with_rope(blueprint.config, network.layers);
  for (int layer = 0; layer < network.layers; ++layer)
    if (!rotates[layer]) decoder.layers[layer].rotary.reset();
  blueprint.network.embeds_first_state = true;
  const Value embedded = decoder.embed();
  decoder.write(decoder.model.rms_norm(decoder.ones(network.hidden_size), embedded, decoder.epsilon));
}

// GGUF has qk_scale_factor as every weight of the queries' norms, and 1 as those of the keys'.
void read_muse_glimmer_settings(GgufImport& file) {
  Json& config = file.config;
  read_decoder_gguf(file);
  read_window_pattern(file, kMuseGlimmerPeriod);
  config["rope_theta"] = file.get<float>("rope.freq_base_swa", config["rope_theta"].get<float>());
  config["final_logit_softcapping"] = file.get<float>("final_logit_softcapping", 30);
  for (size_t layer = 0; layer < config["layer_types"].size(); ++layer) {
    config["layer_rope_theta"].push_back(
        config["layer_types"][layer] == "full_attention" ? Json(0) : config["rope_theta"]);
    for (const char kind : {'q', 'k'}) {
      const std::string name = formatted("blk.{}.attn_{}_norm.weight", layer, kind);
      const auto norm = file.tensors.extract(name);
      const auto weights = norm ? norm.mapped().to_floats() : std::vector<float>();
      if (weights.empty()) file.metadata.refuse("tensor " + name, "is missing");
      config.emplace("qk_scale_factor", weights.front());
      if (std::ranges::count(weights, kind == 'q' ? config["qk_scale_factor"].get<float>() : 1) !=
          std::ssize(weights))
        file.metadata.refuse("tensor " + name, "has learned weights, which are not supported",
                             ErrorKind::kUnsupported);
    }
  }
}

void write_muse_glimmer_settings(GgufExport& file) {
  write_decoder_gguf(file);
  file.require("post_norm_eps", {1e-8});
  const std::vector<bool> slides = sliding_layers(file.network);
  if (layers_with_rope(file.config, file.network.layers) != slides)
    file.config.refuse("layer_rope_theta", "differs from layer_types, which GGUF cannot record",
                       ErrorKind::kUnsupported);
  file.setting("attention.sliding_window") = file.config.get<int>("sliding_window");
  file.setting("attention.sliding_window_pattern") = slides;
  file.setting("final_logit_softcapping") = file.config.get<float>("final_logit_softcapping");
  const int head_dim = file.setting("attention.key_length");
  for (int layer = 0; layer < file.network.layers; ++layer)
    for (const auto& [kind, weight] :
         {std::pair('q', file.config.get<float>("qk_scale_factor")), {'k', 1.F}}) {
      const std::string name = formatted("model.layers.{}.self_attn.{}_norm.weight", layer, kind);
      file.tensors[name] = make_tensor(name, {head_dim}, std::vector(head_dim, weight));
    }
  // llama.cpp wants a head, tied or not.
  if (const auto table = file.tensors.find("model.embed_tokens.weight"); table != file.tensors.end())
    file.tensors.emplace("lm_head.weight", table->second);
}

GgufForm muse_glimmer_gguf() {
  GgufForm form = decoder_gguf("muse-glimmer", "MuseGlimmerForCausalLM", kInterleaved);
  form.settings.push_back({"logit_scale", "output_multiplier", kReal});
  name_post_norms(form, kPlusOne);
  form.name_tensors({{"blk.#.attn_gate", "model.layers.#.self_attn.gate_proj"}});
  form.end_tokens = {"<|eot|>"};
  form.read = read_muse_glimmer_settings;
  form.write = write_muse_glimmer_settings;
  return form;
}

}  // namespace

Family muse_glimmer() {
  return {.model_types = {"muse_glimmer_text"},
          .write = write_muse_glimmer,
          .defaults = R"({"vocab_size": 202048, "hidden_size": 6656, "intermediate_size": 19968,
              "num_hidden_layers": 52, "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128,
              "hidden_activation": "silu", "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
              "sliding_window": 2048, "final_logit_softcapping": 20, "qk_scale_factor": 3.87,
              "output_multiplier": 0.19611613513818404})",
          .gguf = muse_glimmer_gguf(),
          .wrapper = "muse_glimmer"};
}

}  // namespace plancha::models

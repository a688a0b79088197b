// gpt-oss: attention sinks, a short window on every other layer, and experts with biases and a limited gate.
#include "models/gguf.h"
#include "models/mixture.h"

namespace plancha::models {
namespace {

constexpr int kGptOssPeriod = 2;  // of full layers
constexpr MixtureForm kGptOssMixture{.router = "mlp.router", .alternating = true};

bool slides_in_gpt_oss(int layer) { return (layer + 1) % kGptOssPeriod != 0; }

void write_gpt_oss(Blueprint& blueprint) {
  const Config& config = blueprint.config;
  blueprint.refuse_if(config.get<float>("swiglu_alpha", kLimitedGateSlope) != kLimitedGateSlope,
                      "swiglu_alpha");
  Decoder decoder(blueprint);
  decoder.qkv_bias = decoder.out_bias = config.get<bool>("attention_bias", true);
  decoder.sinks = true;
  decoder.set_windows(decoder.stated_window(), slides_in_gpt_oss);
  decoder.rotate_all();
  Mixture mixture(blueprint, kGptOssMixture);
  mixture.limit = blueprint.factor("swiglu_limit", 7);
  mixture.use(decoder);
  decoder.write();
}

GgufForm gpt_oss_gguf() {
  GgufForm form = decoder_gguf("gpt-oss", "GptOssForCausalLM", kPlain);
  form.leave_out({"blk.#.ffn_norm"});
  form.name_tensors({{"blk.#.post_attention_norm", "model.layers.#.post_attention_layernorm"},
                     {"blk.#.attn_sinks", "model.layers.#.self_attn.sinks", kOther, kBare}});
  form.end_tokens = {"<|return|>", "<|call|>"};
  form.read = [](GgufImport& file) {
    Json& config = file.config;
    config["attention_bias"] = false;
    read_decoder_gguf(file);
    read_window_pattern(file, kGptOssPeriod);
    read_mixture(file, kGptOssMixture);
    if (!config.contains("rope_scaling")) config["rope_scaling"] = {{"rope_type", "default"}};
    // The published models do not round YaRN's ramp, and their files do not say so.
    if (config["rope_scaling"]["rope_type"] == "yarn") config["rope_scaling"].emplace("truncate", false);
  };
  form.write = [](GgufExport& file) {
    file.require("swiglu_limit", {7});
    write_decoder_gguf(file);
    if (const Config rope = rope_parameters(file.config); rope.get<std::string>("rope_type") == "yarn")
      file.setting("rope.scaling.yarn_truncate") = rope.get<bool>("truncate", true);
    const std::vector<bool> slides = sliding_layers(file.network);
    for (int layer = 0; layer < std::ssize(slides); ++layer)
      if (slides[layer] != slides_in_gpt_oss(layer)) file.require("layer_types", {});
    file.setting("attention.sliding_window") = file.config.get<int>("sliding_window");
    write_mixture(file, kGptOssMixture);
  };
  return form;
}

}  // namespace

Family gpt_oss() {
  return {.model_types = {"gpt_oss"},
          .write = write_gpt_oss,
          .defaults = R"({"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "head_dim": 64,
              "num_key_value_heads": 8, "sliding_window": 128, "num_local_experts": 128, "num_experts_per_tok": 4,
              "rope_theta": 150000, "rope_parameters": {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0,
                  "beta_slow": 1.0, "truncate": false, "original_max_position_embeddings": 4096}})",
          .gguf = gpt_oss_gguf(),
          .other_keys = {{"num_local_experts", "num_experts"}}};
}

}  // namespace plancha::models

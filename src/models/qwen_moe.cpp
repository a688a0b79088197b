// Qwen2-MoE and Qwen3-MoE: the attention of Qwen2 and of Qwen3, with experts.
#include "models/qwen_moe.h"

#include <algorithm>

#include "models/gguf.h"
#include "models/mixture.h"

namespace plancha::models {
namespace {

constexpr MixtureForm kQwenMixture{.count_key = "num_experts", .width_key = "moe_intermediate_size"};
constexpr std::string_view kSharedWidthKey = "shared_expert_intermediate_size";

bool has_shared_expert(const Config& config) { return config.get<std::string>("model_type") != "qwen3_moe"; }

void write_qwen_moe(Blueprint& blueprint) {
  const Config& config = blueprint.config;
  Decoder decoder(blueprint);
  const bool third = config.get<std::string>("model_type") == "qwen3_moe";
  if (third) decoder.head_norms = Decoder::HeadNorms::kLearned;
  decoder.out_bias = third && config.get<bool>("attention_bias", false);
  decoder.qkv_bias = third ? decoder.out_bias : config.get<bool>("qkv_bias", true);
  decoder.set_windows(config.get<bool>("use_sliding_window", false) ? decoder.stated_window() : 0,
                      [&](int layer) {
                        return third || (layer % 2 == 0 && layer < config.get<int>("max_window_layers", 28));
                      });
  decoder.rotate_all();
  use_qwen_experts(blueprint, decoder);
  decoder.write();
}

}  // namespace

void use_qwen_experts(Blueprint& blueprint, Decoder& decoder) {
  const Config& config = blueprint.config;
  Mixture mixture(blueprint, kQwenMixture);
  if (has_shared_expert(config)) mixture.shared_width = blueprint.size(kSharedWidthKey);
  if (config.get<std::string>("model_type") == "qwen3_5_moe_text")
    return mixture.use(decoder);  // it has no more keys
  mixture.normalises = config.get<bool>("norm_topk_prob");
  const auto dense = config.get<std::vector<int>>("mlp_only_layers", {});
  const int period = blueprint.size("decoder_sparse_step", 1);
  mixture.use(decoder,
              [&](int layer) { return (layer + 1) % period == 0 && !std::ranges::contains(dense, layer); });
}

GgufForm with_qwen_experts(GgufForm form, bool normalises) {
  std::ranges::find(form.settings, "feed_forward_length", &GgufSetting::gguf)->kind = kOptionalSize;
  form.read = [=, dense = form.read](GgufImport& file) {
    read_mixture(file, kQwenMixture);  // first, as a prediction layer copies its names
    dense(file);
    file.config["norm_topk_prob"] = normalises;
  };
  form.write = [=, dense = form.write](GgufExport& file) {
    file.require("norm_topk_prob", {normalises});
    file.require("mlp_only_layers", {Json::array()});
    file.require("decoder_sparse_step", {1});
    if (has_shared_expert(file.config))
      file.setting("expert_shared_feed_forward_length") = file.config.get<int>(kSharedWidthKey);
    write_mixture(file, kQwenMixture);
    dense(file);
  };
  return form;
}

Family qwen2_moe() {
  return {.model_types = {"qwen2_moe"},
          .write = write_qwen_moe,
          .defaults = R"({"max_position_embeddings": 32768, "sliding_window": 4096, "intermediate_size": 5632,
              "num_key_value_heads": 16, "num_experts": 60, "num_experts_per_tok": 4, "norm_topk_prob": false,
              "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632})",
          .gguf = with_qwen_experts(decoder_gguf("qwen2moe", "Qwen2MoeForCausalLM", kPlain), false)};
}

Family qwen3_moe() {
  return {.model_types = {"qwen3_moe"},
          .write = write_qwen_moe,
          .defaults = R"({"max_position_embeddings": 32768, "sliding_window": 4096, "intermediate_size": 6144,
              "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": false,
              "moe_intermediate_size": 768})",
          .gguf = with_qwen_experts(decoder_gguf("qwen3moe", "Qwen3MoeForCausalLM", kPlain), true),
          .other_keys = {{"num_experts", "num_local_experts"}}};
}

}  // namespace plancha::models

// Qwen3.5: three layers of Gated DeltaNet to each of gated attention, and a layer that guesses further
// tokens. Qwen3.5-MoE has experts, and so has Qwen3-Next, which came first.
#include "base/strings.h"
#include "models/delta_net.h"
#include "models/gguf.h"
#include "models/prediction.h"
#include "models/qwen_moe.h"

namespace plancha::models {
namespace {

constexpr RopeOptions kQwen35Rope{.partial = true};  // text has one position on all three of its axes

void write_qwen3_5(Blueprint& blueprint) {
  const Config& config = blueprint.config;
  blueprint.refuse_if(!config.get<bool>("attn_output_gate", true), "attn_output_gate");
  Decoder decoder(blueprint);
  decoder.qkv_bias = decoder.out_bias = config.get<bool>("attention_bias", false);
  decoder.offset_norms = decoder.offset_final_norm = true;
  decoder.head_norms = Decoder::HeadNorms::kLearned;
  decoder.attention_gate = Decoder::Gate::kAfterEachQuery;
  decoder.rotate_all(kQwen35Rope);
  use_delta_net(blueprint, decoder);
  if (config.get<std::string>("model_type") != "qwen3_5_text") use_qwen_experts(blueprint, decoder);
  write_with_prediction(blueprint, decoder);
}

GgufForm qwen3_5_gguf(std::string_view architecture, std::string_view model_class) {
  GgufForm form = decoder_gguf(architecture, model_class, kPlain);
  add_delta_net(form);
  form.leave_out({"blk.#.ffn_norm", "cls.output"});  // here llama.cpp's cls.output is not a classifier
  form.name_tensors({{"blk.#.post_attention_norm", "model.layers.#.post_attention_layernorm"}});
  for (GgufTensorName& name : form.tensors)
    if (name.gguf.ends_with("_norm")) name.layout = kPlusOne;
  form.read = [](GgufImport& file) {
    read_rotary_share(file);
    read_decoder_gguf(file);
    read_rope_sections(file);
    read_delta_net(file);
    read_prediction(file);
  };
  form.write = [](GgufExport& file) {
    write_decoder_gguf(file, kQwen35Rope);
    auto sections = rope_parameters(file.config).get<std::vector<int>>("mrope_section", {11, 11, 10});
    sections.resize(4);
    if (file.form.architecture != "qwen3next") file.setting("rope.dimension_sections") = sections;
    write_delta_net(file);
    write_prediction(file);
  };
  return form;
}

std::string qwen3_5_defaults(std::string_view own) {
  return formatted(
      R"({{"num_attention_heads": 16, "head_dim": 256, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
      "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
      "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32, {}}})",
      own);
}

}  // namespace

Family qwen3_5() {
  return {
      .model_types = {"qwen3_5_text"},
      .write = write_qwen3_5,
      .defaults = qwen3_5_defaults(R"("vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288,
              "num_hidden_layers": 32, "num_key_value_heads": 4)"),
      .gguf = qwen3_5_gguf("qwen35", "Qwen3_5ForCausalLM"),
      .wrapper = "qwen3_5",
      .predicts = true};
}

Family qwen3_5_moe() {
  return {.model_types = {"qwen3_5_moe_text"},
          .write = write_qwen3_5,
          .defaults = qwen3_5_defaults(R"("vocab_size": 248320, "hidden_size": 2048, "intermediate_size": 512,
              "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8,
              "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512)"),
          .gguf = with_qwen_experts(qwen3_5_gguf("qwen35moe", "Qwen3_5MoeForCausalLM"), true),
          .wrapper = "qwen3_5_moe",
          .predicts = true};
}

Family qwen3_next() {
  return {
      .model_types = {"qwen3_next"},
      .write = write_qwen3_5,
      .defaults = qwen3_5_defaults(R"("vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632,
              "num_hidden_layers": 48, "num_key_value_heads": 2, "num_experts": 512, "num_experts_per_tok": 10,
              "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "norm_topk_prob": true)"),
      .gguf = with_qwen_experts(qwen3_5_gguf("qwen3next", "Qwen3NextForCausalLM"), true),
      .predicts = true};
}

}  // namespace plancha::models

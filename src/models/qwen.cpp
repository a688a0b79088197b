// Qwen2, which has biases on its queries, keys and values, and Qwen3, which norms each query and key.
#include "models/decoder.h"

namespace plancha::models {
namespace {

void write_qwen(Blueprint& blueprint) {
  const Config& config = blueprint.config;
  Decoder decoder(blueprint);
  const bool third = config.get<std::string>("model_type").starts_with("qwen3");
  if (third) decoder.head_norms = Decoder::HeadNorms::kLearned;
  decoder.out_bias = third && config.get<bool>("attention_bias", false);
  decoder.qkv_bias = decoder.out_bias || !third;
  decoder.set_windows(config.get<bool>("use_sliding_window", false) ? decoder.stated_window() : 0,
                      [&](int layer) { return layer >= config.get<int>("max_window_layers", 28); });
  decoder.rotate_all();
  decoder.write();
}

}  // namespace

Family qwen2() {
  return {.model_types = {"qwen2"},
          .write = write_qwen,
          .defaults = R"({"max_position_embeddings": 32768, "sliding_window": 4096})",
          .gguf = decoder_gguf("qwen2", "Qwen2ForCausalLM", GgufTensorName::kPlain)};
}

Family qwen3() {
  return {.model_types = {"qwen3"},
          .write = write_qwen,
          .defaults = R"({"max_position_embeddings": 32768, "sliding_window": 4096, "head_dim": 128})",
          .gguf = decoder_gguf("qwen3", "Qwen3ForCausalLM", GgufTensorName::kPlain)};
}

}  // namespace plancha::models

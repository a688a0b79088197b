// Llama 2 and 3, and Mistral, which adds a window. Mistral Small 3 is that with a vision tower,
// and Mixtral that with experts.
#include "models/gguf.h"
#include "models/mixture.h"

namespace plancha::models {
namespace {

void write_llama(Blueprint& blueprint) {
  Decoder decoder(blueprint);
  decoder.qkv_bias = decoder.out_bias = blueprint.config.get<bool>("attention_bias", false);
  decoder.mlp_bias = blueprint.config.get<bool>("mlp_bias", false);
  decoder.set_windows(0, [](int) { return false; });
  decoder.rotate_all();
  decoder.write();
}

void write_mistral(Blueprint& blueprint) {
  Decoder decoder(blueprint);
  decoder.set_windows(decoder.stated_window(), [](int) { return true; });
  if (blueprint.config.get<std::string>("model_type") == "mixtral") Mixture(blueprint, {}).use(decoder);
  decoder.rotate_all();
  decoder.write();
}

GgufForm llama_gguf() {
  GgufForm form = decoder_gguf("llama", "LlamaForCausalLM", kInterleaved);
  form.name_tensors({{"rope_freqs", "rope_freqs"}});
  form.read = [](GgufImport& file) {
    read_decoder_gguf(file);
    if (file.get<int>("attention.sliding_window", 0) > 0) {
      read_window(file);
      file.config.update({{"model_type", "mistral"}, {"architectures", {"MistralForCausalLM"}}});
    }
    if (file.get<int>("expert_count", 0) > 0) {
      read_mixture(file, {});
      file.config.update({{"model_type", "mixtral"}, {"architectures", {"MixtralForCausalLM"}}});
    }
  };
  form.write = [](GgufExport& file) {
    write_decoder_gguf(file);
    write_window(file);
    if (file.config.get<std::string>("model_type") == "mixtral") write_mixture(file, {});
  };
  return form;
}

}  // namespace

Family llama() {
  return {.model_types = {"llama"},
          .write = write_llama,
          .defaults = R"({"max_position_embeddings": 2048})",
          .gguf = llama_gguf(),
          .wrapper = "idefics3"};
}

// The first SmolVLM is stored as Idefics3, and the second under its own name.
Family smolvlm() {
  Family family = llama();
  family.wrapper = "smolvlm";
  return family;
}

// NVIDIA's embedders, whose own code takes the mask away.
Family bidirectional_llama() {
  GgufForm form = decoder_gguf("llama-embed", "LlamaBidirectionalModel", kInterleaved);
  form.name_tensors({{"rope_freqs", "rope_freqs"}});
  return {.model_types = {"llama_bidirec"},
          .write = write_llama,
          .usual_task = Task::kFeatureExtraction,
          .defaults = R"({"max_position_embeddings": 2048, "is_causal": false})",
          .gguf = form};
}

Family mistral() {
  return {.model_types = {"mistral", "ministral"},
          .write = write_mistral,
          .defaults = R"({"max_position_embeddings": 32768, "sliding_window": 4096})",
          .gguf = llama_gguf(),
          .wrapper = "mistral3"};
}

Family mixtral() {
  return {.model_types = {"mixtral"},
          .write = write_mistral,
          .defaults = R"({"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
              "num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2})",
          .gguf = llama_gguf(),
          .other_keys = {{"num_local_experts", "num_experts"}},
          .older_names = {{".block_sparse_moe.", ".mlp."}}};
}

}  // namespace plancha::models

// Ministral 3 and Devstral 2: Mistral, with queries that grow at far positions.
#include "models/decoder.h"
#include "models/gguf.h"

namespace plancha::models {
namespace {

constexpr std::string_view kGrowth = "llama_4_scaling_beta";

void write_ministral3(Blueprint& blueprint) {
  Decoder decoder(blueprint);
  blueprint.refuse_if(blueprint.config.has("layer_types"), "layer_types");
  decoder.set_windows(decoder.stated_window(), [](int) { return true; });
  decoder.rotate_all();
  if (const auto growth = rope_parameters(blueprint.config).get<double>(kGrowth, 0); growth != 0) {
    const int table = decoder.add_rope(decoder.layers.front().head_dim);
    blueprint.network.ropes[table].grow_with_position(growth);
    for (Decoder::Layer& layer : decoder.layers) layer.query_rotary = table;
  }
  decoder.write();
}

// Mistral Small 3 is stored as this too.
GgufForm ministral3_gguf() {
  GgufForm form = decoder_gguf("mistral3", "Ministral3ForCausalLM", kInterleaved);
  form.name_tensors({{"rope_freqs", "rope_freqs"}});
  form.read = [](GgufImport& file) {
    read_decoder_gguf(file);
    read_window(file);
    Json rope = file.config.value("rope_scaling", Json{{"rope_type", "default"}});
    rope["rope_theta"] = file.config["rope_theta"];
    rope[kGrowth] = file.get<float>("attention.temperature_scale", 0);
    rope["original_max_position_embeddings"] = file.get<int>(
        "rope.scaling.original_context_length", file.config["max_position_embeddings"].get<int>());
    file.config["rope_parameters"] = rope;
    for (const char* old : {"rope_scaling", "rope_theta"}) file.config.erase(old);
  };
  form.write = [](GgufExport& file) {
    write_decoder_gguf(file);
    write_window(file);
    const Config rope = rope_parameters(file.config);
    file.setting("attention.temperature_scale") = rope.get<float>(kGrowth, 0);
    if (const auto original = rope.find<int>("original_max_position_embeddings"))
      file.setting("rope.scaling.original_context_length") = *original;
  };
  return form;
}

}  // namespace

Family ministral3() {
  return {.model_types = {"ministral3"},
          .write = write_ministral3,
          .defaults = R"({"vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 14336,
              "num_hidden_layers": 34, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
              "max_position_embeddings": 262144, "rms_norm_eps": 1e-5,
              "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1,
                  "mscale_all_dim": 1, "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}})",
          .gguf = ministral3_gguf()};
}

}  // namespace plancha::models

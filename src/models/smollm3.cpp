// SmolLM3: Llama, with some layers that know no positions.
#include "models/decoder.h"
#include "models/gguf.h"

namespace plancha::models {
namespace {

constexpr int kUsualInterval = 4;

std::vector<int> rotating_layers(const Config& config, int layers) {
  auto rotates = config.get<std::vector<int>>("no_rope_layers", {});  // despite its name, 1 for those that do
  if (!rotates.empty() && std::ssize(rotates) < layers)
    config.refuse("no_rope_layers", "must have an entry a layer");
  const int interval = config.get<int>("no_rope_layer_interval", kUsualInterval);
  if (rotates.empty() && interval < 1) config.refuse("no_rope_layer_interval", "must be above 0");
  while (std::ssize(rotates) < layers) rotates.push_back((rotates.size() + 1) % interval != 0);
  rotates.resize(layers);
  return rotates;
}

void write_smollm3(Blueprint& blueprint) {
  const Config& config = blueprint.config;
  Decoder decoder(blueprint);
  decoder.qkv_bias = decoder.out_bias = config.get<bool>("attention_bias", false);
  decoder.mlp_bias = config.get<bool>("mlp_bias", false);
  const std::vector<int> rotates = rotating_layers(config, blueprint.network.layers);
  decoder.set_windows(config.get<bool>("use_sliding_window", false) ? decoder.stated_window() : 0,
                      [&](int layer) { return !rotates[layer]; });
  decoder.rotate_all();
  for (size_t layer = 0; layer < rotates.size(); ++layer)
    if (!rotates[layer]) decoder.layers[layer].rotary.reset();
  decoder.write();
}

GgufForm smollm3_gguf() {
  GgufForm form = decoder_gguf("smollm3", "SmolLM3ForCausalLM", kInterleaved);
  form.read = [](GgufImport& file) {
    read_decoder_gguf(file);
    if (const auto pattern = file.find("attention.rope_pattern"))
      for (const Config& rotates : pattern->as<std::vector<Config>>())
        file.config["no_rope_layers"].push_back(int(rotates.as<bool>()));
  };
  form.write = [](GgufExport& file) {
    write_decoder_gguf(file);
    const std::vector<int> rotates = rotating_layers(file.config, file.network.layers);
    file.setting("attention.rope_pattern") = std::vector<bool>(rotates.begin(), rotates.end());
    // llama.cpp has the usual layers built in, whatever the file says.
    if (rotates != rotating_layers({}, file.network.layers))
      file.require(file.config.has("no_rope_layers") ? "no_rope_layers" : "no_rope_layer_interval", {});
  };
  return form;
}

}  // namespace

Family smollm3() {
  return {.model_types = {"smollm3"},
          .write = write_smollm3,
          .defaults = R"({"num_key_value_heads": 4, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
              "rope_theta": 2e6, "tie_word_embeddings": true})",
          .gguf = smollm3_gguf()};
}

}  // namespace plancha::models

// Gemma 4. Its full layers have wider heads, late layers may read the keys of earlier ones, and the small
// models give each layer an embedding of its own.
#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/strings.h"
#include "models/gemma.h"
#include "models/gemma4_experts.h"
#include "models/gguf.h"

namespace plancha::models {
namespace {

constexpr int kGemma4Period = 6;  // of full layers
constexpr RopeOptions kGemma4Full{.layer_type = "full_attention", .scaled = false};
constexpr RopeOptions kGemma4Sliding{.layer_type = "sliding_attention", .scaled = false};

// transformers first wrote two keys for all full layers, and now writes each layer's differences.
void read_heads(Blueprint& blueprint, Decoder& decoder) {
  const Config& config = blueprint.config;
  if (!config.has("per_layer_config") && !config.is_null("per_layer_config")) {
    for (Decoder::Layer& layer : decoder.layers) {
      if (layer.window > 0) continue;
      layer.head_dim = blueprint.size("global_head_dim", 512);
      if (config.get<bool>("attention_k_eq_v", false))
        layer.kv_heads = blueprint.size("num_global_key_value_heads", layer.kv_heads);
    }
  }
  const auto differences = config.get<Config>("per_layer_config", {});
  for (const std::string& key : differences.keys()) {
    size_t index = decoder.layers.size();
    std::from_chars(key.data(), key.data() + key.size(), index);
    if (index >= decoder.layers.size()) differences.refuse(key, "is not a layer");
    Decoder::Layer& layer = decoder.layers[index];
    const Config own = differences.get(key);
    for (const std::string& name : own.keys()) {
      if (name != "head_dim" && name != "num_key_value_heads")
        own.refuse(name, "is not supported", ErrorKind::kUnsupported);
      (name == "head_dim" ? layer.head_dim : layer.kv_heads) = size_in(own, name);
    }
  }
}

void read_layers(Blueprint& blueprint, Decoder& decoder) {
  const Config& config = blueprint.config;
  const int count = blueprint.network.layers,
            first_sharing = count - std::clamp(config.get<int>("num_kv_shared_layers", 0), 0, count);
  decoder.layers.back().window = 0;  // as transformers has it, whatever layer_types says
  read_heads(blueprint, decoder);
  std::optional<int> storing[2];  // the last full layer that has keys of its own, and the last sliding one
  for (int index = 0; index < count; ++index) {
    Decoder::Layer& layer = decoder.layers[index];
    std::optional<int>& last = storing[layer.window > 0];
    if (blueprint.network.heads % layer.kv_heads != 0)
      config.refuse("num_key_value_heads", "must divide num_attention_heads in every layer");
    if (last && (decoder.layers[*last].head_dim != layer.head_dim ||
                 decoder.layers[*last].kv_heads != layer.kv_heads))
      config.refuse("per_layer_config", "differs between layers of one kind", ErrorKind::kUnsupported);
    layer.rotary = last ? decoder.layers[*last].rotary
                        : decoder.add_rope(layer.head_dim, layer.window > 0 ? kGemma4Sliding : kGemma4Full);
    if (index < first_sharing) {
      last = index;
      continue;
    }
    if (!last) config.refuse("num_kv_shared_layers", "leaves no keys for a kind of layer");
    layer.shares = last;
    if (config.get<bool>("use_double_wide_mlp", false)) layer.intermediate *= 2;
    blueprint.builder.allow_unused(
        {formatted("layers.{}.self_attn.k_", index), formatted("layers.{}.self_attn.v_", index)});
  }
}

// Each layer's input, side by side: [rows, layers * width].
Value per_layer_inputs(const Blueprint& blueprint, const Decoder& decoder, Value x, int width) {
  const Network& network = blueprint.network;
  const Scope& model = decoder.model;
  const Tensor table =
      model.tensor("embed_tokens_per_layer.weight",
                   {blueprint.size("vocab_size_per_layer_input"), int64_t(network.layers) * width});
  const Value embedded = model.embed(
      {.tokens = model.add(table, kEmbedding), .scale = std::sqrt(float(width)), .on_host = true});
  // The projection's factor of 1 / sqrt(hidden) shows only against the norm's epsilon.
  return model.norm({.in = model.linear({{"per_layer_model_projection", int(table.columns())}}, x),
                     .weight = decoder.norm_weight(model / "per_layer_projection_norm", width),
                     .epsilon = decoder.epsilon * float(network.hidden_size),
                     .residual = embedded,
                     .scale = std::sqrt(0.5F),
                     .parts = network.layers});
}

void write_gemma4(Blueprint& blueprint) {
  const Config& config = blueprint.config;
  const Network& network = blueprint.network;
  blueprint.refuse_if(is_bidirectional(config),
                      config.get<bool>("is_causal", true) ? "use_bidirectional_attention" : "is_causal");
  Decoder decoder = gemma_decoder(blueprint, kGemma4Period);
  decoder.head_norms = Decoder::HeadNorms::kLearned;
  decoder.value_norm = true;
  decoder.attention_scale = 1;
  read_layers(blueprint, decoder);
  if (config.get<bool>("enable_moe_block", false)) use_gemma4_experts(blueprint, decoder);
  const int width = config.get<int>("hidden_size_per_layer_input", 0) == 0
                        ? 0
                        : blueprint.size("hidden_size_per_layer_input");
  blueprint.refuse_if(width % 4 != 0, "hidden_size_per_layer_input");
  blueprint.refuse_if(width > 0 && blueprint.size("vocab_size_per_layer_input") < network.vocab_size,
                      "vocab_size_per_layer_input");

  std::vector<float> scalars;
  for (const Scope& layer : decoder.model.layers("layers", network.layers)) {
    Decoder::Layer& shape = decoder.layers[layer.layer()];
    scalars.push_back(layer.tensor("layer_scalar", {1}).to_floats().front());
    if (width == 0) shape.scale = scalars.back();
    shape.values_from_keys = shape.window == 0 && config.get<bool>("attention_k_eq_v", false);
  }
  const Value embedded = decoder.embed();
  if (width == 0) return decoder.write(embedded);
  const Value inputs = per_layer_inputs(blueprint, decoder, embedded, width);
  decoder.write(embedded, [&](const Scope& layer, Value x) {
    Value y = layer.linear({{"per_layer_input_gate", width}}, x, {.activation = decoder.activation});
    y = layer.map({.in = y, .factor = inputs, .factor_column = layer.layer() * width});
    y = layer.linear({{"per_layer_projection", network.hidden_size}}, y);
    return layer.norm(
        {.in = y,
         .weight = decoder.norm_weight(layer / "post_per_layer_input_norm", network.hidden_size),
         .epsilon = decoder.epsilon,
         .residual = x,
         .scale = scalars[layer.layer()]});
  });
}

// GGUF stops a full layer's pairs from turning by dividing their frequencies by 1e30.
Json read_full_rope(GgufImport& file, int head_dim) {
  const auto stored = file.tensors.extract("rope_freqs.weight");
  const auto divisors = stored ? stored.mapped().to_floats() : std::vector<float>();
  const auto still = std::ranges::find_if(divisors, [](float it) { return it != 1; });
  if (std::ssize(divisors) != head_dim / 2 ||
      !std::all_of(still, divisors.end(), [](float it) { return it > 1e20F; }))
    file.metadata.refuse("tensor rope_freqs.weight", "must have a 1 for each pair that turns, and then 1e30");
  return {{"rope_type", "proportional"},
          {"rope_theta", file.config["rope_theta"]},
          {"partial_rotary_factor", rotary_share(2 * int(still - divisors.begin()), head_dim)}};
}

void read_gemma4_settings(GgufImport& file) {
  Json& config = file.config;
  read_decoder_gguf(file);
  read_window_pattern(file, kGemma4Period);
  if (config.contains("rope_scaling")) file.refuse("rope.scaling", "is not supported");
  const int wide = config["head_dim"], narrow = file.get<int>("attention.key_length_swa");
  for (const char* name : {"attention.value_length_swa", "rope.dimension_count_swa"})
    file.expect(name, narrow);
  config["rope_parameters"] = {
      {"full_attention", read_full_rope(file, wide)},
      {"sliding_attention",
       {{"rope_type", "default"}, {"rope_theta", file.get<float>("rope.freq_base_swa", 1e4)}}}};
  config.erase("rope_theta");

  const auto kv_heads = file.by_layer<int>("attention.head_count_kv"),
             widths = file.by_layer<int>("feed_forward_length");
  config.update({{"head_dim", narrow},
                 {"num_key_value_heads", kv_heads.front()},
                 {"per_layer_config", Json::object()},
                 {"intermediate_size", widths.front()},
                 {"use_double_wide_mlp", widths.back() != widths.front()},
                 {"num_kv_shared_layers", file.get<int>("attention.shared_kv_layers", 0)},
                 {"hidden_size_per_layer_input", file.get<int>("embedding_length_per_layer_input", 0)},
                 {"vocab_size_per_layer_input", config["vocab_size"]}});
  for (size_t layer = 0; layer < kv_heads.size(); ++layer) {
    const bool full = config["layer_types"][layer] == "full_attention";
    if (full || kv_heads[layer] != kv_heads.front())
      config["per_layer_config"][std::to_string(layer)] = {{"head_dim", full ? wide : narrow},
                                                           {"num_key_value_heads", kv_heads[layer]}};
    if (full && file.has(formatted("blk.{}.attn_k.weight", layer)) &&
        !file.has(formatted("blk.{}.attn_v.weight", layer)))
      config["attention_k_eq_v"] = true;
  }
  if (file.get<int>("expert_count", 0) > 0) read_gemma4_experts(file);
  if (config["layer_types"].back() != "full_attention")
    file.refuse("attention.sliding_window_pattern", "must end with a full layer");
}

void write_gemma4_settings(GgufExport& file) {
  const Config full = rope_parameters(file.config, kGemma4Full),
               sliding = rope_parameters(file.config, kGemma4Sliding);
  file.require(full, "rope_type", {"proportional"});
  file.require(full, "factor", {1});
  file.require(sliding, "rope_type", {"default"});
  const std::vector<CacheLayer> heads = cache_of_layers(file.network);
  const int shared = std::max(file.config.get<int>("num_kv_shared_layers", 0), 0);
  int narrow = heads.back().head_dim;
  for (int layer = 0; layer < std::ssize(heads); ++layer) {
    const bool doubled =
        layer >= std::ssize(heads) - shared && file.config.get<bool>("use_double_wide_mlp", false);
    file.setting("feed_forward_length")
        .push_back(file.config.get<int>("intermediate_size") * (doubled ? 2 : 1));
    file.setting("attention.head_count_kv").push_back(heads[layer].kv_heads);
    if (heads[layer].window > 0) narrow = heads[layer].head_dim;
  }
  file.setting("attention.key_length") = heads.back().head_dim;
  write_decoder_gguf(file, kGemma4Full);
  for (const char* name :
       {"attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"})
    file.setting(name) = narrow;
  file.setting("rope.freq_base_swa") = sliding.get<float>("rope_theta");
  file.setting("attention.sliding_window") = file.config.get<int>("sliding_window");
  file.setting("attention.sliding_window_pattern") = sliding_layers(file.network);
  file.setting("attention.shared_kv_layers") = shared;
  if (file.config.get<bool>("enable_moe_block", false)) write_gemma4_experts(file);
  file.setting("final_logit_softcapping") =
      file.config.get<float>("final_logit_softcapping", 0);  // or llama.cpp caps
  file.setting("embedding_length_per_layer_input") = file.config.get<int>("hidden_size_per_layer_input", 0);
  if (file.setting("embedding_length_per_layer_input") != 0)
    file.require("vocab_size_per_layer_input", {file.network.vocab_size});
}

GgufForm gemma4_gguf() {
  GgufForm form = gemma_gguf("gemma4", "Gemma4ForCausalLM", kPlain);
  form.leave_out({"feed_forward_length", "attention.head_count_kv"});
  form.settings.push_back({"final_logit_softcapping", "final_logit_softcapping", kOptionalReal});
  form.name_tensors({{"per_layer_token_embd", "model.embed_tokens_per_layer"},
                     {"per_layer_model_proj", "model.per_layer_model_projection"},
                     {"per_layer_proj_norm", "model.per_layer_projection_norm"},
                     {"blk.#.inp_gate", "model.layers.#.per_layer_input_gate"},
                     {"blk.#.proj", "model.layers.#.per_layer_projection"},
                     {"blk.#.post_norm", "model.layers.#.post_per_layer_input_norm"},
                     {"blk.#.layer_output_scale", "model.layers.#.layer_scalar", kOther, kBare},
                     {"rope_freqs", "rope_freqs"}});
  form.end_tokens = {"<eos>", "<turn|>", "<|tool_response>"};
  form.read = read_gemma4_settings;
  form.write = write_gemma4_settings;
  return form;
}

std::string defaults(std::string_view own) {
  return formatted(
      R"({{"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
      "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "rms_norm_eps": 1e-6,
      "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, {},
      "rope_parameters": {{"sliding_attention": {{}},
          "full_attention": {{"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}}}}})",
      own);
}

}  // namespace

Family gemma4() {
  return {.model_types = {"gemma4_text"},
          .write = write_gemma4,
          .defaults = defaults(R"("max_position_embeddings": 131072, "sliding_window": 512,
              "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144)"),
          .gguf = gemma4_gguf(),
          .wrapper = "gemma4",
          .other_keys = {{"moe_intermediate_size", "expert_intermediate_size"}}};
}

Family gemma4_unified() {
  return {.model_types = {"gemma4_unified_text"},
          .write = write_gemma4,
          .defaults = defaults(R"("max_position_embeddings": 262144, "sliding_window": 1024)"),
          .gguf = gemma4_gguf(),
          .wrapper = "gemma4_unified"};
}

}  // namespace plancha::models

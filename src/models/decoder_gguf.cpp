#include <algorithm>
#include <cmath>

#include "base/strings.h"
#include "models/decoder.h"
#include "models/gguf.h"

namespace plancha::models {
namespace {

constexpr std::array<KeyPair, 6> kRopeKeys = {
    {{"rope.scaling.factor", "factor"},
     {"rope.scaling.original_context_length", "original_max_position_embeddings"},
     {"rope.scaling.yarn_attn_factor", "attention_factor"},
     {"rope.scaling.yarn_beta_fast", "beta_fast"},
     {"rope.scaling.yarn_beta_slow", "beta_slow"},
     {"rope.scaling.yarn_truncate", "truncate"}}};

constexpr std::array<KeyPair, 2> kLongRopeTensors = {
    {{"rope_factors_short.weight", "short_factor"}, {"rope_factors_long.weight", "long_factor"}}};

void read_rope(GgufImport& file) {
  file.config["rope_theta"] = file.get<float>("rope.freq_base", 10000);
  Json scaling = Json::object();
  if (const auto factor = file.find("rope.scale_linear")) scaling["factor"] = factor->as<float>();
  for (const auto& [gguf, hugging_face] : kRopeKeys)
    if (const auto value = file.find(gguf)) scaling[hugging_face] = value->json();
  scaling["rope_type"] = file.get<std::string>("rope.scaling.type", "linear");
  if (scaling["rope_type"] == "none" || scaling.value("factor", Json(0)) == 0)
    scaling["rope_type"] = "default";
  if (const auto under = file.get<float>("rope.scaling.yarn_log_multiplier", 0); under != 0)
    scaling.update({{"mscale", 1.0}, {"mscale_all_dim", under}});
  const auto gain = file.get<float>("rope.scaling.attn_factor", 1);
  if (file.has(kLongRopeTensors[0].first) || file.has(kLongRopeTensors[1].first)) {
    file.expect("rope.scaling.factor", 1);
    scaling.update({{"rope_type", "longrope"}, {"attention_factor", gain}});
    for (const auto& [tensor, key] : kLongRopeTensors)
      if (const auto factors = file.tensors.extract(std::string(tensor)))
        scaling[key] = factors.mapped().to_floats();
  } else if (gain != 1) {
    scaling[kRopeGain] = gain;
  }
  if (file.get<float>("rope.scaling.yarn_ext_factor", -1) >= 0)
    file.expect("rope.scaling.yarn_ext_factor", scaling["rope_type"] == "yarn" ? 1 : 0);
  if (scaling["rope_type"] != "default" || scaling.contains(kRopeGain)) file.config["rope_scaling"] = scaling;
}

void write_rope(GgufExport& file, const RopeOptions& options) {
  const Config rope = rope_parameters(file.config, options);
  const Rope table(file.config, file.setting("attention.key_length"),
                   file.config.get<int>("max_position_embeddings"), options);
  const auto type = rope.get<std::string>("rope_type");
  const std::string_view architecture = file.form.architecture;
  file.setting("rope.freq_base") = rope.get<float>("rope_theta");
  file.setting("rope.dimension_count") = table.rotated();
  if (rope.has(kRopeGain)) file.setting("rope.scaling.attn_factor") = rope.get<float>(kRopeGain);
  if ((type == "llama3" || type == "proportional") && name_for_gguf(file.form, "rope_freqs.weight")) {
    std::vector<float> divisors = table.divisors();
    for (float& divisor : divisors) divisor = std::min(divisor, 1e30F);  // for a pair that does not turn
    file.tensors["rope_freqs.weight"] = make_tensor("rope_freqs.weight", {std::ssize(divisors)}, divisors);
    return;
  }
  if (type == "longrope" && name_for_gguf(file.form, kLongRopeTensors[0].first)) {
    file.setting("rope.scaling.attn_factor") = table.magnitude();
    file.setting("rope.scaling.original_context_length") = table.switch_length();
    for (const auto& [tensor, key] : kLongRopeTensors)
      file.tensors[std::string(tensor)] =
          make_tensor(std::string(tensor), {table.rotated() / 2}, rope.get<std::vector<float>>(key));
    return;
  }
  file.require(rope, "rope_type", {"default", "linear", "yarn"});
  if (type == "default") return;
  file.setting("rope.scaling.type") = type;
  for (const auto& [gguf, hugging_face] : kRopeKeys)
    if (rope.has(hugging_face)) file.setting(gguf) = file.typed(rope, hugging_face);
  if (!rope.has("factor")) rope.refuse("factor", "is missing, and GGUF needs it", ErrorKind::kUnsupported);
  if (architecture == "mistral3" && rope.get<float>("mscale", 0) == 1) {
    file.setting("rope.scaling.yarn_log_multiplier") = rope.get<float>("mscale_all_dim", 0);
  } else {
    for (const char* key : {"mscale", "mscale_all_dim"}) file.require(rope, key, {});
  }
}

}  // namespace

void read_decoder_gguf(GgufImport& file) {
  Json& config = file.config;
  const int heads = config["num_attention_heads"];
  config.emplace("head_dim", config["hidden_size"].get<int>() / heads);
  config.emplace("num_key_value_heads", heads);
  if (std::ranges::any_of(file.tensors,
                          [](const auto& it) { return it.first.ends_with(".attn_output.bias"); }))
    config["attention_bias"] = true;
  if (file.has("blk.0.ffn_up.bias")) config["mlp_bias"] = true;
  file.expect("attention.value_length", config["head_dim"]);
  if (!config.contains("partial_rotary_factor")) file.expect("rope.dimension_count", config["head_dim"]);
  if (!file.get<bool>("attention.causal", true)) config["is_causal"] = false;
  read_rope(file);
}

void write_decoder_gguf(GgufExport& file, const RopeOptions& rope) {
  // GGUF has no key for the activation: each architecture has its family's usual one.
  const Json usual = Json::parse(family_of(file.config).defaults);
  const char* key = usual.contains("hidden_activation") ? "hidden_activation" : "hidden_act";
  file.require(key, {usual.value(key, "silu")});
  file.require("use_sliding_window", {false});
  if (file.setting("attention.key_length").is_null())
    file.setting("attention.key_length") = file.network.program.cache_layers.front().head_dim;
  file.setting("attention.value_length") = file.setting("attention.key_length").get<int>();
  if (file.network.encoder) file.setting("attention.causal") = false;
  write_rope(file, rope);
}

void read_rotary_share(GgufImport& file) {
  Json& config = file.config;
  const int head_dim =
      config.value("head_dim", config["hidden_size"].get<int>() / config["num_attention_heads"].get<int>());
  config["partial_rotary_factor"] =
      rotary_share(file.get<int>("rope.dimension_count", head_dim), std::max(head_dim, 1));
}

void read_rope_sections(GgufImport& file) {
  auto sections = file.get<std::vector<int>>("rope.dimension_sections", std::vector<int>());
  if (sections.empty()) return;
  sections.resize(3);
  file.config["rope_scaling"]["mrope_section"] = sections;
}

void write_rope_sections(GgufExport& file, const std::vector<int>& usual) {
  auto sections = rope_parameters(file.config).get<std::vector<int>>("mrope_section", usual);
  sections.resize(4);
  file.setting("rope.dimension_sections") = sections;
}

void divide_qkv(GgufImport& file, int layer, int64_t query_heads) {
  const int64_t head_dim = file.config["head_dim"], kv_heads = file.config["num_key_value_heads"];
  file.divide(formatted("blk.{}.", layer), "attn_qkv",
              {{"attn_q", query_heads * head_dim}, {"attn_k", kv_heads * head_dim}}, "attn_v");
}

void read_window(GgufImport& file) {
  const int window = file.get<int>("attention.sliding_window", 0);
  file.config["sliding_window"] = window == 0 ? Json() : Json(window);
}

void write_window(GgufExport& file) {
  const std::vector<CacheLayer> layers = cache_of_layers(file.network);
  const int window = layers.front().window;
  if (std::ranges::count(layers, window, &CacheLayer::window) != std::ssize(layers))
    file.require("layer_types", {});
  if (window > 0) file.setting("attention.sliding_window") = window;
}

void read_window_pattern(GgufImport& file, int period) {
  constexpr std::string_view kKey = "attention.sliding_window_pattern";
  const size_t layers = std::min(file.config["num_hidden_layers"].get<int>(), kMostLayers);
  std::vector<bool> slides;
  if (const auto pattern = file.find(kKey); pattern && pattern->json().is_array()) {
    slides = file.by_layer<bool>(kKey);
  } else {
    period = file.get<int>(kKey, period);
    for (size_t layer = 1; layer <= layers; ++layer) slides.push_back(period <= 0 || layer % period != 0);
  }
  const int window = file.get<int>("attention.sliding_window", file.config.value("sliding_window", 0));
  if (window != 0) file.config["sliding_window"] = window;
  for (const bool sliding : slides)
    file.config["layer_types"].push_back(sliding && window != 0 ? "sliding_attention" : "full_attention");
}

std::vector<CacheLayer> cache_of_layers(const Network& network) {
  std::vector<CacheLayer> layers;
  for (const Op& op : network.program.plans.front().ops)
    if (const auto* attention = std::get_if<Attention>(&op))
      layers.emplace_back(network.program.cache_layers[attention->cache_layer]).window += attention->radius;
  return layers;
}

std::vector<bool> sliding_layers(const Network& network) {
  std::vector<bool> slides;
  for (const CacheLayer& layer : cache_of_layers(network)) slides.push_back(layer.window > 0);
  return slides;
}

double rotary_share(int part, int whole) {
  const double share = double(part) / whole;
  return share * whole < part ? std::nextafter(share, 2.0) : share;
}

void name_post_norms(GgufForm& form, GgufTensorName::Layout layout) {
  form.name_tensors({{"blk.#.attn_norm", "model.layers.#.input_layernorm", kOther, layout},
                     {"blk.#.post_attention_norm", "model.layers.#.post_attention_layernorm", kOther, layout},
                     {"blk.#.ffn_norm", "model.layers.#.pre_feedforward_layernorm", kOther, layout},
                     {"blk.#.post_ffw_norm", "model.layers.#.post_feedforward_layernorm", kOther, layout}});
}

GgufForm decoder_gguf(std::string_view architecture, std::string_view model_class,
                      GgufTensorName::Layout rows) {
  std::vector<GgufSetting> settings = usual_settings();
  settings.insert(settings.end(), {{"attention.head_count_kv", "num_key_value_heads", kOptionalSize},
                                   {"attention.key_length", "head_dim", kOptionalSize},
                                   {"attention.layer_norm_rms_epsilon", "rms_norm_eps", kReal}});
  return {.architecture = architecture,
          .model_class = model_class,
          .prefix = "model.",
          .settings = settings,
          .tensors = {{"token_embd", "model.embed_tokens", kEmbedding},
                      {"blk.#.attn_norm", "model.layers.#.input_layernorm"},
                      {"blk.#.attn_q", "model.layers.#.self_attn.q_proj", kOther, rows},
                      {"blk.#.attn_k", "model.layers.#.self_attn.k_proj", kOther, rows},
                      {"blk.#.attn_v", "model.layers.#.self_attn.v_proj", kValue},
                      {"blk.#.attn_q_norm", "model.layers.#.self_attn.q_norm"},
                      {"blk.#.attn_k_norm", "model.layers.#.self_attn.k_norm"},
                      {"blk.#.attn_output", "model.layers.#.self_attn.o_proj"},
                      {"blk.#.ffn_norm", "model.layers.#.post_attention_layernorm"},
                      {"blk.#.ffn_gate", "model.layers.#.mlp.gate_proj"},
                      {"blk.#.ffn_up", "model.layers.#.mlp.up_proj"},
                      {"blk.#.ffn_down", "model.layers.#.mlp.down_proj", kDown},
                      {"output_norm", "model.norm"},
                      {"output", "lm_head", kHead},
                      {"cls.output", "score", kOther, kTable}},
          .read = read_decoder_gguf,
          .write = [](GgufExport& file) { write_decoder_gguf(file); }};
}

}  // namespace plancha::models

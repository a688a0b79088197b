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
  if (const auto gain = file.get<float>("rope.scaling.attn_factor", 1); gain != 1) scaling[kRopeGain] = gain;
  if (file.get<float>("rope.scaling.yarn_ext_factor", -1) >= 0)
    file.expect("rope.scaling.yarn_ext_factor", scaling["rope_type"] == "yarn" ? 1 : 0);
  if (scaling["rope_type"] != "default" || scaling.contains(kRopeGain)) file.config["rope_scaling"] = scaling;
}

void write_rope(GgufExport& file) {
  const Config rope = rope_parameters(file.config);
  file.setting("rope.freq_base") = rope.get<float>("rope_theta");
  file.require(rope, "rope_type", {"default", "linear", "yarn", "llama3"});
  const auto type = rope.get<std::string>("rope_type");
  if (rope.has(kRopeGain)) file.setting("rope.scaling.attn_factor") = rope.get<float>(kRopeGain);
  if (type == "llama3") {
    file.require(file.config, "model_type", {"llama", "mistral"}, "whose llama3 RoPE");
    const std::vector<float> divisors = file.network.ropes.front().divisors();
    file.tensors["rope_freqs.weight"] = make_tensor("rope_freqs.weight", {std::ssize(divisors)}, divisors);
  }
  if (type != "linear" && type != "yarn") return;
  for (const char* key : {"mscale", "mscale_all_dim"}) file.require(rope, key, {});
  file.setting("rope.scaling.type") = type;
  for (const auto& [gguf, hugging_face] : kRopeKeys)
    if (rope.has(hugging_face)) file.setting(gguf) = file.typed(rope, hugging_face);
}

}  // namespace

void read_decoder_gguf(GgufImport& file) {
  Json& config = file.config;
  const int heads = config["num_attention_heads"];
  config.emplace("head_dim", config["hidden_size"].get<int>() / heads);
  config.emplace("num_key_value_heads", heads);
  if (file.has("blk.0.attn_output.bias") && file.has("blk.0.attn_q.bias")) config["attention_bias"] = true;
  if (file.has("blk.0.ffn_up.bias")) config["mlp_bias"] = true;
  for (const char* width : {"attention.value_length", "rope.dimension_count"})
    file.expect(width, config["head_dim"]);
  file.expect("attention.causal", true);
  read_rope(file);
}

void write_decoder_gguf(GgufExport& file) {
  file.require("hidden_act", {"silu"});
  file.require("use_sliding_window", {false});
  for (const char* width : {"attention.key_length", "attention.value_length", "rope.dimension_count"})
    file.setting(width) = file.network.program.cache_layers.front().head_dim;
  write_rope(file);
}

GgufForm decoder_gguf(std::string_view architecture, std::string_view model_class,
                      GgufTensorName::Layout rows) {
  return {.architecture = architecture,
          .model_class = model_class,
          .prefix = "model.",
          .settings = {{"context_length", "max_position_embeddings"},
                       {"embedding_length", "hidden_size"},
                       {"block_count", "num_hidden_layers"},
                       {"feed_forward_length", "intermediate_size"},
                       {"attention.head_count", "num_attention_heads"},
                       {"attention.head_count_kv", "num_key_value_heads", kOptionalSize},
                       {"attention.key_length", "head_dim", kOptionalSize},
                       {"attention.layer_norm_rms_epsilon", "rms_norm_eps", kReal}},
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
                      {"cls.output", "score", kOther, kTable},
                      {"rope_freqs", "rope_freqs"}},
          .read = read_decoder_gguf,
          .write = write_decoder_gguf};
}

}  // namespace plancha::models

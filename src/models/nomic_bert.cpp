// nomic-bert: BERT with rotary positions, a gated MLP and no biases. Its publisher's files name their tensors
// and settings in one way, and transformers in another.
#include <algorithm>

#include "models/bert.h"

namespace plancha::models {
namespace {

// A file may mix the two, as transformers renames each part alone.
BertNames nomic_names(Builder& builder) {
  const std::string_view prefix = builder.root().has("bert") ? "bert" : "nomic_bert";
  const auto pick = [](const Scope& scope, std::string_view published, std::string_view own) {
    return scope.has(published) ? published : own;
  };
  const Scope model = builder.base(prefix);
  const std::string_view stack = pick(model, "encoder.layers", "layers");
  const Scope layer = model / stack / "0";
  return {.prefix = prefix,
          .embedding_norm = pick(model, "emb_ln", "embeddings.LayerNorm"),
          .stack = stack,
          .query = pick(layer, "attn.Wqkv", "self_attn.q_proj"),
          .key = layer.has("attn.Wqkv") ? "" : "self_attn.k_proj",
          .value = "self_attn.v_proj",
          .attention_out = pick(layer, "attn.out_proj", "self_attn.o_proj"),
          .attention_norm = pick(layer, "norm1", "post_attention_layernorm"),
          .gate = pick(layer, "mlp.fc12", "mlp.gate_proj"),
          .up = pick(layer, "mlp.fc11", "mlp.up_proj"),
          .down = pick(layer, "mlp.fc2", "mlp.down_proj"),
          .norm = pick(layer, "norm2", "post_mlp_layernorm"),
          .lm_norm = "cls.predictions.transform.layer_norm"};
}

void write_nomic_bert(Blueprint& blueprint) {
  const Config& config = blueprint.config;
  Network& network = blueprint.network;
  for (const char* key : {"causal", "prenorm", "parallel_block", "use_rms_norm", "qkv_proj_bias",
                          "mlp_fc1_bias", "mlp_fc2_bias", "rotary_emb_interleaved"})
    blueprint.refuse_if(config.get<bool>(key, false), key);
  for (const char* key : {"moe_every_n_layers", "rotary_emb_scale_base"})
    blueprint.refuse_if(config.get<float>(key, 0) != 0, key);
  blueprint.refuse_if(config.get<float>("rotary_emb_fraction", 1) != 1, "rotary_emb_fraction");
  const auto gating = config.get<std::string>("activation_function", "swiglu");
  blueprint.refuse_if(gating != "swiglu" && gating != "geglu", "activation_function");

  Bert bert(blueprint, nomic_names(blueprint.builder), gating == "swiglu" ? "silu" : "gelu");
  bert.biases = false;
  bert.head_dim =
      config.has("head_dim") ? blueprint.size("head_dim") : blueprint.even_head_dim("num_attention_heads");
  Json rotary = config.json();
  if (config.has("rotary_scaling_factor") && !config.has("rope_parameters"))
    rotary["rope_scaling"] = {{"rope_type", "dynamic"},
                              {"factor", blueprint.factor("rotary_scaling_factor", 1)}};
  network.ropes.emplace_back(Config(rotary, config.file()), bert.head_dim, network.context,
                             RopeOptions{.theta = 1000});
  // The published models are used at four times the length that they were trained at.
  network.context = std::max(network.ropes[0].context(), blueprint.size("n_positions", 1));
  network.position_rows = 0;
  bert.attention.rotary = 0;
  blueprint.builder.allow_unused({"inv_freq"});
  bert.write();
}

void write_nomic_settings(GgufExport& file) {
  file.rename_tensors({{"nomic_bert.", ""},
                       {"bert.", ""},
                       {"layers.", "encoder.layers."},
                       {"embeddings.LayerNorm.", "emb_ln."}});
  file.require("hidden_act", {"silu"});
  if (!file.config.has("hidden_act")) file.require("activation_function", {"swiglu"});
  if (!file.config.has("rope_parameters")) file.require("rotary_scaling_factor", {});
  const Config rope = rope_parameters(file.config, {.theta = 1000});
  file.require(rope, "rope_type", {"default"});
  file.setting("rope.freq_base") = rope.get<float>("rope_theta");
  file.setting("context_length") = file.network.context;
  file.setting("attention.causal") = false;
  file.metadata["tokenizer.ggml.token_type_count"] = file.network.token_types;
}

GgufForm nomic_gguf() {
  GgufForm form = bert_gguf("nomic-bert", "NomicBertModel");
  std::erase_if(form.tensors, [](const GgufTensorName& name) { return name.gguf.starts_with("blk."); });
  form.name_tensors({{"token_embd_norm", "emb_ln"}});
  // A file is read by the first of two entries.
  form.tensors.insert(form.tensors.end(),
                      {{"blk.#.attn_qkv", "encoder.layers.#.attn.Wqkv"},
                       {"blk.#.attn_q", "encoder.layers.#.self_attn.q_proj"},
                       {"blk.#.attn_k", "encoder.layers.#.self_attn.k_proj"},
                       {"blk.#.attn_v", "encoder.layers.#.self_attn.v_proj", kValue},
                       {"blk.#.attn_output", "encoder.layers.#.attn.out_proj"},
                       {"blk.#.attn_output", "encoder.layers.#.self_attn.o_proj"},
                       {"blk.#.attn_output_norm", "encoder.layers.#.norm1"},
                       {"blk.#.attn_output_norm", "encoder.layers.#.post_attention_layernorm"},
                       {"blk.#.ffn_gate", "encoder.layers.#.mlp.fc12"},
                       {"blk.#.ffn_gate", "encoder.layers.#.mlp.gate_proj"},
                       {"blk.#.ffn_up", "encoder.layers.#.mlp.fc11"},
                       {"blk.#.ffn_up", "encoder.layers.#.mlp.up_proj"},
                       {"blk.#.ffn_down", "encoder.layers.#.mlp.fc2", kDown},
                       {"blk.#.ffn_down", "encoder.layers.#.mlp.down_proj", kDown},
                       {"blk.#.layer_output_norm", "encoder.layers.#.norm2"},
                       {"blk.#.layer_output_norm", "encoder.layers.#.post_mlp_layernorm"}});
  form.settings.push_back({"attention.key_length", "head_dim", kOptionalSize});
  form.read = [](GgufImport& file) {
    file.expect("attention.causal", false);
    file.config["rope_theta"] = file.get<float>("rope.freq_base", 1000);
    if (file.has("token_types.weight"))
      file.config["type_vocab_size"] = file.tensors.at("token_types.weight").rows();
  };
  form.write = write_nomic_settings;
  return under_prefix("nomic_bert.", form);
}

}  // namespace

Family nomic_bert() {
  return {.model_types = {"nomic_bert"},
          .write = write_nomic_bert,
          .usual_task = Task::kFeatureExtraction,
          .defaults =
              R"({"vocab_size": 30528, "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
              "intermediate_size": 3072, "max_position_embeddings": 2048, "layer_norm_eps": 1e-12})",
          .gguf = nomic_gguf(),
          .other_keys = {{"hidden_size", "n_embd"},
                         {"num_hidden_layers", "n_layer"},
                         {"num_attention_heads", "n_head"},
                         {"intermediate_size", "n_inner"},
                         {"max_position_embeddings", "max_trained_positions"},
                         {"layer_norm_eps", "layer_norm_epsilon"},
                         {"rope_theta", "rotary_emb_base"}}};
}

}  // namespace plancha::models

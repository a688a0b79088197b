// Granite 3 with or without experts, and the Granite 4 models that have only attention layers: Llama with
// four multipliers.
#include <cmath>

#include "checkpoint/views.h"
#include "models/gguf.h"
#include "models/mixture.h"

namespace plancha::models {
namespace {

constexpr MixtureForm kGraniteMixture{.experts = "block_sparse_moe.experts",
                                      .router = "block_sparse_moe.router"};

void write_scaled(Blueprint& blueprint, Decoder& decoder) {
  decoder.qkv_bias = decoder.out_bias = blueprint.config.get<bool>("attention_bias", false);
  decoder.embedding_scale = blueprint.factor("embedding_multiplier", 1);
  decoder.residual_scale = blueprint.factor("residual_multiplier", 1);
  decoder.attention_scale = blueprint.factor("attention_multiplier", 1);
  decoder.logit_scale = 1 / blueprint.factor("logits_scaling", 1);
  decoder.write();
}

void write_third(Blueprint& blueprint) {
  Decoder decoder(blueprint);
  decoder.mlp_bias = blueprint.config.get<bool>("mlp_bias", false);
  if (blueprint.config.get<std::string>("model_type") == "granitemoe")
    Mixture(blueprint, kGraniteMixture).use(decoder);
  decoder.rotate_all();
  write_scaled(blueprint, decoder);
}

void write_fourth(Blueprint& blueprint) {
  const Config& config = blueprint.config;
  for (const std::string& kind : config.get<std::vector<std::string>>("layer_types", {"mamba"}))
    if (kind != "attention" && kind != "full_attention")
      config.refuse("layer_types", "has Mamba layers, which are not supported", ErrorKind::kUnsupported);
  blueprint.refuse_if(config.get<int>("num_local_experts", 0) != 0, "num_local_experts");
  Decoder decoder(blueprint);
  blueprint.network.context = blueprint.size("max_position_embeddings");
  if (config.get<std::string>("position_embedding_type", "") == "rope") decoder.rotate_all();
  const int hidden = blueprint.network.hidden_size, width = blueprint.size("shared_intermediate_size");
  for (int layer = 0; layer < blueprint.network.layers; ++layer) {
    decoder.layers[layer].intermediate = width;
    decoder.divide(layer, "shared_mlp.output_linear.weight", {hidden, width},
                   {{"mlp.down_proj.weight", 0, hidden}});
  }
  decoder.divide_gate_and_up("shared_mlp.input_linear.weight");
  write_scaled(blueprint, decoder);
}

GgufForm granite_gguf() {
  GgufForm form = decoder_gguf("granite", "GraniteForCausalLM", kInterleaved);
  form.settings.insert(form.settings.end(), {{"embedding_scale", "embedding_multiplier", kOptionalReal},
                                             {"residual_scale", "residual_multiplier", kOptionalReal},
                                             {"attention.scale", "attention_multiplier", kOptionalReal},
                                             {"logit_scale", "logits_scaling", kReal}});
  form.read = [](GgufImport& file) {
    read_decoder_gguf(file);
    if (Json& scale = file.config["attention_multiplier"]; scale.is_null())
      scale = 1 / std::sqrt(file.config["head_dim"].get<double>());
    file.expect("rope.scaling.finetuned", true);  // here it means that there is RoPE
    file.ignore({"ssm.", "deepstack_mapping"});   // of Mamba layers that Granite 4 may lack, and of images
  };
  return form;
}

// It is stored as Granite 3.
GgufForm fourth_gguf_form() {
  GgufForm form = granite_gguf();
  form.name_tensors({{"blk.#.ffn_down", "model.layers.#.shared_mlp.output_linear", kDown}});
  form.write = [](GgufExport& file) {
    if (file.network.ropes.empty())
      file.config.refuse("position_embedding_type", "is not 'rope', which GGUF cannot record",
                         ErrorKind::kUnsupported);
    write_decoder_gguf(file);
    const int width = file.setting("feed_forward_length") = file.config.get<int>("shared_intermediate_size");
    for (const auto& [name, both] : Tensors(file.tensors)) {
      const size_t at = name.find("shared_mlp.input_linear.");
      if (at == name.npos) continue;
      file.tensors.erase(name);
      file.tensors[name.substr(0, at) + "mlp.gate_proj.weight"] = slice_rows(both, 0, width);
      file.tensors[name.substr(0, at) + "mlp.up_proj.weight"] = slice_rows(both, width, width);
    }
  };
  return form;
}

GgufForm granite_moe_gguf() {
  GgufForm form = granite_gguf();
  form.architecture = "granitemoe";
  form.model_class = "GraniteMoeForCausalLM";
  form.read = [dense = form.read](GgufImport& file) {
    dense(file);
    read_mixture(file, kGraniteMixture);
  };
  form.write = [](GgufExport& file) {
    write_decoder_gguf(file);
    write_mixture(file, kGraniteMixture);
  };
  return form;
}

// Each reads only the keys that it has a use for.
constexpr const char* kGraniteDefaults =
    R"({"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "logits_scaling": 1,
    "attention_multiplier": 1, "num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024})";

}  // namespace

Family granite() {
  return {
      .model_types = {"granite"}, .write = write_third, .defaults = kGraniteDefaults, .gguf = granite_gguf()};
}

Family granite4() {
  return {.model_types = {"granitemoehybrid"},
          .write = write_fourth,
          .defaults = kGraniteDefaults,
          .gguf = fourth_gguf_form()};
}

Family granite_moe() {
  return {.model_types = {"granitemoe"},
          .write = write_third,
          .defaults = kGraniteDefaults,
          .gguf = granite_moe_gguf(),
          .older_names = {{"input_linear.weight", "experts.gate_up_proj"},
                          {"output_linear.weight", "experts.down_proj"},
                          {"router.layer.", "router."}}};
}

}  // namespace plancha::models

#include "models/gemma4_experts.h"

#include <cmath>

#include "models/gguf.h"
#include "models/mixture.h"

namespace plancha::models {
namespace {

constexpr MixtureForm kGemma4Mixture{"num_experts", "moe_intermediate_size", "top_k_experts", "experts",
                                     "router.proj"};

Value gemma4_expert_block(const Decoder& decoder, const Mixture& mixture, const Scope& layer, Value x) {
  const Decoder::Layer& shape = decoder.layers[layer.layer()];
  const int hidden = layer.width(x);
  const auto norm = [&](std::string_view name, Value in, std::optional<Value> addend = {}, float scale = 1) {
    return layer.norm({.in = in,
                       .weight = decoder.norm_weight(layer / name, hidden),
                       .epsilon = decoder.epsilon,
                       .residual = addend,
                       .scale = scale});
  };
  const Tensor router_norm =
      adjusted(layer.tensor("router.scale", {hidden}), 0, 1 / std::sqrt(float(hidden)));
  Route choice = mixture.route(layer, layer.rms_norm(layer.add(router_norm), x, decoder.epsilon));
  choice.expert_scales = layer.weight("router.per_expert_scale", {mixture.count});
  const Value route = layer.route(choice);

  Value dense = decoder.mlp(layer / "mlp", shape.intermediate, norm("pre_feedforward_layernorm", x));
  dense = norm("post_feedforward_layernorm_1", dense);
  const Value sparse =
      layer.experts(mixture.experts(decoder, layer, norm("pre_feedforward_layernorm_2", x), route));
  return norm("post_feedforward_layernorm", norm("post_feedforward_layernorm_2", sparse, dense), x,
              shape.scale);
}

// These go before the mixture's names, as its router's would match the first too.
void name_gemma4_experts(GgufForm& form) {
  form.name_tensors({{"blk.#.ffn_gate_inp.scale", "model.layers.#.router.scale", kOther, kWhole},
                     {"blk.#.ffn_down_exps.scale", "model.layers.#.router.per_expert_scale", kOther, kWhole},
                     {"blk.#.pre_ffw_norm_2", "model.layers.#.pre_feedforward_layernorm_2"},
                     {"blk.#.post_ffw_norm_1", "model.layers.#.post_feedforward_layernorm_1"},
                     {"blk.#.post_ffw_norm_2", "model.layers.#.post_feedforward_layernorm_2"}});
}

}  // namespace

void use_gemma4_experts(const Blueprint& blueprint, Decoder& decoder) {
  for (Decoder::Layer& layer : decoder.layers) layer.sparse = true;
  decoder.sparse_block = [&decoder, mixture = Mixture(blueprint, kGemma4Mixture)](const Scope& layer,
                                                                                  Value x) {
    return gemma4_expert_block(decoder, mixture, layer, x);
  };
}

void read_gemma4_experts(GgufImport& file) {
  file.config["enable_moe_block"] = true;
  name_gemma4_experts(file.form);
  read_mixture(file, kGemma4Mixture);
  // NVFP4's scales have these multiplied in, and are by now a part of the weights.
  for (const auto& [name, down] : Tensors(file.tensors)) {
    if (!name.ends_with("ffn_down_exps.weight") || down.shape.size() != 3 || down.shape[0] > kMaxExperts)
      continue;
    const std::string scale = name.substr(0, name.rfind('.')) + ".scale";
    if (file.metadata.get<int>("general.file_type", 0) == info(Format::kNVFP4).gguf_file_type)
      file.tensors.emplace(scale, make_tensor(scale, {down.shape[0]}, std::vector<float>(down.shape[0], 1)));
  }
}

void write_gemma4_experts(GgufExport& file) {
  name_gemma4_experts(file.form);
  write_mixture(file, kGemma4Mixture);
}

}  // namespace plancha::models

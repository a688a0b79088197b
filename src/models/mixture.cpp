#include "models/mixture.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/stacks.h"
#include "models/gguf.h"

namespace plancha::models {
namespace {

// A stack here is [experts, outputs, inputs], and a bias is a stack with one input.

Tensor in_shape(const Tensor& bias, const std::vector<int64_t>& shape) {
  return make_tensor(bias.name, shape, bias.to_floats());
}

Tensor bias_as_stack(const Tensor& bias) { return in_shape(bias, {bias.rows(), bias.columns(), 1}); }
Tensor stack_as_bias(const Tensor& stack) { return in_shape(stack, {stack.shape[0], stack.shape[1]}); }

// From the way that transformers holds a stack, or back.
Tensor turned(const Tensor& stack, const MixtureForm& form) {
  return form.alternating ? transpose_each(stack) : stack;
}

Tensor join_gate_and_up(const Tensor& gate, const Tensor& up, bool alternating) {
  if (gate.shape.size() != 3 || gate.shape != up.shape)
    fail(ErrorKind::kBadFile, "tensors {} and {} are not stacks of one shape", gate.name, up.name);
  Tensor both = weave({gate, up}, alternating ? gate.rows() : gate.shape[0]);
  both.shape = {gate.shape[0], 2 * gate.shape[1], gate.shape[2]};
  return both;
}

std::vector<Tensor> gate_and_up(const Tensor& both, bool alternating) {
  const int64_t width = both.shape[1] / 2, run = alternating ? 1 : width;
  std::vector<Tensor> parts = unweave(both, {run, run});
  for (Tensor& part : parts) part.shape = {both.shape[0], width, both.shape[2]};
  return parts;
}

// What comes before this ending, in each name that has it.
std::vector<std::string> stems_of(const Tensors& tensors, std::string_view ending) {
  std::vector<std::string> stems;
  for (const auto& [name, tensor] : tensors)
    if (name.ends_with(ending)) stems.push_back(name.substr(0, name.size() - ending.size()));
  return stems;
}

Tensor take_tensor(Tensors& tensors, const std::string& name) {
  const auto node = tensors.extract(name);
  if (!node) fail(ErrorKind::kBadFile, "the tensor {} is missing", name);
  return node.mapped();
}

void put_tensor(Tensors& tensors, const std::string& name, Tensor tensor) {
  tensor.name = name;
  if (!tensors.emplace(name, std::move(tensor)).second)
    fail(ErrorKind::kBadFile, "the tensor {} is there both whole and in parts", name);
}

void name_mixture(GgufForm& gguf, const MixtureForm& form) {
  const std::string layer = "model.layers.#.";
  gguf.name_tensors({{"blk.#.ffn_gate_inp", layer + std::string(form.router), kOther, kTable},
                     {"blk.#.ffn_gate_inp_shexp", layer + "mlp.shared_expert_gate", kOther, kTable}});
  for (const std::string_view part : {"gate", "up", "gate_up", "down"}) {
    const auto role = part == "down" ? kDown : kOther;
    const std::string stack = formatted("{}{}.{}_proj", layer, form.experts, part);
    gguf.name_tensors({{formatted("blk.#.ffn_{}_exps.weight", part), stack, role, kStack},
                       {formatted("blk.#.ffn_{}_exps.bias", part), stack + "_bias", role, kWhole},
                       {formatted("blk.#.ffn_{}_shexp", part),
                        formatted("{}mlp.shared_expert.{}_proj", layer, part), role}});
  }
}

}  // namespace

Mixture::Mixture(const Blueprint& blueprint, const MixtureForm& form)
    : count(blueprint.size(form.count_key)),
      chosen(blueprint.size(form.chosen_key)),
      width(blueprint.size(form.width_key)),
      config_(blueprint.config),
      form_(form) {
  if (chosen > count) config_.refuse(form.chosen_key, formatted("is more than the {} experts", count));
  blueprint.refuse_if(count > kMaxExperts, form.count_key);
  blueprint.refuse_if(chosen > kMaxChosenExperts, form.chosen_key);
}

void Mixture::use(Decoder& decoder, const std::function<bool(int)>& sparse) const {
  for (int layer = 0; layer < std::ssize(decoder.layers); ++layer)
    decoder.layers[layer].sparse = sparse(layer);
  decoder.sparse_block = [mixture = *this, &decoder](const Scope& layer, Value x) {
    return mixture.block(decoder, layer, x);
  };
}

Route Mixture::route(const Scope& layer, Value in) const {
  const Scope router = layer / form_.router;
  const int hidden = layer.width(in);
  Route op{.in = in,
           .router = router.weight("weight", {count, hidden}),
           .chosen = chosen,
           .normalises = normalises};
  if (form_.alternating) op.bias = router.weight("bias", {count});
  if (shared_width > 0)
    op.shared_gate =
        layer.add(in_shape(layer.tensor("mlp.shared_expert_gate.weight", {1, hidden}), {hidden}));
  return op;
}

Experts Mixture::experts(const Decoder& decoder, const Scope& layer, Value in, Value route) const {
  const Scope module = layer / form_.experts;
  const int hidden = layer.width(in);
  const auto stack = [&](std::string_view name, int outputs, int inputs) {
    if (form_.alternating) std::swap(outputs, inputs);
    return turned(module.tensor(name, {count, outputs, inputs}), form_);
  };
  const std::vector<Tensor> first = gate_and_up(stack("gate_up_proj", 2 * width, hidden), form_.alternating);
  const auto* activation = std::get_if<Activation>(&decoder.activation);
  if (!activation)
    config_.refuse("", "has experts, which cannot take a kernel as their activation",
                   ErrorKind::kUnsupported);
  Experts op{.in = in,
             .route = route,
             .count = count,
             .chosen = chosen,
             .gate = Experts::Stack{module.add(as_matrix(first[0]), kOther)},
             .up = {module.add(as_matrix(first[1]), kOther)},
             .down = {module.add(as_matrix(stack("down_proj", hidden, width)), kDown)},
             .activation = *activation,
             .limit = limit};
  if (!form_.alternating) return op;
  const auto add_bias = [&](const Tensor& it) {
    return module.add(in_shape(it, {it.rows() * it.columns()}));
  };
  const auto biases =
      gate_and_up(bias_as_stack(module.tensor("gate_up_proj_bias", {count, 2 * width})), true);
  op.gate->bias = add_bias(biases[0]);
  op.up.bias = add_bias(biases[1]);
  op.down.bias = add_bias(module.tensor("down_proj_bias", {count, hidden}));
  return op;
}

Value Mixture::block(const Decoder& decoder, const Scope& layer, Value x) const {
  const Value normed = decoder.pre_norm(layer / decoder.names.mlp_norm, x);
  Experts op = experts(decoder, layer, normed, layer.route(route(layer, normed)));
  if (shared_width > 0) op.shared = decoder.mlp(layer / "mlp.shared_expert", shared_width, normed);
  op.residual = x;
  return layer.experts(op);
}

void stack_experts(Tensors& tensors) {
  for (const auto& [gate, up, down] : {std::array{"gate_proj", "up_proj", "down_proj"}, {"w1", "w3", "w2"}}) {
    for (const std::string& stem : stems_of(tensors, formatted(".experts.0.{}.weight", gate))) {
      const auto name = [&](int expert, const char* part) {
        return formatted("{}.experts.{}.{}.weight", stem, expert, part);
      };
      int count = 0;
      while (tensors.contains(name(count, gate))) ++count;
      const auto stack = [&](const char* part) {
        std::vector<Tensor> matrices;
        for (int expert = 0; expert < count; ++expert)
          matrices.push_back(take_tensor(tensors, name(expert, part)));
        return stack_matrices(matrices);
      };
      put_tensor(tensors, stem + ".experts.gate_up_proj", join_gate_and_up(stack(gate), stack(up), false));
      put_tensor(tensors, stem + ".experts.down_proj", stack(down));
    }
  }
}

void read_mixture(GgufImport& file, const MixtureForm& form) {
  Tensors& tensors = file.tensors;
  const auto take = [&](const std::string& name) { return take_tensor(tensors, name); };
  file.config[form.count_key] = file.get<int>("expert_count");
  file.config[form.chosen_key] = file.get<int>("expert_used_count");
  file.expect("expert_gating_func", 1);                                              // softmax
  file.ignore({"expert_feed_forward_length", "expert_shared_feed_forward_length"});  // older files lack them
  for (const std::string& at : stems_of(tensors, "ffn_down_shexp.weight"))
    file.config["shared_expert_intermediate_size"] = tensors.at(at + "ffn_down_shexp.weight").columns();
  for (const std::string& at : stems_of(tensors, "ffn_down_exps.weight")) {
    const Tensor down = take(at + "ffn_down_exps.weight");
    file.config[form.width_key] = down.columns();
    put_tensor(tensors, down.name, turned(down, form));
    if (!form.alternating && file.has(at + "ffn_gate_up_exps.weight")) continue;
    const Tensor both = join_gate_and_up(take(at + "ffn_gate_exps.weight"), take(at + "ffn_up_exps.weight"),
                                         form.alternating);
    put_tensor(tensors, at + "ffn_gate_up_exps.weight", turned(both, form));
    if (!form.alternating) continue;
    const Tensor biases = join_gate_and_up(bias_as_stack(take(at + "ffn_gate_exps.bias")),
                                           bias_as_stack(take(at + "ffn_up_exps.bias")), true);
    put_tensor(tensors, at + "ffn_gate_up_exps.bias", stack_as_bias(biases));
  }
  name_mixture(file.form, form);
}

// Gate and up go apart, as llama.cpp takes them so for every architecture.
void write_mixture(GgufExport& file, const MixtureForm& form) {
  Tensors& tensors = file.tensors;
  file.setting("expert_count") = file.config.get<int>(form.count_key);
  file.setting("expert_used_count") = file.config.get<int>(form.chosen_key);
  file.setting("expert_feed_forward_length") = file.config.get<int>(form.width_key);
  for (const std::string& stem : stems_of(tensors, ".experts.gate_up_proj")) {
    const std::string at = stem + ".experts.";
    const auto take = [&](const char* name) { return take_tensor(tensors, at + name); };
    const std::vector<Tensor> weights = gate_and_up(turned(take("gate_up_proj"), form), form.alternating);
    put_tensor(tensors, at + "gate_proj", weights[0]);
    put_tensor(tensors, at + "up_proj", weights[1]);
    put_tensor(tensors, at + "down_proj", turned(take("down_proj"), form));
    if (!form.alternating) continue;
    const std::vector<Tensor> biases = gate_and_up(bias_as_stack(take("gate_up_proj_bias")), true);
    put_tensor(tensors, at + "gate_proj_bias", stack_as_bias(biases[0]));
    put_tensor(tensors, at + "up_proj_bias", stack_as_bias(biases[1]));
  }
  name_mixture(file.form, form);
}

}  // namespace plancha::models

#pragma once

#include "models/decoder.h"

// Mixtures of experts: many small MLPs, of which a router chooses a few for each token.
namespace plancha::models {

/// What a family calls the parts of its mixture, and how it stores them.
struct MixtureForm {
  std::string_view count_key = "num_local_experts", width_key = "intermediate_size",
                   chosen_key = "num_experts_per_tok";
  std::string_view experts = "mlp.experts", router = "mlp.gate";  // within a layer
  /// gpt-oss: gate and up take turns at the outputs, each matrix is transposed, and all have biases.
  bool alternating = false;
};

/// The one expert block. A family makes one, sets what differs, and calls use().
class Mixture {
 public:
  Mixture(const Blueprint& blueprint, const MixtureForm& form);

  /// Gives the layers that are `sparse` this block in place of their MLP.
  void use(Decoder& decoder, const std::function<bool(int layer)>& sparse = [](int) { return true; }) const;

  // The block's two ops, for a family that arranges them otherwise.
  Route route(const Scope& layer, Value in) const;
  Experts experts(const Decoder& decoder, const Scope& layer, Value in, Value route) const;

  int count, chosen, width;
  bool normalises = true;  // the chosen experts' weights add up to 1
  int shared_width = 0;    // of an expert that every token goes through, behind a gate
  float limit = 0;         // as in Experts

 private:
  Value block(const Decoder& decoder, const Scope& layer, Value x) const;

  Config config_;
  MixtureForm form_;
};

/// Where a checkpoint has tensors for each expert, stacks them under transformers 5's names.
void stack_experts(Tensors& tensors);

// These go in a family's `read` and `write` for GGUF.
void read_mixture(GgufImport& file, const MixtureForm& form);
void write_mixture(GgufExport& file, const MixtureForm& form);

}  // namespace plancha::models

#pragma once

#include "models/family.h"

namespace plancha::models {

/// Llama's network, which most decoders vary. A family makes one, sets what differs, and calls write().
class Decoder {
 public:
  /// Reads the sizes that all such configs have.
  explicit Decoder(Blueprint& blueprint);

  struct Layer {
    int kv_heads, head_dim, intermediate;
    int window = 0;
    std::optional<int> rotary;  // of Network::ropes
  };

  /// Gives this window to the layers that layer_types names, or without that key to those that `slides`
  /// picks.
  void set_windows(int window, const std::function<bool(int layer)>& slides);
  /// sliding_window, or 0 if it is null.
  int stated_window() const;
  /// Adds a rotary table, and gives it to every layer.
  void rotate_all(const RopeOptions& options = {});

  // Each takes the residual stream, and returns it with the block's result added.
  Value attention_block(const Scope& layer, Value x);
  Value mlp_block(const Scope& layer, Value x) const;
  /// The embedding, each layer and the head.
  void write();

  const Scope root, model;
  std::vector<Layer> layers;
  float epsilon;
  AnyActivation activation;
  bool qkv_bias = false, out_bias = false, mlp_bias = false;
  bool head_norms = false;  // q_norm and k_norm

 private:
  Blueprint& blueprint_;
  Network& network_;
  const Config& config_;
};

/// How GGUF stores such a network. `rows` is the layout of its queries and keys.
GgufForm decoder_gguf(std::string_view architecture, std::string_view model_class,
                      GgufTensorName::Layout rows);
// What that form does beyond its tables, for a family that does more.
void read_decoder_gguf(GgufImport& file);
void write_decoder_gguf(GgufExport& file);

}  // namespace plancha::models

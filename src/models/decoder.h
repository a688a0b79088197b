#pragma once

#include "models/family.h"

namespace plancha::models {

/// Llama's network, which most decoders vary. A family makes one, sets what differs, and calls write().
/// If the config makes it bidirectional, the same blocks become an encoder.
class Decoder {
 public:
  /// Reads the sizes that all such configs have.
  explicit Decoder(Blueprint& blueprint, std::string_view activation_key = "hidden_act");

  struct Layer {
    int kv_heads, head_dim, intermediate;
    int window = 0;                           // in an encoder, how far a token sees each way
    std::optional<int> rotary, query_rotary;  // of Network::ropes
    std::optional<int> shares;                // the earlier layer whose keys and values it reads
    float scale = 1;                          // of its result; only with post_epsilon
  };
  struct Part {
    std::string_view name;
    int64_t first_row, rows;
    std::function<int64_t(int64_t)> order;  // of those rows, if not their own
  };

  /// Gives this window to the layers that layer_types names, or without that key to those that `slides`
  /// picks.
  void set_windows(int window, const std::function<bool(int layer)>& slides);
  /// sliding_window, or 0 if it is null.
  int stated_window() const;
  /// Returns its index in Network::ropes.
  int add_rope(int head_dim, const RopeOptions& options = {});
  /// Adds a rotary table, and gives it to every layer.
  void rotate_all(const RopeOptions& options = {});
  /// Gives rows of one of a layer's tensors the names under which the blocks look for them.
  void divide(int layer, std::string_view name, const std::vector<int64_t>& shape,
              std::initializer_list<Part> parts);
  /// Likewise in every layer, for a matrix with the gate's rows above the up projection's.
  void divide_gate_and_up(std::string_view name);

  Value embed();
  // Each takes the residual stream, and returns it with the block's result added.
  Value attention_block(const Scope& layer, Value x);
  Value mlp_block(const Scope& layer, Value x) const;
  /// What follows the embedding: each layer, and the head. `last_block` is for a family that has a third.
  void write(Value x, const std::function<Value(const Scope& layer, Value x)>& last_block = {});
  void write() { write(embed()); }

  /// Of this width, as `offset_norms` has it.
  Weight norm_weight(const Scope& module, int width) const;
  Weight ones(int width) const;

  const Scope root, model;
  std::vector<Layer> layers;
  float epsilon;
  AnyActivation activation;
  bool qkv_bias = false, out_bias = false, mlp_bias = false;
  enum class HeadNorms { kNone, kLearned, kWeightless } head_norms = HeadNorms::kNone;  // of queries and keys
  bool value_norm = false;
  bool attention_gate = false;
  std::optional<float> attention_scale;
  float attention_cap = 0, logit_cap = 0;
  bool offset_norms = false, offset_final_norm = false;  // they multiply by 1 + w
  std::optional<float> post_epsilon;  // if set, each block's result is normed before it is added
  float embedding_scale = 1, logit_scale = 1;
  /// Of each block's result. It costs nothing, as the residual stream is kept divided by it.
  float residual_scale = 1;

 private:
  Value pre_norm(const Scope& module, Value x) const;
  Value add_back(const Scope& block, Projection projection, bool bias, Value y, const Scope& post_norm,
                 Value x, float scale) const;

  Blueprint& blueprint_;
  Network& network_;
  const Config& config_;
  const bool causal_;
  Vocabulary tokens_{};
  std::vector<int> cache_layers_;  // of the layers so far
};

/// How GGUF stores such a network. `rows` is the layout of its queries and keys.
GgufForm decoder_gguf(std::string_view architecture, std::string_view model_class,
                      GgufTensorName::Layout rows);
/// Adds the norms that follow each block, and gives all four of a layer this layout.
void name_post_norms(GgufForm& form, GgufTensorName::Layout layout);

// What that form does beyond its tables, for a family that does more.
void read_decoder_gguf(GgufImport& file);
void write_decoder_gguf(GgufExport& file, const RopeOptions& rope = {});
/// One window for every layer, or none.
void read_window(GgufImport& file);
void write_window(GgufExport& file);
/// Sets layer_types and sliding_window. A file that lists no layers has a full one last in each `period`.
void read_window_pattern(GgufImport& file, int period);
/// The heads that each layer attends to. An encoder's window is its radius.
std::vector<CacheLayer> cache_of_layers(const Network& network);
/// Whether each layer has a window.
std::vector<bool> sliding_layers(const Network& network);
/// The partial_rotary_factor that leaves `part` of `whole`, when it is rounded down.
double rotary_share(int part, int whole);

}  // namespace plancha::models

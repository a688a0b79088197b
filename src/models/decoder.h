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
    bool recurrent = false;
    bool sparse = false;            // it has sparse_block in place of its MLP
    bool values_from_keys = false;  // k_proj makes both
  };
  struct Part {
    std::string_view name;
    int64_t first_row, rows;
  };
  /// Takes the residual stream, and returns it with the block's result added.
  using Block = std::function<Value(const Scope& layer, Value x)>;

  /// Gives this window to the layers that layer_types names, or without that key to those that `slides`
  /// picks.
  void set_windows(int window, const std::function<bool(int layer)>& slides);
  /// Likewise gives the layers of this kind a block in place of attention.
  void set_recurrent(std::string_view kind, const std::function<bool(int layer)>& usually, Block block);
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
  Value attention_block(const Scope& layer, Value x);
  Value mlp_block(const Scope& layer, Value x) const;
  /// The products alone, of one that stands beside experts.
  Value mlp(const Scope& module, int width, Value in) const;
  /// Each layer. `last_block` is for a family that has a third.
  Value blocks(Value x, const Block& last_block = {});
  Value final_norm(Value x) const;
  /// What follows the embedding: the blocks, the final norm and the head.
  void write(Value x, const Block& last_block = {});
  void write() { write(embed()); }

  /// Of this width, as `offset_norms` has it.
  Weight norm_weight(const Scope& module, int width, const TensorView& view = std::identity()) const;
  /// Of the residual stream, before a block.
  Value pre_norm(const Scope& module, Value x) const;
  Weight ones(int width) const;

  const Scope root, model;
  std::vector<Layer> layers;
  struct {
    std::string_view attention_norm = "input_layernorm", query_norm = "q_norm", key_norm = "k_norm",
                     attention_out = "o_proj", mlp_norm = "post_attention_layernorm", gate = "mlp.gate_proj",
                     up = "mlp.up_proj", down = "mlp.down_proj", final_norm = "norm";
  } names;
  bool tied;
  float epsilon;
  AnyActivation activation;
  bool qkv_bias = false, out_bias = false, mlp_bias = false;
  enum class HeadNorms { kNone, kLearned, kWeightless } head_norms = HeadNorms::kNone;  // of queries and keys
  bool value_norm = false, sinks = false;
  enum class Gate { kNone, kOwn, kAfterEachQuery } attention_gate = Gate::kNone;  // where its rows are
  std::optional<float> attention_scale;
  float attention_cap = 0, logit_cap = 0;
  bool offset_norms = false, offset_final_norm = false;  // they multiply by 1 + w
  std::optional<float> post_epsilon;  // if set, each block's result is normed before it is added
  float embedding_scale = 1, logit_scale = 1;
  /// Of each block's result. It costs nothing, as the residual stream is kept divided by it.
  float residual_scale = 1;
  Block sparse_block;

  Vocabulary tokens{};            // once it has embedded
  std::vector<int> cache_layers;  // of the attention blocks so far

 private:
  Value add_back(const Scope& block, const Projection& projection, bool bias, Value y, const Scope& post_norm,
                 Value x, float scale) const;

  Blueprint& blueprint_;
  Network& network_;
  const Config& config_;
  const bool causal_;
  Block recurrent_block_;
};

/// How GGUF stores such a network. `rows` is the layout of its queries and keys.
GgufForm decoder_gguf(std::string_view architecture, std::string_view model_class,
                      GgufTensorName::Layout rows);
/// Adds the norms that follow each block, and gives all four of a layer this layout.
void name_post_norms(GgufForm& form, GgufTensorName::Layout layout);

// What that form does beyond its tables, for a family that does more.
void read_decoder_gguf(GgufImport& file);
void write_decoder_gguf(GgufExport& file, const RopeOptions& rope = {});
/// Sets partial_rotary_factor. It goes before read_decoder_gguf.
void read_rotary_share(GgufImport& file);
/// The rotary pairs of each of an image's three axes. It goes after read_decoder_gguf.
void read_rope_sections(GgufImport& file);
void write_rope_sections(GgufExport& file, const std::vector<int>& usual);
/// Takes apart an attention layer's attn_qkv, which the converter writes if asked to.
void divide_qkv(GgufImport& file, int layer, int64_t query_heads);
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

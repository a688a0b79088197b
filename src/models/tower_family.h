#pragma once

#include "models/gguf.h"
#include "models/tower.h"

// What the file of a family of towers is written with.
namespace plancha::models {

/// A tower in the making: a transformer with a norm before each block, of which a family sets what differs.
class TowerWriter {
 public:
  /// The blueprint's config is the vision_config of `all`.
  TowerWriter(Blueprint& blueprint, const Config& all, const Network& network);

  /// Sets the sizes of the patches and the layers from transformers' usual keys, or these in their place.
  void read_sizes(std::string_view layers_key = "num_hidden_layers",
                  std::string_view heads_key = "num_attention_heads");
  void set_cell(const Config& place, std::string_view key, int side);
  /// Makes the rotary pairs of each half turn ever slower. Those of the second may `lag` by half a step.
  void rotate(double theta, bool lag = false);

  Value pixels();
  /// A convolution whose stride is its size. A still image is each of a kernel's `frames`.
  Value embed_patches(const Scope& module, std::optional<Value> positions, bool has_bias, int frames = 0);
  Value norm(const Scope& scope, std::string_view name, Value x) const;
  /// Of a patch's queries, keys and values. It fills in the options' heads, cache, mask and rotary table.
  Value attend(const Scope& layer, Value projected, AttentionOptions options = {});
  Value block(const Scope& layer, Value x);
  /// From a row a patch to a row a cell.
  Value merge(Value x, Pooling pooling) const;

  Blueprint& vision;
  const Config whole, text;
  const Network& decoder;
  const Scope root;
  Tower tower;

  int hidden = 0, heads = 0, kv_heads = 0, head_dim = 0, intermediate = 0;
  float epsilon = 1e-6F;
  AnyActivation activation = Activation::kNone;
  bool centred = true, bias = true;
  struct Names {
    std::string_view attention_norm, attention, attention_out, mlp_norm;
    std::string_view gate, up, down;  // an MLP may have no gate
  } names;
  std::vector<bool> windowed;  // by layer
  /// The decoder's layers in which the rows of a view see each other.
  enum class Sight { kNone, kWindowLayers, kAllLayers } sight = Sight::kNone;

 private:
  std::optional<int> cache_layer_;
};

/// An mmproj file on its way to a Checkpoint.
struct MmprojImport {
  const Config metadata;
  Tensors tensors;           // under GGUF's names
  Json whole, vision, text;  // the config, and its two parts
  GgufForm form;             // only its tensors

  /// The name follows "clip.vision.".
  int size(std::string_view name, std::optional<int> fallback = {}) const;
  Tensor& tensor(std::string_view name);
  /// Names the tensors of TowerWriter::block, for layers under this path.
  void name_blocks(std::string_view layers, const TowerWriter::Names& names);
};

struct TowerFamily {
  std::vector<std::string_view> model_types;  // of the whole model
  std::string_view defaults;                  // of vision_config, as JSON
  std::vector<std::string_view> modules;      // what its tensors' names start with, after any "model."
  /// Parts of names that files have, each with the one that `write` looks for.
  std::vector<std::pair<std::string_view, std::string_view>> other_names;
  void (*write)(TowerWriter&);
  std::string_view projector;  // its type in an mmproj file
  std::string_view decoder;    // what the model_type of that file's text model starts with
  void (*read)(MmprojImport&);
};

TowerFamily qwen3_tower();
TowerFamily qwen2_5_tower();
TowerFamily gemma3_tower();
TowerFamily smolvlm_tower();
TowerFamily gemma4_tower();
TowerFamily gemma4_unified_tower();
TowerFamily pixtral_tower();
std::span<const TowerFamily> tower_families();

/// Of a checkpoint that has a `projector`.
Checkpoint read_mmproj(const Checkpoint& checkpoint);

/// A matrix of a tensor's first dimension by all the rest. This reads it, so it is for small ones.
Tensor flattened(const Tensor& tensor);

}  // namespace plancha::models

#pragma once

#include "models/gguf_names.h"
#include "models/network.h"
#include "plan/builder.h"

// What the file of a family is written with.
namespace plancha::models {

constexpr int kMostLayers = 4096;

/// A size from a config, within what an int can multiply by a head's width.
int size_in(const Config& config, std::string_view key, std::optional<int> fallback = {});

/// A network in the making.
struct Blueprint {
  const Config& config;
  const BuildOptions& options;
  Builder builder;
  Network network;

  int size(std::string_view key, std::optional<int> fallback = {}) const {
    return size_in(config, key, fallback);
  }
  int layer_count(std::string_view key, std::optional<int> fallback = {}) const;
  /// Sets the network's width, heads, layers and vocabulary from transformers' usual keys.
  void read_sizes();
  float epsilon(std::string_view key, float fallback) const;
  /// A number above 0, or `fallback` if there is none.
  float factor(std::string_view key, float fallback) const;
  AnyActivation activation(std::string_view key, std::string_view fallback) const;
  /// hidden_size / heads, for a family that does not state it.
  int even_head_dim(std::string_view heads_key) const;
  /// For a setting that changes results and is not implemented.
  void refuse_if(bool condition, std::string_view key) const;
  [[noreturn]] void refuse_task() const;
};

struct Family {
  std::vector<std::string_view> model_types;
  void (*write)(Blueprint&);
  Task usual_task = Task::kCausalLM;
  std::string defaults = "{}";  // as JSON: transformers' values for keys that a config may leave out
  GgufForm gguf;
  GgufForm encoder_gguf;  // if a bidirectional one has another architecture
  /// The model_type that adds vision or audio towers, and has this family's settings under text_config.
  std::string_view wrapper;
  /// transformers' keys, each with the one that a publisher's own code reads in its place.
  std::vector<std::pair<std::string_view, std::string_view>> other_keys;
  bool predicts = false;  // whether it has a use for a prediction layer's tensors, under "mtp."
  /// Parts of tensors' names in published files, each with what transformers now has in its place.
  std::vector<std::pair<std::string_view, std::string_view>> older_names;
};

#define FAMILY(name) Family name();
#include "models/families.inc"
#undef FAMILY

const Family& family_of(const Config& config);
const Family& gguf_family(const Config& metadata);
/// config.json as a family reads it: the text model's settings, over that family's defaults.
Config model_config(const Config& config);
/// With that config, and the tensors of the text model alone, named as if there were no towers.
Checkpoint text_model(const Checkpoint& checkpoint);
/// Whether the config of a decoder's family lets each token see those after it.
bool is_bidirectional(const Config& config);

/// Whether layer_types gives each layer this kind, and not "full_attention". Without that key, `usually`
/// says.
std::vector<bool> layers_of_kind(const Config& config, int layers, std::string_view kind,
                                 const std::function<bool(int layer)>& usually);

struct Vocabulary {
  Weight table;
  std::optional<Weight> head;  // the table again, if they are tied; one row, for a reranker's verdict
};

/// The token table, and for a language model the matrix of its head. Where a file holds both, they are one
/// weight only if they are equal. Their width is by default the hidden size.
Vocabulary vocabulary(Blueprint& blueprint, const Scope& table, const Scope& head, bool tied, int width = 0);

/// The head for feature extraction: sentence-transformers' modules, or pooling alone.
void pooling_head(Blueprint& blueprint, Stack& stack);
/// Makes a network whose modules end in scores a classifier.
void label_scores(Blueprint& blueprint);
/// A matrix with a row a label.
Value label_head(Blueprint& blueprint, const Scope& scope, std::string_view name, Value in, bool bias);
Value answer_head(Blueprint& blueprint, Value in);
/// A decoder's final norm, and the head that the task asks for.
void decoder_head(Blueprint& blueprint, Value in, const Vocabulary& vocabulary,
                  const std::function<Value(Value)>& final_norm, float logit_cap = 0);

}  // namespace plancha::models

#pragma once

#include <map>

#include "plancha/image.h"
#include "plancha/model.h"
#include "plancha/tokenizer.h"

// Models that read a text once. Texts are cut to the length that the model's files give, packed with no
// padding and batched automatically.
namespace plancha {

struct Encoded {
  Matrix values;       // a row an input
  int64_t tokens = 0;  // read in all
};

struct EncodeOptions {
  std::string prompt_name;            // of the model's own prompts; empty for its default
  std::optional<std::string> prompt;  // put before each text instead
  bool normalize = false;             // to unit length, even if the model's files do not say so
  int dimensions = 0;                 // keep this many leading ones, before `normalize`; 0 for all
  ProgressCallback progress;
  bool truncate = true;    // if not, a text that is too long is an error
  std::string cache_salt;  // calls to a decoder with different salts never reuse each other's prefixes
  int max_length = 0;      // in tokens, in place of SentenceSettings::max_length
  /// "int8" and "uint8" spread each dimension's range in this call over 256 levels. "binary" and "ubinary"
  /// pack eight signs in a byte. The values are then whole numbers.
  std::string precision = "float32";
};

/// As in EncodeOptions.
struct RerankOptions {
  bool truncate = true;
  std::string cache_salt;
  std::string prompt_name;
  std::optional<std::string> prompt;  // goes before the query, or is the instruction in the model's template
  int max_length = 0;
  bool activation = true;  // if not, the logits as they are
  bool softmax = false;    // then over the labels, if there are several
};

/// What a model's sentence-transformers files say, or leave to its defaults.
struct SentenceSettings {
  std::map<std::string, std::string> prompts;
  std::string default_prompt_name;
  int max_length = 0;
  int dimensions = 0;    // of an embedding, before any are dropped
  int truncate_dim = 0;  // those that are kept; 0 for all
  std::string similarity;
  std::string pooling;      // "mean", "max", "cls" or "last_token"
  bool normalizes = false;  // to unit length
};

/// Of each of the first vectors, a row, with each of the second or, if `pairwise`, with the one in its place.
/// Vectors lie one after the other. `name` is "cosine", "dot", or "euclidean" or "manhattan" for minus that
/// distance.
Matrix similarity(std::span<const float> first, std::span<const float> second, int64_t width,
                  std::string_view name = "cosine", bool pairwise = false);

/// Equals sentence-transformers' SentenceTransformer.
class Embedder {
 public:
  explicit Embedder(const std::string& model, const LoadOptions& options = {});

  const Model& model() const;
  Tokenizer tokenizer() const;
  int dimensions() const;
  SentenceSettings settings() const;
  Encoded encode(std::span<const std::string> texts, const EncodeOptions& options = {}) const;
  /// Ids are taken as they are, with no prompt or special token added and none cut off.
  Encoded encode(std::span<const Tokens> texts, const EncodeOptions& options = {}) const;
  /// For CLIP and SigLIP, whose images and texts share one space. Prompts are for texts alone.
  Encoded encode(std::span<const Image> images, const EncodeOptions& options = {}) const;
  /// For each text, a row a token: the states before pooling.
  std::vector<Matrix> token_embeddings(std::span<const std::string> texts,
                                       const EncodeOptions& options = {}) const;
  /// False for ids that this model's tokenizer would not give, such as another model's.
  bool recognizes(std::span<const int32_t> tokens) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

struct TextPair {
  std::string first, second;
};

/// Equals sentence-transformers' CrossEncoder.
class Reranker {
 public:
  explicit Reranker(const std::string& model, const LoadOptions& options = {});

  const Model& model() const;
  Tokenizer tokenizer() const;
  SentenceSettings settings() const;
  /// A column a label, which is usually one, after the activation that the model's files name.
  Encoded predict(std::span<const TextPair> pairs, const ProgressCallback& progress = {},
                  const RerankOptions& options = {}) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

/// Tokens next to each other that have the same tag.
struct Entity {
  std::string entity_group;  // the label, without B- or I-
  float score = 0;           // the mean of their probabilities
  std::string word;          // as they decode
  int start = 0, end = 0;    // in characters of the text, not bytes
};

struct Tagged {
  std::vector<std::vector<Entity>> entities;  // of each text
  int64_t tokens = 0;                         // read in all
};

/// As in RerankOptions.
struct ClassifyOptions {
  bool truncate = true;
  bool activation = true;
  std::string cache_salt;
  std::vector<std::optional<std::string>> second_texts;  // of those inputs that are pairs, by index
};

/// Equals transformers' text-classification pipeline or, for a model whose ModelInfo::task is
/// kTokenClassification, its token-classification pipeline with the "simple" aggregation.
class Classifier {
 public:
  explicit Classifier(const std::string& model, const LoadOptions& options = {});

  const Model& model() const;
  Tokenizer tokenizer() const;
  /// A column for each of ModelInfo::labels: probabilities, or a regression's values.
  Encoded classify(std::span<const std::string> texts, const ProgressCallback& progress = {},
                   const ClassifyOptions& options = {}) const;
  /// For a model that tags tokens, in place of classify().
  Tagged entities(std::span<const std::string> texts, const ProgressCallback& progress = {}) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace plancha

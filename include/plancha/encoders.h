#pragma once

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
};

/// As in EncodeOptions.
struct RerankOptions {
  bool truncate = true;
  std::string cache_salt;
  std::string prompt_name;
  std::optional<std::string> prompt;  // goes before the query, or is the instruction in the model's template
};

/// Equals sentence-transformers' SentenceTransformer.
class Embedder {
 public:
  explicit Embedder(const std::string& model, const LoadOptions& options = {});

  const Model& model() const;
  int dimensions() const;
  Encoded encode(std::span<const std::string> texts, const EncodeOptions& options = {}) const;
  /// Ids are taken as they are, with no prompt or special token added and none cut off.
  Encoded encode(std::span<const Tokens> texts, const EncodeOptions& options = {}) const;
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

/// Equals transformers' text-classification pipeline or, for a model whose ModelInfo::task is
/// kTokenClassification, its token-classification pipeline with the "simple" aggregation.
class Classifier {
 public:
  explicit Classifier(const std::string& model, const LoadOptions& options = {});

  const Model& model() const;
  /// A column for each of ModelInfo::labels: probabilities, or a regression's values.
  Encoded classify(std::span<const std::string> texts, const ProgressCallback& progress = {}) const;
  /// For a model that tags tokens, in place of classify().
  Tagged entities(std::span<const std::string> texts, const ProgressCallback& progress = {}) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace plancha

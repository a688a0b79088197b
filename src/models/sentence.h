#pragma once

#include <map>

#include "checkpoint/checkpoint.h"
#include "plan/ops.h"

// What sentence-transformers' files add to a model.
namespace plancha::models {

enum class SentencePooling { kMean, kMax, kFirst, kLast };

struct DenseModule {
  std::string path;
  Tensors tensors;
  int outputs;
  bool bias, residual;
  Activation activation;
};

struct SentenceModules {
  SentencePooling pooling = SentencePooling::kMean;
  bool pool_prompt = true;
  std::vector<DenseModule> dense;
  bool normalize = false;
  int dimensions = 0;  // leading ones to keep; 0 for all
  std::optional<int> max_length;
  bool lower_case = false;
  std::map<std::string, std::string> prompts;
  std::string default_prompt;  // a name, or empty
};

/// Whether the files pool a text into a vector.
bool is_sentence_embedder(const Checkpoint& checkpoint);

/// With no such files, what sentence-transformers assumes.
SentenceModules read_sentence_modules(const Checkpoint& checkpoint);

/// Whether a cross-encoder's logits go through a sigmoid.
bool scores_are_squashed(const Checkpoint& checkpoint, int labels);

}  // namespace plancha::models

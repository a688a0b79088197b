#pragma once

#include <map>

#include "checkpoint/checkpoint.h"
#include "plan/batch.h"

// What sentence-transformers' files add to a model.
namespace plancha::models {

enum class SentencePooling { kMean, kMax, kFirst, kLast };

/// The rows that are pooled, of a text whose first tokens may be left out.
Output pooled_rows(SentencePooling pooling, int length, int skipped);

/// A module with weights, which changes the pooled vector: Dense or LayerNorm.
struct VectorModule {
  int index;  // in modules.json
  Tensors tensors;
  int outputs;
  bool is_norm = false;
  bool bias = false, residual = false;
  Activation activation = Activation::kNone;
};

/// A reranker that is a language model scores by one logit, less another. They are rows of its head.
struct Verdict {
  int yes;
  std::optional<int> no;
};

/// How texts go through the chat template.
struct MessageForm {
  std::string format = "auto";  // "flat" if a message's content is a text, "structured" if a list of parts
  Config variables;
  bool add_generation_prompt = false;
  bool restore_suffix = true;  // a text that is cut still ends as the template does
};

struct SentenceModules {
  SentencePooling pooling = SentencePooling::kMean;
  bool pool_prompt = true;
  std::vector<VectorModule> after_pooling;
  bool normalize = false;
  bool scores = false;  // the modules end in a reranker's scores, not in an embedding
  std::optional<Verdict> verdict;
  int dimensions = 0;  // leading ones to keep; 0 for all
  std::optional<int> max_length;
  bool lower_case = false;
  std::optional<MessageForm> messages;
  std::map<std::string, std::string> prompts;
  std::string default_prompt;  // a name, or empty
  std::string similarity;
};

/// What the modules make of a text. With none that follow the model, its own head decides.
enum class SentenceHead { kNone, kEmbedding, kScores };
SentenceHead sentence_head(const Checkpoint& checkpoint);

/// Whether sentence-transformers takes it for a language model, which it reads at the last token.
bool is_causal_lm(const Config& config);

/// With no such files, what sentence-transformers assumes.
SentenceModules read_sentence_modules(const Checkpoint& checkpoint);

/// Whether a cross-encoder's logits go through a sigmoid.
bool scores_are_squashed(const Checkpoint& checkpoint, int labels);

/// A GGUF file has no subfolders, so a module's tensors lie among the model's, after this and its index.
constexpr std::string_view kModuleTensors = "sentence_modules.";
/// The name of the template that llama.cpp's converter gives Qwen3-Reranker, with a head of two rows.
constexpr const char* kRerankTemplate = "rerank";

}  // namespace plancha::models

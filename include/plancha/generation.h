#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plancha/chat.h"
#include "plancha/types.h"

namespace plancha {

enum class EarlyStopping { kFalse, kTrue, kNever };

/// Names and meanings are transformers', then OpenAI's. What is left unset comes from the model's
/// generation_config.json.
struct GenerateOptions {
  std::optional<int> max_new_tokens;  // at most, and by default, what the context has room for
  std::optional<int> min_new_tokens;
  /// If unset, giving temperature, top_k, top_p or min_p turns it on. Temperature 0 is always greedy.
  std::optional<bool> do_sample;
  std::optional<float> temperature;
  std::optional<int> top_k;  // 0 is no filter
  std::optional<float> top_p, min_p;
  std::optional<float> repetition_penalty;
  std::optional<int> no_repeat_ngram_size;
  std::optional<int> num_beams;
  std::optional<float> length_penalty;
  std::optional<EarlyStopping> early_stopping;
  std::optional<Tokens> eos_token_ids;  // an empty list generates past the end
  std::optional<int32_t> pad_token_id;  // what Hooks see after a sequence's end
  std::optional<uint64_t> seed;         // by default a fresh one
  int n = 1;                            // completions of each prompt; transformers' num_return_sequences
  float presence_penalty = 0, frequency_penalty = 0;
  std::map<int32_t, float> logit_bias;
  std::optional<int> logprobs;  // report each token's log-probability, and this many alternatives
  Tokens stop_token_ids;        // end tokens beside the model's, or beside eos_token_ids
  std::string cache_salt;       // calls with different salts never reuse each other's prefixes
  int repetition_window = -1;   // how many of the last tokens repetition_penalty looks at; -1 for all
  std::optional<std::vector<Tokens>> bad_words_ids;  // runs of tokens that are never generated

  // These need a tokenizer, so LLM takes them and Model does not.
  std::vector<std::string> stop;
  std::string json_schema;                          // a finished reply validates against it; "{}" is any JSON
  std::optional<std::string> regex;                 // or matches it from end to end
  std::optional<std::vector<std::string>> choices;  // or is one of these

  /// The name of one of the loaded adapters, or empty for none. By default the first.
  std::optional<std::string> lora;

  bool constrained() const { return !json_schema.empty() || regex || choices; }
};

enum class FinishReason { kStop, kLength, kToolCalls };

/// "stop", "length" or "tool_calls".
std::string_view finish_reason_name(FinishReason reason);

struct TokenScore {
  int32_t token;
  float log_probability;
};

struct TokenScores {
  TokenScore chosen;
  std::vector<TokenScore> alternatives;  // likeliest first
};

/// A reply, or in a stream the part of it that is new.
struct Completion : Reply {
  int index = 0;                      // prompt * n + which of the n
  Tokens tokens;                      // new ones, the end token included
  std::vector<TokenScores> logprobs;  // a token each, if asked for
  std::optional<FinishReason> finish_reason;
  int prompt_tokens = 0;
  int cached_tokens = 0;    // those of the prompt that were not computed again
  float score = 0;          // of a beam
  std::string stop_string;  // the one that ended it, if any did

  void append(const Completion& piece);
};

/// Generation in progress. Destroying it cancels what is unfinished. One thread reads it at a time;
/// cancel() may come from any.
class Stream {
 public:
  class Source;
  explicit Stream(std::unique_ptr<Source> source);
  Stream(Stream&&) noexcept;
  Stream& operator=(Stream&&) noexcept;
  ~Stream();

  /// Waits for the next piece of any completion. Empty once all have finished.
  std::optional<Completion> next();
  /// The same, but also empty when the time is up: done() tells which.
  std::optional<Completion> next(std::chrono::milliseconds timeout);
  bool done() const;
  /// Waits for the rest and joins it, by index.
  std::vector<Completion> collect(const ProgressCallback& progress = {});
  /// Stops the work and frees its cache pages. The stream is then done, with no finish reason.
  void cancel();

 private:
  std::unique_ptr<Source> source_;
};

}  // namespace plancha

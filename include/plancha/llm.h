#pragma once

#include "plancha/model.h"
#include "plancha/tokenizer.h"

namespace plancha {

struct ScoreOptions {
  int alternatives = 0;    // of the likeliest tokens at each place
  std::string cache_salt;  // as in GenerateOptions
  ProgressCallback progress;
  std::optional<std::string> lora;  // as in GenerateOptions
};

/// Whether it has the tokens that LLM::fill_in needs.
bool can_fill_in(const Tokenizer& tokenizer);

/// Text in, text out, for decoders and encoder-decoders. A bad request throws before any work is queued.
class LLM {
 public:
  explicit LLM(const std::string& model, const LoadOptions& options = {});

  const Model& model() const;
  const Tokenizer& tokenizer() const;

  /// Continues a text as it stands.
  Completion generate(std::string_view prompt, const GenerateOptions& options = {}) const;
  Stream stream(std::span<const std::string> prompts, const GenerateOptions& options = {}) const;
  Stream stream(std::vector<Tokens> prompts, const GenerateOptions& options = {}) const;
  /// Writes what belongs between a prefix and the suffix.
  Stream fill_in(std::span<const std::string> prefixes, std::string_view suffix,
                 const GenerateOptions& options = {}) const;

  /// Replies through the model's chat template, with reasoning and tool calls parted from the text.
  Completion chat(const Conversation& conversation, const GenerateOptions& options = {}) const;
  Stream stream(const Conversation& conversation, const GenerateOptions& options = {}) const;
  /// The text that the template makes of a conversation, with one placeholder for each image.
  std::string prompt(const Conversation& conversation) const;

  /// The ids that the model reads for a prompt. One far longer than the context is an error.
  Tokens encode(std::string_view prompt) const;
  Tokens encode(const Conversation& conversation) const;

  /// For each token of each text but its first, how likely it is after those before it.
  std::vector<std::vector<TokenScores>> score(std::span<const Tokens> texts,
                                              const ScoreOptions& options = {}) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace plancha

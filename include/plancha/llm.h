#pragma once

#include "plancha/model.h"
#include "plancha/tokenizer.h"

namespace plancha {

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

  /// Replies through the model's chat template, with reasoning and tool calls parted from the text.
  Completion chat(const Conversation& conversation, const GenerateOptions& options = {}) const;
  Stream stream(const Conversation& conversation, const GenerateOptions& options = {}) const;
  /// The text that the template makes of a conversation.
  std::string prompt(const Conversation& conversation) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace plancha

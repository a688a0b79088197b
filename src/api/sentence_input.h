#pragma once

#include <span>

#include "models/sentence.h"
#include "text/tokenizer.h"

namespace plancha {

/// Turns a prompt and a text, or a query and a document, into an embedder's or a reranker's tokens.
class SentenceInput {
 public:
  /// Keeps references to the last two.
  SentenceInput(const Checkpoint& checkpoint, const models::SentenceModules& modules,
                const text::Tokenizer& tokenizer);

  /// Refuses a model whose template would lose the query or the document.
  void check_pairs(std::string_view model) const;
  /// The prompt itself, else the one of that name, else the model's default.
  std::string prompt(const std::optional<std::string>& given, const std::string& name) const;
  text::Encoding encode(const std::string& prompt, std::span<const std::string_view> texts,
                        int max_length) const;
  /// The leading tokens that pooling leaves out.
  int unpooled(const std::string& prompt, int max_length) const;

  /// Puts a prompt and the texts in a template.
  using Render = std::function<std::string(const std::string&, std::span<const std::string_view>)>;

 private:
  std::vector<int32_t> closing_tokens(const std::string& prompt, size_t texts) const;

  const models::SentenceModules& modules_;
  const text::Tokenizer& tokenizer_;
  Render render_;  // empty if there is no template
};

/// A reranker's modules. A language model that names none is scored by its logits for "yes" and "no".
models::SentenceModules reranker_modules(const Checkpoint& checkpoint);

}  // namespace plancha

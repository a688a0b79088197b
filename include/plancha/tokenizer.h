#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "plancha/chat.h"
#include "plancha/types.h"

namespace plancha {

namespace text {
class StreamDecoder;
class Tokenizer;
}  // namespace text

struct Tokenized {
  Tokens tokens, token_types;
};

/// Text to ids and back, as transformers' AutoTokenizer does. Safe from several threads.
class Tokenizer {
 public:
  /// Loads a model's tokenizer, and none of its weights.
  explicit Tokenizer(const std::string& model, const ProgressCallback& progress = {});

  Tokens encode(std::string_view text, bool add_special_tokens = true) const;
  /// A text or a pair. If `max_length` is positive, the longer text loses tokens until the result fits.
  Tokenized tokenize(std::string_view text, std::optional<std::string_view> second,
                     bool add_special_tokens = true, int max_length = 0) const;
  std::string decode(std::span<const int32_t> tokens, bool skip_special_tokens = true) const;
  std::string apply_chat_template(const Conversation& conversation, bool add_generation_prompt) const;
  /// What a token adds to a text. It may be part of a character.
  std::string token_bytes(int32_t token) const;
  int size() const;
  /// "eos_token" and the like, with their text.
  const std::map<std::string, std::string>& special_tokens() const;
  /// Its Jinja source; empty if the model has none.
  std::string chat_template() const;

  /// For the library's own use.
  explicit Tokenizer(std::shared_ptr<const text::Tokenizer> pipeline) : pipeline_(std::move(pipeline)) {}
  const text::Tokenizer& pipeline() const { return *pipeline_; }

 private:
  friend class Detokenizer;
  std::shared_ptr<const text::Tokenizer> pipeline_;
};

/// Decodes a token at a time, into pieces of valid UTF-8 that join to Tokenizer::decode of them all.
class Detokenizer {
 public:
  explicit Detokenizer(const Tokenizer& tokenizer, bool skip_special_tokens = true);
  ~Detokenizer();

  std::string push(int32_t token);
  /// What was held back.
  std::string finish();

 private:
  std::shared_ptr<const text::Tokenizer> pipeline_;
  std::unique_ptr<text::StreamDecoder> decoder_;
  bool skip_special_tokens_;
};

}  // namespace plancha

#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "plancha/types.h"

namespace plancha {

namespace text {
class Tokenizer;
}

class Tokenizer {
 public:
  /// Loads a model's tokenizer, and none of its weights.
  explicit Tokenizer(const std::string& model, const ProgressCallback& progress = {});

  /// The ids that Hugging Face's tokenizer(text) gives.
  Tokens encode(std::string_view text, bool add_special_tokens = true) const;
  std::string decode(std::span<const int32_t> tokens, bool skip_special_tokens = true) const;
  /// What a token adds to a text. It may be part of a character.
  std::string token_bytes(int32_t token) const;
  int size() const;

  /// For the library's own use.
  explicit Tokenizer(std::shared_ptr<const text::Tokenizer> pipeline) : pipeline_(std::move(pipeline)) {}

 private:
  std::shared_ptr<const text::Tokenizer> pipeline_;
};

}  // namespace plancha

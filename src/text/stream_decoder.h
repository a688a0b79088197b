#pragma once

#include <string>

#include "text/tokenizer.h"

namespace plancha::text {

/// Decodes a token at a time, into pieces of valid UTF-8 that join to Tokenizer::decode of them all.
/// To skip special tokens, do not push those for which Tokenizer::is_special holds.
class StreamDecoder {
 public:
  /// `continues_text`: the tokens follow a prompt, so the first one keeps its leading space.
  explicit StreamDecoder(const Tokenizer& tokenizer, bool continues_text = false)
      : tokenizer_(&tokenizer), started_(continues_text) {}

  std::string push(int32_t token);
  /// What was held back.
  std::string finish();

 private:
  std::string release(bool last);

  const Tokenizer* tokenizer_;
  bool started_;
  std::string bytes_;  // an unfinished character
  std::string text_;   // text whose spaces may yet be cleaned up
};

}  // namespace plancha::text

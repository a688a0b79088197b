#pragma once

#include <gmock/gmock.h>

#include "checkpoint/support.h"
#include "text/tokenizer.h"
#include "text/tokenizer/unicode.h"

namespace plancha::text {

using Ids = std::vector<int32_t>;
using Type = GgufVocabulary::Type;

constexpr int32_t kStart = 256, kEnd = 257;

/// Byte-level BPE in which a byte's id is its value, then <|start|> and <|end|>, "ab", and `more`.
inline GgufVocabulary byte_vocabulary(const std::vector<std::string>& more = {}) {
  GgufVocabulary vocabulary{.model = "gpt2", .pre = "gpt-2", .merges = {"a b"}};
  for (int byte = 0; byte < 256; ++byte)
    spell_bytes(std::string(1, char(byte)), vocabulary.tokens.emplace_back());
  vocabulary.tokens.insert(vocabulary.tokens.end(), {"<|start|>", "<|end|>", "ab"});
  for (const std::string& token : more) spell_bytes(token, vocabulary.tokens.emplace_back());
  vocabulary.types.assign(vocabulary.tokens.size(), Type::kNormal);
  vocabulary.types[kStart] = vocabulary.types[kEnd] = Type::kControl;
  return vocabulary;
}

inline Tokenizer tokenizer_of(const GgufVocabulary& vocabulary) {
  return Tokenizer({.vocabulary = std::make_shared<GgufVocabulary>(vocabulary)});
}

inline Tokenizer tokenizer_of_json(const std::string& json, const std::string& settings = "{}") {
  return Tokenizer({.implied_files = {{"tokenizer.json", json}, {"tokenizer_config.json", settings}}});
}

}  // namespace plancha::text

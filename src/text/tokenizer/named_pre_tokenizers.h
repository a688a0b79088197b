#pragma once

#include "text/tokenizer/description.h"

namespace plancha::text {

/// A byte-level pre-tokenizer that GGUF has a name for, with the settings of the models that gave it that
/// name.
struct NamedPreTokenizer {
  std::vector<std::string_view> names;  // the first is the one written
  Steps steps;
  bool ignore_merges = false, add_bos = false, nfc = false;
};

/// By a name such as "llama-bpe". An unknown one is an error.
const NamedPreTokenizer& find_pre_tokenizer(std::string_view name);
void use_pre_tokenizer(std::string_view name, Description& description);
/// One that cuts text as the description does, however that spells its patterns. Null if there is none.
const NamedPreTokenizer* match_pre_tokenizer(const Description& description);

/// Cuts by each pattern in turn, then spells the words' bytes.
Steps byte_level_steps(const std::vector<std::string>& patterns);

}  // namespace plancha::text

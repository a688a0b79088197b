#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/config.h"

namespace plancha {

/// The tokenizer.* keys of a GGUF file. Lists that are there have an entry for each token, and ids are
/// in range; nothing else is checked.
struct GgufVocabulary {
  enum class Type { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

  std::string file;  // for messages
  /// "gpt2": byte-level BPE; "llama": BPE by score; "gemma4": by merges; "bert": WordPiece; "t5": Unigram.
  std::string model;
  std::string pre;  // the pre-tokenizer, such as "llama-bpe"; empty if the file names none
  std::vector<std::string> tokens;
  std::vector<Type> types;          // kNormal if the file has none
  std::vector<float> scores;        // may be empty
  std::vector<std::string> merges;  // "left right"
  std::string precompiled_charsmap;
  std::string prepend_scheme;  // "always", "first" or "never"; empty if the file does not say
  std::string record;          // our own key: JSON of the settings that the others cannot hold
  std::optional<int32_t> bos, eos, unknown, separator, padding, mask, end_of_turn, end_of_message;
  std::optional<bool> add_bos, add_eos, add_separator, add_space_prefix, remove_extra_whitespaces,
      clean_spaces;
  std::optional<bool> nfc, lowercase, strip_accents;  // only newer files state their normaliser
  std::map<std::string, std::string> chat_templates;  // "default", and any others such as "tool_use"
};

/// Null if the file has none.
std::shared_ptr<const GgufVocabulary> read_gguf_vocabulary(const Config& metadata);
void write_gguf_vocabulary(const GgufVocabulary& vocabulary, nlohmann::json& metadata);

}  // namespace plancha

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/checkpoint.h"

namespace plancha::text {

struct EncodeOptions {
  bool add_special_tokens = true;
  /// If positive, the longer text loses tokens until the result fits, special tokens included.
  int max_length = 0;
  /// Parts of the text went through Tokenizer::quote.
  bool quoted = false;
};

struct Encoding {
  std::vector<int32_t> ids, type_ids;
};

/// Text to ids and back, as transformers' AutoTokenizer does. Safe from several threads.
class Tokenizer {
 public:
  /// From a GGUF vocabulary, tokenizer.json, or one of the files that came before it.
  explicit Tokenizer(const Checkpoint& checkpoint);
  ~Tokenizer();
  /// Whether the checkpoint has any of these.
  static bool exists(const Checkpoint& checkpoint);

  /// Text that is not UTF-8 is an error.
  Encoding encode(std::string_view text, const EncodeOptions& options = {}) const;
  Encoding encode_pair(std::string_view first, std::string_view second,
                       const EncodeOptions& options = {}) const;
  /// Marks the special tokens in a user's text, so that encoding with `quoted` spells them out as text.
  /// The result is UTF-8, and equals `text` if that holds neither a special token nor the mark.
  std::string quote(std::string_view text) const;

  /// Valid UTF-8: bytes that form no character become U+FFFD.
  std::string decode(std::span<const int32_t> ids, bool skip_special_tokens = true) const;
  /// What a token adds to a text, or to an empty one. It may be part of a character. An id that the
  /// vocabulary lacks, as when a model pads its table, adds nothing.
  std::string token_bytes(int32_t id, bool starts_text = false) const;
  /// Whether decoding removes the space before punctuation, as in "Yes , it is ."
  bool cleans_up_spaces() const;

  /// One more than the highest id.
  int size() const;
  /// A token as the vocabulary spells it, such as "<|im_end|>" or "##ing".
  std::optional<int32_t> find(std::string_view token) const;
  bool is_special(int32_t id) const;

  /// "bos_token", "pad_token" and the like, with their text.
  const std::map<std::string, std::string>& special_tokens() const;
  /// "default", and any others such as "tool_use". Empty if the model has none.
  const std::map<std::string, std::string>& chat_templates() const;
  /// Where a chat reply stops: the end token, and those with which the template ends a turn.
  std::vector<int32_t> turn_end_tokens() const;
  std::optional<int> model_max_length() const;

  /// For export. A tokenizer that GGUF cannot describe is an error.
  GgufVocabulary to_gguf() const;

 private:
  struct Pipeline;
  std::unique_ptr<const Pipeline> pipeline_;
};

}  // namespace plancha::text

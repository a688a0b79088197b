#pragma once

#include <array>
#include <memory>

#include "text/tokenizer/steps.h"

namespace plancha::text {

/// Turns words into tokens. It refers to its description, which must outlive it.
class WordModel {
 public:
  virtual ~WordModel() = default;
  virtual void encode(const Words& words, std::vector<int32_t>& ids) const = 0;

 protected:
  explicit WordModel(const ModelDescription& description);
  /// Appends a token for each byte, if the model falls back on bytes and has them all.
  bool append_bytes(std::string_view text, std::vector<int32_t>& ids) const;
  /// Throws if the model has no token for unknown text.
  int32_t unknown() const;

  const ModelDescription& description_;

 private:
  std::array<int32_t, 256> byte_tokens_{};
};

std::unique_ptr<WordModel> make_bpe(const ModelDescription& description);
std::unique_ptr<WordModel> make_word_piece(const ModelDescription& description);
std::unique_ptr<WordModel> make_unigram(const ModelDescription& description);

}  // namespace plancha::text

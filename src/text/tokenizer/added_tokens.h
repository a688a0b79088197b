#pragma once

#include <functional>

#include "text/tokenizer/description.h"
#include "text/tokenizer/pattern.h"
#include "text/tokenizer/trie.h"

namespace plancha::text {

/// In quoted text, no token starts at the character after this one. Unicode keeps it for internal use.
constexpr std::string_view kQuoteMark = "\uFDD0";

/// Finds added tokens in a text: the leftmost, and of those the longest.
class AddedTokenFinder {
 public:
  explicit AddedTokenFinder(std::vector<AddedToken> tokens = {});

  /// Appends the tokens' ids, and calls `between` in turn with each stretch of text that is left.
  void split(std::string_view text, bool quoted, std::vector<int32_t>& ids,
             const std::function<void(std::string_view)>& between) const;
  /// Puts the mark before each token, and before each mark.
  std::string quote(std::string_view text) const;

 private:
  bool stands_alone(std::string_view text, size_t begin, size_t end) const;

  std::vector<AddedToken> tokens_;
  Trie trie_;
  std::array<bool, 256> first_bytes_{};
  Pattern word_character_;
};

std::string unquote(std::string_view text);

}  // namespace plancha::text

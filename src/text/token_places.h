#pragma once

#include "text/tokenizer.h"

namespace plancha::text {

/// Bytes of a text, without the spaces round them.
struct TokenPlace {
  size_t start = 0, end = 0;
  bool unknown = false;  // the token stands for text that the vocabulary lacks
};

/// Where each of a text's tokens lies in it. `tokens` may stop short of its end, and have no added special
/// ones. Those that share a character each have all of it.
std::vector<TokenPlace> place_tokens(const Tokenizer& tokenizer, std::string_view text,
                                     std::span<const int32_t> tokens);

}  // namespace plancha::text

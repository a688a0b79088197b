#pragma once

#include "text/grammar/language.h"

// Characters as a reply spells them.
namespace plancha::text {

/// What encloses a string with escapes. Text with none has kNoQuote.
constexpr char kNoQuote = 0;

/// Whether strings of every notation hold this ASCII byte as it is, and no marker that ends one starts with
/// it.
inline bool is_plain_ascii(uint8_t byte) {
  return byte >= ' ' && byte < 0x80 && byte != '"' && byte != '\\' && byte != '\'' && byte != '<';
}

/// Paths for these characters: in UTF-8, or as an escape such as \n. Those that need \u get none.
void add_characters(Grammar& grammar, Grammar::Node from, const Ranges& ranges, char quote, Grammar::Node to);

/// Paths for a language's texts of at most `most` characters, and where they start. They use the counter.
Grammar::Node add_texts(Grammar& grammar, const Language& language, int32_t most, char quote,
                        Grammar::Node to);

}  // namespace plancha::text

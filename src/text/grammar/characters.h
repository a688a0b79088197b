#pragma once

#include "text/grammar/automaton.h"

// Characters as a JSON string spells them.
namespace plancha::text {

constexpr char32_t kLastCharacter = 0x10ffff;

/// Whether a JSON string holds this ASCII byte as it is.
inline bool is_plain_ascii(uint8_t byte) { return byte >= ' ' && byte < 0x80 && byte != '"' && byte != '\\'; }

/// Paths for the characters in a range: in UTF-8, or as an escape such as \n. Those that need \u get none.
void add_characters(Grammar& grammar, Grammar::Node from, char32_t low, char32_t high, Grammar::Node to);

/// A rule for strings in which an ECMAScript regular expression finds a match, quotes included.
Grammar::Node add_pattern(Grammar& grammar, std::string_view pattern);

/// A rule for plain texts that match it from end to end.
Grammar::Node add_regex(Grammar& grammar, std::string_view pattern);

/// A pattern for strings of a `format`.
std::string format_pattern(std::string_view format);

}  // namespace plancha::text

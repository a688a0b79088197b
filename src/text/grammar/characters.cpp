#include "text/grammar/characters.h"

#include <algorithm>
#include <map>

#include "text/tokenizer/unicode.h"

namespace plancha::text {
namespace {

using Node = Grammar::Node;

/// Cuts a range past ASCII until each byte of its UTF-8 varies independently of the others.
void add_sequences(Grammar& grammar, Node from, char32_t low, char32_t high, Node to) {
  if (low > high || (low >= 0xd800 && high <= 0xdfff)) return;
  std::vector<char32_t> cuts{0x7ff, 0xd7ff, 0xdfff, 0xffff};
  for (const char32_t tail : {0x3f, 0xfff, 0x3ffff}) {
    if ((low & tail) != 0) cuts.push_back(low | tail);
    if ((high & tail) != tail) cuts.push_back((high & ~tail) - 1);
  }
  for (const char32_t cut : cuts) {
    if (cut < low || cut >= high) continue;
    add_sequences(grammar, from, low, cut, to);
    return add_sequences(grammar, from, cut + 1, high, to);
  }
  std::string first, last;
  append_character(first, low);
  append_character(last, high);
  for (size_t at = 0; at < first.size(); ++at) {
    from = grammar.bytes(from, first[at], last[at], at + 1 == first.size() ? to : Grammar::kNew);
  }
}

void add_ascii(Grammar& grammar, Node from, const Ranges& ranges, char quote, Node to) {
  constexpr std::string_view kEscaped = "\"'\\\b\f\n\r\t", kLetters = "\"'\\bfnrt";
  const auto as_it_is = [&](char32_t character) {
    return quote == kNoQuote || (character >= ' ' && character != '\\' && char(character) != quote);
  };
  Node escape = Grammar::kNew;
  for (const auto& [low, high] : ranges) {
    for (char32_t character = low, last = std::min<char32_t>(high, 0x7f); character <= last; ++character) {
      if (const char32_t first = character; as_it_is(first)) {
        while (character < last && as_it_is(character + 1)) ++character;
        grammar.bytes(from, first, character, to);
      } else if (const size_t index = kEscaped.find(char(character)); index != std::string_view::npos) {
        if (escape == Grammar::kNew) escape = grammar.text(from, "\\");
        grammar.text(escape, kLetters.substr(index, 1), to);
      }
    }
  }
}

bool holds_all_plain(const Ranges& ranges) {
  if (ranges.back().first > 0x80 || ranges.back().second < kLastCharacter) return false;
  for (uint8_t byte = 0; byte < 0x80; ++byte)
    if (is_plain_ascii(byte) && !holds(ranges, byte)) return false;
  return true;
}

}  // namespace

void add_characters(Grammar& grammar, Node from, const Ranges& ranges, char quote, Node to) {
  add_ascii(grammar, from, ranges, quote, to);
  for (const auto& [low, high] : ranges)
    add_sequences(grammar, from, std::max<char32_t>(low, 0x80), high, to);
}

// A character is taken only if the shortest way on from it still fits, so no text runs into a dead end.
Node add_texts(Grammar& grammar, const Language& language, int32_t most, char quote, Node to) {
  const std::vector<int32_t> distances = language.distances();
  const Node first = grammar.add();
  if (distances[Language::kStart] == kUnbounded || distances[Language::kStart] > most) return first;
  for (size_t state = 1; state < language.places.size(); ++state) grammar.add();
  grammar.skip(first + Language::kEnd, to);
  // Paths for all that is past ASCII take some thirty parts, so steps to one state share them.
  std::map<Node, Node> past_ascii;
  for (Language::State state = 0; state < std::ssize(language.places); ++state) {
    const Language::Place& place = language.places[state];
    const Node turn = place.first_turn == Language::kStart ? Grammar::kReturn : first + place.first_turn;
    grammar.places[first + state].first_turn = turn;
    for (const auto& [characters, next] : place.steps) {
      if (distances[next] == kUnbounded) continue;
      if (!characters) {
        grammar.skip(first + state, first + next);
        continue;
      }
      const int32_t limit = most == kUnbounded ? most : most - distances[next];
      const bool is_open_text = next == state && holds_all_plain(*characters);
      Node from = first + state;
      if (most != kUnbounded || is_open_text) from = grammar.count(from, 0, limit);
      grammar.places[from].first_turn = turn;
      if (is_open_text) grammar.places[from].text_limit = std::max(limit, 0);
      const auto [low, high] = characters->back();
      if (is_open_text || turn != Grammar::kReturn || low > 0x80 || high < kLastCharacter) {
        add_characters(grammar, from, *characters, quote, first + next);
        continue;
      }
      add_ascii(grammar, from, *characters, quote, first + next);
      const auto [shared, is_new] = past_ascii.emplace(next, Grammar::kReturn);
      if (is_new) add_sequences(grammar, shared->second = grammar.add(), 0x80, high, first + next);
      grammar.skip(from, shared->second);
    }
  }
  return first;
}

}  // namespace plancha::text

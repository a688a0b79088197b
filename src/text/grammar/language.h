#pragma once

#include <memory>

#include "text/grammar/automaton.h"

namespace plancha::text {

constexpr char32_t kLastCharacter = 0x10ffff;

/// Of characters, rising and apart, each with both its ends.
using Ranges = std::vector<std::pair<char32_t, char32_t>>;
/// From any ranges.
Ranges merged(Ranges ranges);
Ranges opposite(const Ranges& ranges);
bool holds(const Ranges& ranges, char32_t character);

/// A set of texts, as an automaton over characters that need not be deterministic.
class Language {
 public:
  using State = int32_t;
  static constexpr State kStart = 0, kEnd = 1;  // nothing leaves kEnd

  struct Step {
    std::shared_ptr<const Ranges> characters;  // null for a step that takes none
    State to;
  };
  struct Place {
    std::vector<Step> steps;
    State first_turn = kStart;  // as in Grammar::Place
  };

  /// No text. Its size counts against the grammar's limit.
  explicit Language(Grammar& grammar) : grammar_(&grammar) {}
  static Language of(Grammar& grammar, const std::vector<std::string_view>& texts);
  static Language at_least(Grammar& grammar, int32_t characters);
  static Language without(Grammar& grammar, std::string_view part);

  State add();
  /// These return `to`.
  State skip(State from, State to) { return link(from, nullptr, to); }
  State step(State from, Ranges characters, State to);

  Language operator&(const Language& other) const;
  Language operator~() const;
  bool contains(std::string_view text) const;
  bool empty() const { return distances()[kStart] == kUnbounded; }
  /// For each state, the fewest characters from there to the end, or kUnbounded.
  std::vector<int32_t> distances() const;

  std::vector<Place> places{2};

 private:
  using Set = std::vector<State>;

  State link(State from, std::shared_ptr<const Ranges> characters, State to);
  bool rests(State state) const;
  Set closure(Set open) const;
  Set after(const Set& states, char32_t character) const;

  Grammar* grammar_;
};

}  // namespace plancha::text

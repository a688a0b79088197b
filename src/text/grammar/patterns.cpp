#include "text/grammar/patterns.h"

#include <algorithm>
#include <charconv>
#include <map>

#include "text/grammar/schema.h"
#include "text/tokenizer/unicode.h"

namespace plancha::text {
namespace {

constexpr size_t kMaxGroupDepth = 32;

/// Adds paths as it reads. Each function starts at a state and returns where its part ends.
class PatternReader {
 public:
  using State = Language::State;

  PatternReader(Grammar& grammar, std::string_view pattern, Match match)
      : grammar_(grammar), texts_(grammar), pattern_(pattern), match_(match) {}

  Language read() {
    const bool whole = match_ == Match::kWhole;
    do {
      const State last = sequence(take('^') || whole ? Language::kStart : anything(Language::kStart), 0);
      texts_.skip(take('$') || whole ? last : anything(last), Language::kEnd);
    } while (take('|'));
    if (at_ < pattern_.size()) refuse();
    return std::move(texts_);
  }

 private:
  [[noreturn]] void refuse() const {
    grammar_.refuse(
        formatted("the \"pattern\" {} is not supported, near byte {}", json_quote(pattern_), at_));
  }

  bool sees(std::string_view any) const {
    return at_ < pattern_.size() && any.find(pattern_[at_]) != any.npos;
  }

  bool take(char expected) { return sees({&expected, 1}) && ++at_ > 0; }

  char32_t take_character() {
    if (at_ == pattern_.size()) refuse();
    grammar_.grow();
    return next_character(pattern_, at_);
  }

  std::optional<uint32_t> take_number(int base, size_t most_digits) {
    const std::string_view digits = pattern_.substr(at_, most_digits);
    uint32_t number = 0;
    const size_t size =
        std::from_chars(digits.data(), digits.data() + digits.size(), number, base).ptr - digits.data();
    if (base == 16 && size != most_digits) refuse();
    at_ += size;
    return size > 0 ? std::optional(number) : std::nullopt;
  }

  State after(State from) { return texts_.skip(from, texts_.add()); }

  State anything(State from) {
    const State loop = after(from);
    return texts_.step(loop, {{0, kLastCharacter}}, loop);
  }

  State sequence(State from, size_t depth) {
    while (at_ < pattern_.size() && !sees("|)$")) from = repetition(from, depth);
    return from;
  }

  /// An atom is read again for each further time that it may come.
  State repetition(State from, size_t depth) {
    const size_t atom_start = at_;
    State begin = after(from), end = atom(begin, depth);
    const State first_turn = begin;
    const Lengths times = quantifier();
    const size_t rest = at_;
    const State out = texts_.add();
    if (times.least == 0) texts_.skip(from, out);
    for (int32_t done = 1; done <= times.most; ++done) {
      if (done >= times.least) texts_.skip(end, out);
      if (done >= times.least && times.most == kUnbounded) texts_.skip(end, begin);
      if (done >= (times.most == kUnbounded ? times.least : times.most)) break;
      at_ = atom_start;
      end = atom(begin = after(end), depth);
      for (State state = first_turn; state < out; ++state) {
        State& first = texts_.places[state].first_turn;
        if (first == Language::kStart) first = state;
        texts_.places[begin + state - first_turn].first_turn = first;
      }
    }
    at_ = rest;
    return out;
  }

  Lengths quantifier() {
    Lengths times{1, 1};
    if (!sees("*+?{")) return times;
    if (take('{')) {
      const std::optional<uint32_t> least = take_number(10, 6);
      const uint32_t most = take(',') ? take_number(10, 6).value_or(kUnbounded) : least.value_or(0);
      if (!least || *least > most || !take('}')) refuse();
      times = {int32_t(*least), int32_t(most)};
    } else {
      const char32_t sign = take_character();
      times = {sign == '+' ? 1 : 0, sign == '?' ? 1 : kUnbounded};
    }
    take('?');  // being lazy changes which match is found, not whether one is
    return times;
  }

  State atom(State from, size_t depth) {
    if (sees("*+?{^") || depth == kMaxGroupDepth) refuse();
    const State end = texts_.add();
    const bool wide = match_ == Match::kPossibly;
    if (take('.')) {
      const Ranges line_ends =
          wide ? Ranges{{'\n', '\n'}} : Ranges{{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};
      return texts_.step(from, opposite(line_ends), end);
    }
    if (!take('(')) return texts_.step(from, take('[') ? character_class(wide) : character(wide), end);
    if (take('?') && !take(':')) skip_group_name();
    do texts_.skip(sequence(from, depth + 1), end);
    while (take('|'));
    if (!take(')')) refuse();
    return end;
  }

  void skip_group_name() {
    take('P');
    if (!take('<') || sees("=!")) refuse();
    while (take_character() != '>') {
    }
  }

  /// If `wide`, all that any dialect takes; else what every one does.
  Ranges character_class(bool wide) {
    const bool negated = take('^');
    const size_t start = at_;
    Ranges ranges;
    while (at_ == start || !take(']')) {
      if (sees("[]")) refuse();
      Ranges members = character(wide != negated);
      // Beside a class such as \w, a dash is itself.
      if (is_single(members) && sees("-") && !pattern_.substr(at_).starts_with("-]")) {
        take('-');
        const Ranges last = character(false);
        if (!is_single(last) || last[0] < members[0]) refuse();
        members[0].second = last[0].first;
      }
      ranges.insert(ranges.end(), members.begin(), members.end());
    }
    return negated ? opposite(merged(ranges)) : merged(ranges);
  }

  static bool is_single(const Ranges& ranges) {
    return ranges.size() == 1 && ranges[0].first == ranges[0].second;
  }

  static Ranges shorthand(char32_t letter, bool wide) {
    if (letter == 's' && !wide) return {{'\t', '\r'}, {' ', ' '}};
    if (letter == 's') {
      return {{'\t', '\r'},     {0x1c, ' '},      {0x85, 0x85},     {0xa0, 0xa0},
              {0x1680, 0x1680}, {0x2000, 0x200a}, {0x2028, 0x2029}, {0x202f, 0x202f},
              {0x205f, 0x205f}, {0x3000, 0x3000}, {0xfeff, 0xfeff}};
    }
    Ranges ranges{{'0', '9'}};
    if (letter == 'w') ranges.insert(ranges.end(), {{'A', 'Z'}, {'_', '_'}, {'a', 'z'}});
    if (wide) ranges.emplace_back(0x80, kLastCharacter);
    return ranges;
  }

  Ranges character(bool wide) {
    static const std::map<char32_t, char32_t> controls{{'n', '\n'}, {'r', '\r'}, {'t', '\t'}};
    const bool escaped = take('\\');
    char32_t value = take_character();
    if (!escaped) return {{value, value}};
    if (value == 'd' || value == 'w' || value == 's') return shorthand(value, wide);
    if (value == 'D' || value == 'W' || value == 'S') return opposite(shorthand(value | 0x20, !wide));
    if (value == 'x' || value == 'u') {
      value = *take_number(16, value == 'x' ? 2 : 4);
    } else if (controls.contains(value)) {
      value = controls.at(value);
    } else if (value != ' ' && !is_punctuation(value)) {
      refuse();
    }
    return {{value, value}};
  }

  Grammar& grammar_;
  Language texts_;
  std::string_view pattern_;
  Match match_;
  size_t at_ = 0;
};

}  // namespace

Language matching(Grammar& grammar, std::string_view pattern, Match match) {
  return PatternReader(grammar, pattern, match).read();
}

}  // namespace plancha::text

#include "text/grammar/characters.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <optional>

#include "text/grammar/schema.h"
#include "text/tokenizer/unicode.h"

namespace plancha::text {
namespace {

using Node = Grammar::Node;
using Ranges = std::vector<std::pair<char32_t, char32_t>>;

constexpr size_t kMaxPatternBytes = 4096, kMaxGroupDepth = 32;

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

void add_plain_characters(Grammar& grammar, Node from, char32_t low, char32_t high, Node to) {
  if (low < 0x80) grammar.bytes(from, low, std::min<char32_t>(high, 0x7f), to);
  add_sequences(grammar, from, std::max<char32_t>(low, 0x80), high, to);
}

Ranges complement(Ranges ranges, char32_t last) {
  std::ranges::sort(ranges);
  Ranges others;
  char32_t next = 0;
  for (const auto& [low, high] : ranges) {
    if (low > next && next <= last) others.emplace_back(next, std::min<char32_t>(low - 1, last));
    next = std::max<char32_t>(next, high + 1);
  }
  if (next <= last) others.emplace_back(next, last);
  return others;
}

/// Adds paths as it reads. Each function starts at a node and returns where its part ends.
class PatternReader {
 public:
  /// `in_json`: the text is a JSON string's, in which a match is looked for. Else it is plain, and all must
  /// match.
  PatternReader(Grammar& grammar, std::string_view pattern, bool in_json)
      : grammar_(grammar), pattern_(pattern), in_json_(in_json) {}

  Node read(Node from) {
    if (pattern_.size() > kMaxPatternBytes)
      grammar_.refuse(formatted("a \"pattern\" is over {} bytes", kMaxPatternBytes));
    const Node end = grammar_.add();
    do {
      const Node last = sequence(take('^') || !in_json_ ? from : anything(from), 0);
      grammar_.skip(take('$') || !in_json_ ? last : anything(last), end);
    } while (take('|'));
    if (at_ < pattern_.size()) refuse();
    return end;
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

  Node one_of(Node from, const Ranges& ranges, Node to) {
    for (const auto& [low, high] : ranges)
      (in_json_ ? add_characters : add_plain_characters)(grammar_, from, low, high, to);
    return to;
  }

  Node anything(Node from) {
    const Node loop = grammar_.skip(from);
    grammar_.places[loop].text_limit = kUnbounded;
    return one_of(loop, {{0, kLastCharacter}}, loop);
  }

  Node sequence(Node from, size_t depth) {
    while (at_ < pattern_.size() && !sees("|)$")) from = repetition(from, depth);
    return from;
  }

  /// An atom is read again for each further time that it may come.
  Node repetition(Node from, size_t depth) {
    const size_t atom_start = at_;
    Node begin = grammar_.skip(from), end = atom(begin, depth);
    const Node first_turn = begin;
    const Lengths times = quantifier();
    const size_t after = at_;
    const Node out = grammar_.add();
    if (times.least == 0) grammar_.skip(from, out);
    for (int32_t done = 1; done <= times.most; ++done) {
      if (done >= times.least) grammar_.skip(end, out);
      if (done >= times.least && times.most == kUnbounded) grammar_.skip(end, begin);
      if (done >= (times.most == kUnbounded ? times.least : times.most)) break;
      at_ = atom_start;
      end = atom(begin = grammar_.skip(end), depth);
      for (Node node = first_turn; node < out; ++node) {
        Node& first = grammar_.places[node].first_turn;
        if (first == Grammar::kReturn) first = node;
        grammar_.places[begin + node - first_turn].first_turn = first;
      }
    }
    at_ = after;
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

  Node atom(Node from, size_t depth) {
    if (sees("*+?{^") || depth == kMaxGroupDepth) refuse();
    const Node end = grammar_.add();
    if (take('.'))
      return one_of(from, complement({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}, kLastCharacter), end);
    if (!take('(')) return one_of(from, take('[') ? character_class() : character(), end);
    if (take('?') && !take(':')) refuse();
    do grammar_.skip(sequence(from, depth + 1), end);
    while (take('|'));
    if (!take(')')) refuse();
    return end;
  }

  // Dialects disagree on what \d, \w and \s match past ASCII, so their opposites are kept within it.
  Ranges character_class() {
    const bool negated = take('^');
    const size_t start = at_;
    bool has_shorthand = false;
    Ranges ranges;
    while (at_ == start || !take(']')) {
      if (sees("[]")) refuse();
      Ranges members = character();
      if (sees("-") && !pattern_.substr(at_).starts_with("-]")) {
        take('-');
        const Ranges last = character();
        if (!is_single(members) || !is_single(last) || last[0] < members[0]) refuse();
        members[0].second = last[0].first;
      } else {
        has_shorthand = has_shorthand || !is_single(members);
      }
      ranges.insert(ranges.end(), members.begin(), members.end());
    }
    return negated ? complement(ranges, has_shorthand ? 0x7f : kLastCharacter) : ranges;
  }

  static bool is_single(const Ranges& ranges) {
    return ranges.size() == 1 && ranges[0].first == ranges[0].second;
  }

  Ranges character() {
    static const std::map<char32_t, Ranges> escapes{{'d', {{'0', '9'}}},
                                                    {'w', {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}}},
                                                    {'s', {{'\t', '\r'}, {' ', ' '}}},
                                                    {'n', {{'\n', '\n'}}},
                                                    {'r', {{'\r', '\r'}}},
                                                    {'t', {{'\t', '\t'}}}};
    const bool escaped = take('\\');
    char32_t value = take_character();
    if (escaped && escapes.contains(value)) return escapes.at(value);
    if (escaped && (value == 'D' || value == 'W' || value == 'S'))
      return complement(escapes.at(value | 0x20), 0x7f);
    if (escaped && (value == 'x' || value == 'u')) {
      value = *take_number(16, value == 'x' ? 2 : 4);
    } else if (escaped && value != ' ' && !is_punctuation(value)) {
      refuse();
    }
    return {{value, value}};
  }

  Grammar& grammar_;
  std::string_view pattern_;
  bool in_json_;
  size_t at_ = 0;
};

}  // namespace

void add_characters(Grammar& grammar, Node from, char32_t low, char32_t high, Node to) {
  constexpr std::string_view kEscaped = "\"\\\b\f\n\r\t", kLetters = "\"\\bfnrt";
  Node escape = Grammar::kNew;
  for (char32_t character = low; character <= std::min<char32_t>(high, 0x7f); ++character) {
    if (is_plain_ascii(character)) {
      grammar.bytes(from, character, character, to);
    } else if (const size_t index = kEscaped.find(char(character)); index != std::string_view::npos) {
      if (escape == Grammar::kNew) escape = grammar.text(from, "\\");
      grammar.text(escape, kLetters.substr(index, 1), to);
    }
  }
  add_sequences(grammar, from, std::max<char32_t>(low, 0x80), high, to);
}

Node add_pattern(Grammar& grammar, std::string_view pattern) {
  const Node rule = grammar.add();
  grammar.text(PatternReader(grammar, pattern, true).read(grammar.text(rule, "\"")), "\"", Grammar::kReturn);
  return rule;
}

Node add_regex(Grammar& grammar, std::string_view pattern) {
  if (!is_utf8(pattern)) grammar.refuse("it is not UTF-8");
  const Node rule = grammar.add();
  grammar.skip(PatternReader(grammar, pattern, false).read(rule), Grammar::kReturn);
  return rule;
}

std::string format_pattern(std::string_view format) {
  const std::string leap = "(0[48]|[2468][048]|[13579][26])";
  const std::string date =
      R"(([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|)" +
      formatted(R"(([1-9]\d{0}|([2468][048]|[13579][26])00)-02-29))", leap);
  const std::string minutes = R"(([01]\d|2[0-3]):[0-5]\d)", local_time = minutes + R"(:[0-5]\d(\.\d{1,6})?)",
                    time = local_time + "(Z|[+-]" + minutes + ")";
  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))",
                    host = R"(([a-z\d]+(-[a-z\d]+)*\.)+[a-z]{2,24})";
  const std::map<std::string_view, std::string> patterns{
      {"date", date},
      {"time", time},
      {"date-time", date + "T" + time},
      {"time-local", local_time},
      {"date-time-local", date + "T" + local_time},
      {"uuid", R"([\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12})"},
      {"ipv4", octet + R"((\.)" + octet + "){3}"},
      {"email", R"([\w+-]+(\.[\w+-]+)*@)" + host},
      {"uri", "https?://" + host + R"((:\d{1,4})?([/?]([\w/?.~:@&=+,-]|%[\dA-F]{2})*)?(#[\w-]*)?)"}};
  if (!patterns.contains(format)) refuse_schema("the \"format\" {} is not supported", json_quote(format));
  return "^" + patterns.at(format) + "$";
}

}  // namespace plancha::text

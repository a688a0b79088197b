#include "text/grammar/scalars.h"

#include <algorithm>
#include <charconv>

namespace plancha::text {
namespace {

using Wide = __int128;

constexpr Grammar::Node kReturn = Grammar::kReturn;
constexpr int kMaxIndentation = 32;
constexpr int kWholeDigits = 19, kDecimals = 15;

Wide power_of_ten(int exponent) { return exponent == 0 ? 1 : 10 * power_of_ten(exponent - 1); }

/// The least number that the bound admits, in units of its last decimal. It stays within 64 bits.
Wide least_admitted(Bound bound, int decimals) {
  constexpr long double kLargest = INT64_MAX;
  if (bound.value < -kLargest) return -INT64_MAX * power_of_ten(decimals);
  if (bound.value > kLargest) return power_of_ten(kWholeDigits + decimals);
  if (decimals == 0) return Wide(bound.exclusive ? std::floor(bound.value) + 1 : std::ceil(bound.value));
  // A reader rounds the text to a double, and it is that which must be admitted.
  auto least = double(bound.value);
  if (!bound.admits(least)) least = std::nextafter(least, HUGE_VAL);
  const std::string text = formatted("{:.{}f}", least, decimals);
  Wide units = 0;
  for (const char digit : text) {
    if (digit >= '0') units = units * 10 + (least < 0 ? '0' - digit : digit - '0');
  }
  double read = 0;
  std::from_chars(text.data(), text.data() + text.size(), read);
  return read < least ? units + 1 : units;
}

}  // namespace

ScalarRules::ScalarRules(Grammar& grammar) : grammar_(grammar), space_(grammar.add()) {
  grammar.skip(space_, kReturn);
  grammar.text(space_, " ", kReturn);
  const Node indentation = grammar.text(space_, "\n"),
             one_more = grammar.count(indentation, 0, kMaxIndentation);
  grammar.skip(indentation, kReturn);
  grammar.text(one_more, " ", indentation);
  grammar.text(one_more, "\t", indentation);
}

void ScalarRules::add_character(Node from, Node to) {
  add_characters(grammar_, from, 0, kLastCharacter, to);
  const auto any_of = [&](Node at, std::string_view bytes, Node end) {
    for (const char byte : bytes) end = grammar_.bytes(at, byte, byte, end);
    return end;
  };
  const Node escape = grammar_.text(from, "\\"), code = grammar_.text(escape, "u");
  grammar_.text(escape, "/", to);
  // No \uD800 to \uDFFF, as half a pair is no character. Those past U+FFFF are written as they are.
  constexpr std::string_view kHex = "0123456789ABCDEFabcdef";
  const Node two_digits = any_of(any_of(code, "0123456789ABCEFabcef", Grammar::kNew), kHex, Grammar::kNew);
  any_of(any_of(code, "Dd", Grammar::kNew), "01234567", two_digits);
  any_of(any_of(two_digits, kHex, Grammar::kNew), kHex, to);
}

ScalarRules::Node ScalarRules::string_body(Lengths lengths) {
  const auto [known, is_new] = string_bodies_.emplace(lengths, kReturn);
  if (!is_new) return known->second;
  const Node body = known->second = grammar_.add();
  if (lengths.least > lengths.most) return body;
  const Node character = grammar_.count(body, lengths.least, lengths.most);
  grammar_.places[character].text_limit = lengths.most;
  add_character(character, body);
  grammar_.text(grammar_.at_least(body, lengths.least), "\"", kReturn);
  return body;
}

ScalarRules::Node ScalarRules::string(Lengths lengths) {
  const Node rule = grammar_.add();
  grammar_.text(rule, "\"", string_body(lengths));
  return rule;
}

// A tree of the names' plain starts, which is left only by a plain byte that no name has there.
ScalarRules::Node ScalarRules::string_except(const std::set<std::string>& names) {
  if (names.empty()) return string({});
  const Node rule = grammar_.add(), root = grammar_.text(rule, "\"");
  std::map<Node, std::map<uint8_t, Node>> children{{root, {}}};
  std::set<Node> whole_names;
  for (const std::string& name : names) {
    Node node = root;
    const auto end = std::ranges::find_if_not(name, is_plain_ascii);
    for (auto byte = name.begin(); byte != end; ++byte) {
      Node& child = children[node][*byte];
      if (child == kReturn) children[child = grammar_.add()];
      node = child;
    }
    if (end == name.end()) whole_names.insert(node);
  }
  const Node rest = string_body({});
  for (const auto& [node, next] : children) {
    if (!whole_names.contains(node)) grammar_.text(node, "\"", kReturn);
    for (int byte = 0; byte < 0x80; ++byte) {
      if (is_plain_ascii(byte)) grammar_.bytes(node, byte, byte, next.contains(byte) ? next.at(byte) : rest);
    }
  }
  return rule;
}

ScalarRules::Node ScalarRules::literals(const std::vector<std::string_view>& texts) {
  const Node rule = grammar_.add();
  std::map<std::pair<Node, char>, Node> children;
  for (const std::string_view text : texts) {
    Node node = rule;
    for (const char byte : text) {
      Node& child = children[{node, byte}];
      if (child == kReturn) child = grammar_.bytes(node, byte, byte);
      node = child;
    }
    grammar_.skip(node, kReturn);
  }
  return rule;
}

// Few enough digits that a model cannot go on for ever, and that the number is finite as a double.
ScalarRules::Node ScalarRules::any_number() {
  if (any_number_ != Grammar::kNew) return any_number_;
  const auto up_to = [&](Node from, int count, Node to) {
    while (count-- > 0) grammar_.skip(from = grammar_.bytes(from, '0', '9'), to);
    return to;
  };
  any_number_ = grammar_.add();
  const Node sign = grammar_.skip(any_number_, grammar_.text(any_number_, "-"));
  const Node whole = grammar_.text(sign, "0"), first = grammar_.bytes(sign, '1', '9');
  up_to(first, kWholeDigits - 2, grammar_.skip(first, whole));
  const Node fraction = grammar_.skip(whole);
  up_to(grammar_.text(whole, "."), 17, fraction);
  grammar_.skip(fraction, kReturn);
  const Node letter = grammar_.text(fraction, "E", grammar_.text(fraction, "e"));
  up_to(grammar_.text(letter, "+", grammar_.text(letter, "-", grammar_.skip(letter))), 2, kReturn);
  return any_number_;
}

/// `count` more digits, the last `decimals` of them after a point, that make a value from `low` to `high`.
ScalarRules::Node ScalarRules::digits(int count, Wide low, Wide high, int decimals) {
  if (count == 0) return kReturn;
  const auto [known, is_new] = digits_.emplace(std::tuple(count, low, high, decimals), kReturn);
  if (!is_new) return known->second;
  const Node node = known->second = grammar_.add();
  if (count <= decimals && low == 0) grammar_.skip(node, kReturn);
  const Node from = count == decimals ? grammar_.text(node, ".") : node;
  const Wide unit = power_of_ten(count - 1);
  for (int digit = 0; digit < 10; ++digit) {
    const Wide rest_low = std::max<Wide>(low - digit * unit, 0),
               rest_high = std::min(high - digit * unit, unit - 1);
    if (rest_low <= rest_high)
      grammar_.bytes(from, '0' + digit, '0' + digit, digits(count - 1, rest_low, rest_high, decimals));
  }
  return node;
}

void ScalarRules::add_magnitudes(Node from, Wide low, Wide high, int decimals) {
  for (int count = decimals + 1; count <= decimals + kWholeDigits; ++count) {
    const Wide least = std::max(low, count == decimals + 1 ? 0 : power_of_ten(count - 1));
    const Wide most = std::min(high, power_of_ten(count) - 1);
    if (least <= most) grammar_.skip(from, digits(count, least, most, decimals));
  }
}

ScalarRules::Node ScalarRules::number(const Limits& limits) {
  const int decimals = (limits.types & kFraction) != 0 ? kDecimals : 0;
  if (decimals > 0 && limits.lower == Bound() && limits.negated_upper == Bound()) return any_number();
  const Wide low = least_admitted(limits.lower, decimals),
             high = -least_admitted(limits.negated_upper, decimals);
  const Node rule = grammar_.add();
  add_magnitudes(rule, low, high, decimals);
  add_magnitudes(grammar_.text(rule, "-"), std::max<Wide>(-high, 1), -low, decimals);
  return rule;
}

}  // namespace plancha::text

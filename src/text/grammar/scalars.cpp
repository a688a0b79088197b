#include "text/grammar/scalars.h"

#include <algorithm>
#include <charconv>

#include "text/tokenizer/unicode.h"

namespace plancha::text {
namespace {

constexpr Grammar::Node kReturn = Grammar::kReturn;
constexpr int kMaxIndentation = 32;
constexpr int kWholeDigits = 19, kExactDigits = 15;  // that 64 bits and a double hold

// What ValueReader takes for a key with no quotes.
constexpr std::string_view kNotInKeys = "{}[](),:=\"'<";

bool is_bare_key(std::string_view name) {
  return !name.empty() && !name.starts_with(' ') && !name.ends_with(' ') &&
         std::ranges::none_of(name,
                              [](char byte) { return uint8_t(byte) < ' ' || kNotInKeys.contains(byte); });
}

Language bare_keys(Grammar& grammar) {
  Ranges refused{{0, ' '}};
  for (const char sign : kNotInKeys) refused.emplace_back(sign, sign);
  const Ranges letters = opposite(merged(refused));
  Language keys(grammar);
  const Language::State word = keys.step(Language::kStart, letters, keys.add());
  keys.step(keys.step(word, {{' ', ' '}}, keys.add()), letters, word);
  keys.skip(keys.step(word, letters, word), Language::kEnd);
  return keys;
}

/// The least number from `low` on that leaves this remainder.
Wide round_up(Wide low, Wide remainder, Wide step) { return low + ((remainder - low) % step + step) % step; }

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

bool Strings::contains(std::string_view text) const {
  const auto size = int64_t(count_characters(text));
  return size >= lengths.least && size <= lengths.most && (!language || language->contains(text));
}

ScalarRules::ScalarRules(Grammar& grammar, const Notation& notation)
    : grammar_(grammar), notation_(notation), space_(grammar.add()), blanks_(grammar.add()) {
  grammar.skip(space_, kReturn);
  grammar.text(space_, " ", kReturn);
  const Node indentation = grammar.text(space_, "\n"),
             one_more = grammar.count(indentation, 0, kMaxIndentation);
  grammar.skip(indentation, kReturn);
  grammar.text(one_more, " ", indentation);
  grammar.text(one_more, "\t", indentation);

  grammar.skip(blanks_, kReturn);
  const Node blank = grammar.count(blanks_, 0, kMaxBlanks);
  for (const char byte : {' ', '\t', '\n', '\r'}) grammar.bytes(blank, byte, byte, blanks_);
}

void ScalarRules::forget() {
  any_number_ = Grammar::kNew;
  quoted_bodies_.clear();
  raw_bodies_.clear();
  digits_.clear();
}

// Templates with tags leave values that are not strings to Python's str().
bool ScalarRules::takes_python() const {
  return notation_.kind == Notation::Kind::kPython || notation_.kind == Notation::Kind::kTags;
}

bool ScalarRules::has_bare_keys(bool outermost) const {
  return notation_.kind == Notation::Kind::kMarked ||
         (outermost && notation_.kind == Notation::Kind::kPython);
}

void ScalarRules::add_character(Node from, char quote, Node to) {
  add_characters(grammar_, from, {{0, kLastCharacter}}, quote, to);
  const auto any_of = [&](Node at, std::string_view bytes, Node end = Grammar::kNew) {
    for (const char byte : bytes) end = grammar_.bytes(at, byte, byte, end);
    return end;
  };
  const Node escape = grammar_.text(from, "\\"), code = grammar_.text(escape, "u");
  any_of(escape, notation_.kind == Notation::Kind::kPython ? "/\"'" : "/", to);
  // Half of a surrogate pair is no character.
  constexpr std::string_view kHex = "0123456789ABCDEFabcdef";
  const Node two_digits = any_of(any_of(code, "0123456789ABCEFabcef"), kHex), d = any_of(code, "Dd");
  any_of(d, "01234567", two_digits);
  const Node second_half = grammar_.text(any_of(any_of(any_of(d, "89ABab"), kHex), kHex), "\\u");
  any_of(any_of(second_half, "Dd"), "CDEFcdef", two_digits);
  any_of(any_of(two_digits, kHex), kHex, to);
}

ScalarRules::Node ScalarRules::spell(const Strings& strings, char quote, std::string_view end) {
  const Node last = grammar_.add();
  grammar_.text(last, end, kReturn);
  const auto [least, most] = strings.lengths;
  if (least == 0) return add_texts(grammar_, *strings.language, most, quote, last);
  return add_texts(grammar_, *strings.language & Language::at_least(grammar_, least), most, quote, last);
}

ScalarRules::Node ScalarRules::quoted_body(const Strings& strings, char quote) {
  if (strings.language) return spell(strings, quote, {&quote, 1});
  const Lengths lengths = strings.lengths;
  const auto [known, is_new] = quoted_bodies_.try_emplace({lengths, quote});
  if (!is_new) return known->second;
  const Node body = known->second = grammar_.add();
  if (lengths.least > lengths.most) return body;
  const Node character = grammar_.count(body, lengths.least, lengths.most);
  grammar_.places[character].text_limit = lengths.most;
  add_character(character, quote, body);
  if (notation_.kind == Notation::Kind::kPython) {  // its templates escape nothing
    grammar_.bytes(character, '\t', '\n', body);
    const Node backslash = lengths == Lengths() ? grammar_.text(character, "\\") : grammar_.add();
    grammar_.bytes(backslash, 'v', '~', grammar_.bytes(backslash, ' ', 't', body));
  }
  grammar_.text(grammar_.at_least(body, lengths.least), {&quote, 1}, kReturn);
  return body;
}

ScalarRules::Node ScalarRules::raw_body(const Strings& strings, std::string_view closer,
                                        std::string_view padding) {
  const auto make = [&] {
    return spell(strings & Language::without(grammar_, closer), kNoQuote,
                 std::string(padding).append(closer));
  };
  if (strings.language) return make();
  const auto [known, is_new] = raw_bodies_.try_emplace({strings.lengths, closer});
  return is_new ? known->second = make() : known->second;
}

ScalarRules::Node ScalarRules::string(const Strings& strings, StringForm form) {
  const Node rule = grammar_.add();
  const auto add = [&](std::string_view opener, Node body) { grammar_.text(rule, opener, body); };
  if (form == StringForm::kBareText) {
    // Line breaks round the text are dropped, so they must be there if it matters what is left.
    const bool exact = strings.language || strings.lengths != Lengths();
    const std::string_view padding = notation_.own_lines && exact ? "\n" : "";
    add(padding, raw_body(strings, notation_.value_close, padding));
  } else if (form == StringForm::kArgumentKey && notation_.kind == Notation::Kind::kTags) {
    add(notation_.key_open, raw_body(strings & bare_keys(grammar_), notation_.key_close));
  } else {
    add("\"", quoted_body(strings, '"'));
    if (takes_python()) add("'", quoted_body(strings, '\''));
    if (!notation_.quote.empty()) add(notation_.quote, raw_body(strings, notation_.quote));
    if (form != StringForm::kValue && has_bare_keys(form == StringForm::kArgumentKey))
      add("", spell(strings & bare_keys(grammar_), kNoQuote, ""));
  }
  return rule;
}

ScalarRules::Node ScalarRules::key(std::string_view name, bool outermost) {
  const Node rule = grammar_.add();
  const auto add = [&](std::string_view opener, std::string_view text, std::string_view closer) {
    grammar_.text(rule, formatted("{}{}{}", opener, text, closer), kReturn);
  };
  if (outermost && notation_.kind == Notation::Kind::kTags) {
    if (name.contains(notation_.key_close[0]))
      refuse_schema("the model's syntax cannot write the parameter {}", json_quote(name));
    add(notation_.key_open, name, notation_.key_close);
  } else if (has_bare_keys(outermost) && is_bare_key(name)) {
    add("", name, "");
  } else {
    add("", json_quote(name), "");
    if (takes_python() && name.find_first_of("'\\") == name.npos) add("'", name, "'");
  }
  return rule;
}

ScalarRules::Node ScalarRules::values(std::vector<std::string_view> texts) {
  for (const auto& [json, python] : {std::pair("true", "True"), {"false", "False"}, {"null", "None"}})
    if (notation_.kind != Notation::Kind::kJson && std::ranges::count(texts, json) > 0)
      texts.push_back(python);
  return literals(texts);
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

/// `count` more digits, the last `decimals` of them after a point, that make `low`, or a value some steps
/// above it and at most `high`.
ScalarRules::Node ScalarRules::digits(int count, Wide low, Wide high, int decimals, Wide step) {
  if (count == 0) return kReturn;
  const auto [known, is_new] = digits_.emplace(std::tuple(count, low, high, decimals, step), kReturn);
  if (!is_new) return known->second;
  const Node node = known->second = grammar_.add();
  if (count <= decimals && low == 0) grammar_.skip(node, kReturn);
  const Node from = count == decimals ? grammar_.text(node, ".") : node;
  const Wide unit = power_of_ten(count - 1);
  for (int digit = 0; digit < 10; ++digit) {
    const Wide rest_low = round_up(std::max(low, digit * unit), low, step) - digit * unit,
               rest_high = std::min(high - digit * unit, unit - 1);
    if (rest_low <= rest_high)
      grammar_.bytes(from, '0' + digit, '0' + digit, digits(count - 1, rest_low, rest_high, decimals, step));
  }
  return node;
}

void ScalarRules::add_magnitudes(Node from, Wide low, Wide high, int decimals, Wide step) {
  for (int count = decimals + 1; count <= decimals + kWholeDigits; ++count) {
    const Wide least = round_up(std::max(low, count == decimals + 1 ? 0 : power_of_ten(count - 1)), 0, step);
    const Wide most = std::min(high, power_of_ten(count) - 1);
    if (least <= most) grammar_.skip(from, digits(count, least, most, decimals, step));
  }
}

ScalarRules::Node ScalarRules::number(const Limits& limits) {
  int decimals = (limits.types & kFraction) != 0 ? kDecimals : 0;
  if (decimals > 0 && limits.step == 0 && limits.lower == Bound() && limits.negated_upper == Bound())
    return any_number();
  Wide step = 1, largest = power_of_ten(kWholeDigits + decimals);
  if (limits.step != 0) {
    // A reader may take it for a double, and must still find it a multiple.
    if (decimals > 0) largest = power_of_ten(kExactDigits) - 1;
    step = decimals > 0 ? limits.step : common_multiple(limits.step, power_of_ten(kDecimals));
    for (decimals = kDecimals; decimals > 0 && step % 10 == 0; --decimals) step /= 10;
  }
  const Wide low = std::max(least_admitted(limits.lower, decimals), -largest),
             high = std::min(-least_admitted(limits.negated_upper, decimals), largest);
  const Node rule = grammar_.add();
  add_magnitudes(rule, low, high, decimals, step);
  add_magnitudes(grammar_.text(rule, "-"), std::max<Wide>(-high, 1), -low, decimals, step);
  return rule;
}

}  // namespace plancha::text

#pragma once

#include <map>
#include <tuple>

#include "text/grammar/characters.h"
#include "text/grammar/patterns.h"
#include "text/grammar/schema.h"
#include "text/reply_layout.h"

namespace plancha::text {

/// The strings of a length that are in a language, if there is one.
struct Strings {
  std::optional<Language> language;
  Lengths lengths;

  Strings operator&(const Language& other) const { return {language ? *language & other : other, lengths}; }
  bool contains(std::string_view text) const;
};

enum class StringForm {
  kValue,
  kBareText,  // between tags, with the closing one
  kKey,
  kArgumentKey,  // of the outermost object
};

/// The rules for white space, strings and numbers in a notation. Each is added to the grammar once, and
/// shared.
class ScalarRules {
 public:
  using Node = Grammar::Node;

  explicit ScalarRules(Grammar& grammar, const Notation& notation = {});

  const Notation& notation() const { return notation_; }
  /// Nothing, a space, or a new line and its indentation: so a model cannot pad for ever.
  Node space() const { return space_; }
  /// Up to kMaxBlanks of any kind.
  Node blanks() const { return blanks_; }
  Node string(const Strings& strings, StringForm form);
  /// One name, as StringForm::kKey or, if `outermost`, kArgumentKey.
  Node key(std::string_view name, bool outermost);
  Node number(const Limits& limits);
  /// One of these texts.
  Node literals(const std::vector<std::string_view>& texts);
  /// One of these JSON values, in each way that the notation spells it.
  Node values(std::vector<std::string_view> texts);

  /// After a failure, which may have left rules half made.
  void forget();

 private:
  bool takes_python() const;
  bool has_bare_keys(bool outermost) const;
  /// What follows a string's opening quote.
  Node quoted_body(const Strings& strings, char quote);
  /// Text with no escapes and no `closer` in it, then `padding` and the closer.
  Node raw_body(const Strings& strings, std::string_view closer, std::string_view padding = "");
  Node spell(const Strings& strings, char quote, std::string_view end);
  void add_character(Node from, char quote, Node to);
  Node any_number();
  void add_magnitudes(Node from, Wide low, Wide high, int decimals, Wide step);
  Node digits(int count, Wide low, Wide high, int decimals, Wide step);

  Grammar& grammar_;
  Notation notation_;
  Node space_, blanks_, any_number_ = Grammar::kNew;
  std::map<std::pair<Lengths, char>, Node> quoted_bodies_;
  std::map<std::pair<Lengths, std::string_view>, Node> raw_bodies_;
  std::map<std::tuple<int, Wide, Wide, int, Wide>, Node> digits_;
};

}  // namespace plancha::text

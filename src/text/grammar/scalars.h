#pragma once

#include <map>
#include <set>
#include <tuple>

#include "text/grammar/characters.h"
#include "text/grammar/schema.h"

namespace plancha::text {

/// The rules for white space, strings and numbers. Each is added to the grammar once, and shared.
class ScalarRules {
 public:
  using Node = Grammar::Node;

  explicit ScalarRules(Grammar& grammar);

  /// Nothing, a space, or a new line and its indentation: so a model cannot pad for ever.
  Node space() const { return space_; }
  Node string(Lengths lengths);
  /// A string that is none of these, however they are escaped.
  Node string_except(const std::set<std::string>& names);
  Node number(const Limits& limits);
  /// One of these texts.
  Node literals(const std::vector<std::string_view>& texts);

 private:
  using Wide = __int128;

  /// What follows a string's opening quote.
  Node string_body(Lengths lengths);
  void add_character(Node from, Node to);
  Node any_number();
  void add_magnitudes(Node from, Wide low, Wide high, int decimals);
  Node digits(int count, Wide low, Wide high, int decimals);

  Grammar& grammar_;
  Node space_, any_number_ = Grammar::kNew;
  std::map<Lengths, Node> string_bodies_;
  std::map<std::tuple<int, Wide, Wide, int>, Node> digits_;
};

}  // namespace plancha::text

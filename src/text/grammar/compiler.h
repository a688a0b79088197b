#pragma once

#include <queue>
#include <set>

#include "text/grammar/scalars.h"

namespace plancha::text {

/// Adds one schema to a grammar. A rule is made for each set of schemas that some value must satisfy
/// together. That is how $ref, allOf and anyOf combine with the keywords beside them. A rule may allow fewer
/// texts than its schemas, never more.
class SchemaCompiler {
 public:
  using Node = Grammar::Node;

  SchemaCompiler(Grammar& grammar, ScalarRules& scalars) : grammar_(grammar), scalars_(scalars) {}

  /// A rule for a JSON text.
  Node compile(std::string_view schema);
  /// A rule for a call's arguments, in the scalars' notation. Properties may come in any order.
  Node compile(const Tool& tool, Grammar::TypedValues& typed_values);

 private:
  using List = Schema::List;
  /// Where a value stands.
  enum class Position {
    kValue,
    kArguments,
    kBareText,  // between tags, if it is a string; the rule takes the closing tag too
    kTyped,     // between tags, if it is not
  };
  struct Pending {
    Node node;
    List schemas;
    Position position;
  };
  struct Member {
    Node key, value;  // rules
    bool required = false;
  };
  class ObjectWriter;

  // compiler.cpp
  Node finish(const Schema& root, Position position);
  void spend(size_t work) { grammar_.work(work + 1); }
  List expand(const List& schemas);
  Node rule(const List& schemas, Position position = Position::kValue);
  Node space(Node from, Node to = Grammar::kNew) { return grammar_.call(from, scalars_.space(), to); }
  void define(const Pending& rule);
  void add_choice(const Pending& rule, const Schema& choice);
  bool differ_in_values(const List& first, const List& second);
  bool are_disjoint(const List& first, const List& second);
  const Language& language_of(const std::string& pattern, Match match = Match::kSurely);
  std::optional<std::vector<const Literal*>> values_of(const List& schemas, unsigned types);
  void add_values(const Pending& rule, const std::vector<const Literal*>& values);
  Strings strings_of(const List& schemas);
  Node string_rule(const List& schemas, StringForm form);
  void add_array(Node node, const List& schemas, const Limits& limits);

  // objects.cpp
  List property(const List& schemas, const std::string& name);
  Strings names_of(const List& schemas);
  Node member_value(const List& parts, Position position, const std::optional<std::string>& name);
  std::vector<Member> other_members(const Pending& rule, Strings names, bool unmatched);
  void add_object(const Pending& rule, Lengths sizes);

  Grammar& grammar_;
  ScalarRules& scalars_;
  bool lenient_ = false;
  Grammar::TypedValues* typed_values_ = nullptr;  // set for a tool
  std::map<std::pair<List, Position>, Node> rules_;
  std::map<std::pair<std::string_view, Match>, Language> languages_;
  std::map<std::tuple<std::set<std::string_view>, Lengths, StringForm>, Node> strings_;
  std::queue<Pending> queue_;
};

}  // namespace plancha::text

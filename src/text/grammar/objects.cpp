// The schema compiler's rules for objects.
#include <algorithm>
#include <ranges>

#include "text/grammar/compiler.h"

namespace plancha::text {

/// Writes an object's paths: its brackets and commas, and which members may follow which.
class SchemaCompiler::ObjectWriter {
 public:
  static constexpr int kBits = 31;  // of the counter

  ObjectWriter(SchemaCompiler& compiler, const Pending& rule, const std::vector<Member>& others,
               bool distinct)
      : grammar_(compiler.grammar_), scalars_(compiler.scalars_), distinct_(distinct) {
    const Notation& notation = scalars_.notation();
    const bool outermost = rule.position == Position::kArguments;
    tags_ = outermost && notation.kind == Notation::Kind::kTags;
    keywords_ = outermost && notation.kind == Notation::Kind::kPython;
    if (tags_) grammar_.text(grammar_.call(close_, scalars_.blanks()), notation.close, Grammar::kReturn);
    if (!tags_) grammar_.skip(sign(space(close_), keywords_ ? ")" : "}", Grammar::kCloses), Grammar::kReturn);
    for (const Member& member : others) grammar_.skip(other_, body(member, last_.later));
  }

  /// Each member once. Past kBits of them, those that are not required may repeat.
  void any_order(Node node, std::vector<Member> members) {
    std::ranges::stable_partition(members, &Member::required);
    int32_t required = 0;
    for (int index = 0; const Member& member : members) {
      const int32_t bit = index < kBits ? 1 << index++ : 0;
      lead_to(last_, body(member, last_.later), [&](Node from) { return grammar_.claim(from, bit); });
      if (!member.required) continue;
      required |= bit;
      node = grammar_.needs(grammar_.needs(node, member.key), member.value);
    }
    lead_to(last_, other_, std::identity());
    for (const Node from : {last_.first, last_.later}) grammar_.has_claimed(from, required, close_);
    open(node, last_);
  }

  /// `optional` is how many may come that are not required. They are counted.
  void in_order(Node node, const std::vector<Member>& members, Lengths optional, bool has_others) {
    const auto counted = [&](Node from) { return grammar_.count(from, optional.least, optional.most); };
    lead_to(last_, other_, counted);
    for (const Node from : {last_.first, last_.later}) grammar_.at_least(from, optional.least, close_);
    Ahead next = last_;
    int32_t left = 0;
    for (const Member& member : members | std::views::reverse) {
      const Ahead own{grammar_.add(), grammar_.add()};
      lead_to(own, body(member, next.later),
              [&](Node from) { return member.required ? from : counted(from); });
      if (!member.required) {
        const int32_t needed = has_others ? 0 : optional.least - left;
        grammar_.at_least(own.first, needed, next.first);
        grammar_.at_least(own.later, needed, next.later);
        ++left;
      }
      next = own;
    }
    open(optional.least > left ? grammar_.needs(node, other_) : node, next);
  }

 private:
  /// Before a member, with none and with some behind. Which one comes is settled before its comma, so that a
  /// comma never leads nowhere.
  struct Ahead {
    Node first, later;
  };

  Node space(Node from, Node to = Grammar::kNew) { return grammar_.call(from, scalars_.space(), to); }

  Node sign(Node from, std::string_view text, uint8_t events) {
    return grammar_.mark(grammar_.text(from, text), distinct_ ? events : 0);
  }

  void open(Node node, Ahead ahead) {
    grammar_.skip(tags_ ? node : sign(node, keywords_ ? "(" : "{", Grammar::kOpens), ahead.first);
  }

  Node body(const Member& member, Node to) {
    const Node start = grammar_.add();
    const Node key_end =
        grammar_.call(grammar_.call(start, tags_ ? scalars_.blanks() : scalars_.space()), member.key);
    grammar_.call(tags_ ? key_end : space(sign(key_end, keywords_ ? "=" : ":", Grammar::kEndsItem)),
                  member.value, to);
    return start;
  }

  template <class Guard>
  void lead_to(Ahead ahead, Node body, Guard guard) {
    grammar_.skip(guard(ahead.first), body);
    const Node later = guard(ahead.later);
    grammar_.skip(tags_ ? later : sign(later, ",", Grammar::kBeginsItem), body);
  }

  Grammar& grammar_;
  ScalarRules& scalars_;
  bool distinct_, tags_, keywords_;
  Node close_ = grammar_.add(), other_ = grammar_.add();
  Ahead last_{grammar_.add(), grammar_.add()};
};

Schema::List SchemaCompiler::property(const List& schemas, const std::string& name) {
  List parts;
  for (const Schema* schema : schemas) {
    bool described = schema->properties.contains(name);
    if (described) parts.push_back(schema->properties.at(name));
    for (const auto& [pattern, value] : schema->pattern_properties) {
      if (language_of(pattern, Match::kPossibly).contains(name)) parts.push_back(value);
      described = described || language_of(pattern).contains(name);
    }
    if (!described) parts.push_back(schema->other_properties);
  }
  return parts;
}

Strings SchemaCompiler::names_of(const List& schemas) {
  List parts;
  for (const Schema* schema : schemas) parts.push_back(schema->property_names);
  parts = expand(parts);
  if (std::ranges::any_of(parts, [](const Schema* part) { return !part->branches.empty(); }))
    refuse_schema("\"propertyNames\" is not supported with \"anyOf\" or \"oneOf\" in it");
  if ((limits_of(parts).types & kString) == 0) return {Language(grammar_)};
  const auto values = values_of(parts, kString);
  if (!values) return strings_of(parts);
  std::vector<std::string_view> texts;
  for (const Literal* value : *values) texts.push_back(value->text);
  return {Language::of(grammar_, texts)};
}

Grammar::Node SchemaCompiler::member_value(const List& parts, Position position,
                                           const std::optional<std::string>& name) {
  const Notation& notation = scalars_.notation();
  if (position != Position::kArguments || notation.kind != Notation::Kind::kTags) return rule(parts);
  const Node value = grammar_.add(), typed = grammar_.add();
  space(grammar_.call(space(typed), rule(parts, Position::kTyped)), Grammar::kReturn);
  const auto [known, is_new] = typed_values_->emplace(name, Grammar::kReturn);
  if (is_new) known->second = grammar_.add();
  grammar_.skip(known->second, typed);
  grammar_.text(grammar_.call(value, typed), notation.value_close, Grammar::kReturn);
  grammar_.skip(value, rule(parts, Position::kBareText));
  return value;
}

// A name that may match several patterns gets a value that fits all those that overlap.
std::vector<SchemaCompiler::Member> SchemaCompiler::other_members(const Pending& rule, Strings names,
                                                                  bool unmatched) {
  const StringForm form = rule.position == Position::kArguments ? StringForm::kArgumentKey : StringForm::kKey;
  std::vector<Member> members;
  const auto add = [&](const Strings& keys, List parts, const Schema* owner) {
    for (const Schema* schema : rule.schemas)
      if (schema != owner) parts.push_back(schema->other_properties);
    if (limits_of(expand(parts)).types != 0)
      members.push_back({scalars_.string(keys, form), member_value(parts, rule.position, {})});
  };
  Strings rest = names;
  for (const Schema* owner : rule.schemas) {
    for (const auto& own : owner->pattern_properties) {
      const Strings matched = names & language_of(own.first);
      Strings alone = matched;
      List overlapping{own.second};
      for (const Schema* schema : rule.schemas) {
        for (const auto& other : schema->pattern_properties) {
          const Language& its = language_of(other.first, Match::kPossibly);
          if (&other == &own || (*matched.language & its).empty()) continue;
          alone = alone & ~its;
          overlapping.push_back(other.second);
        }
      }
      add(alone, {own.second}, owner);
      if (overlapping.size() > 1) add(matched, overlapping, owner);
      if (unmatched) rest = rest & ~language_of(own.first, Match::kPossibly);
    }
  }
  if (unmatched) add(rest, {}, nullptr);
  return members;
}

// Other properties follow those named only if the schema names none, or asks for them.
void SchemaCompiler::add_object(const Pending& rule, Lengths sizes) {
  const List& schemas = rule.schemas;
  const bool outermost = rule.position == Position::kArguments;
  std::vector<std::string_view> order;
  std::set<std::string_view> named, required;
  const auto mention = [&](std::string_view name) {
    spend(name.size());
    if (named.insert(name).second) order.push_back(name);
  };
  bool lists_properties = false, asks_for_others = false, has_patterns = false;
  for (const Schema* schema : schemas) {
    if (schema->property_order) std::ranges::for_each(*schema->property_order, mention);
    // Within a tool's arguments, an empty list is how many programs say that anything goes.
    lists_properties |= schema->property_order && (!lenient_ || outermost || !schema->properties.empty());
    has_patterns |= !schema->pattern_properties.empty();
    asks_for_others |= schema->other_properties != nullptr && schema->other_properties->limits.types != 0;
  }
  for (const Schema* schema : schemas) {
    std::ranges::for_each(schema->required, mention);
    required.insert(schema->required.begin(), schema->required.end());
  }

  Strings names = names_of(schemas);
  std::vector<Member> members;
  for (const std::string_view view : order) {
    const std::string name(view);
    const List parts = property(schemas, name);
    if (names.contains(name) && limits_of(expand(parts)).types != 0) {
      members.push_back(
          {scalars_.key(name, outermost), member_value(parts, rule.position, name), required.contains(name)});
    } else if (required.contains(name)) {
      return;
    }
  }

  const auto least = int32_t(required.size()), listed = int32_t(members.size());
  if (sizes.most < std::max(sizes.least, least)) return;
  const bool needs_others = sizes.least > listed, has_few_names = names.language.has_value();
  const bool unmatched = asks_for_others || (!has_patterns && (!lists_properties || needs_others));
  std::vector<Member> others;
  if (unmatched || has_patterns)
    others = other_members(rule, order.empty() ? names : names & ~Language::of(grammar_, order), unmatched);
  // A name that came twice would count once.
  const bool counts_others = !others.empty() && sizes.least > least + 1;
  if (counts_others && outermost && scalars_.notation().kind == Notation::Kind::kTags)
    refuse_schema("\"minProperties\" is not supported for parameters that have no names");
  ObjectWriter writer(*this, rule, others, counts_others || has_few_names);
  if (typed_values_ != nullptr && sizes == Lengths() && least <= ObjectWriter::kBits)
    return writer.any_order(rule.node, std::move(members));
  writer.in_order(
      rule.node, members,
      {std::max(sizes.least - least, 0), sizes.most == kUnbounded ? kUnbounded : sizes.most - least},
      !others.empty());
}

}  // namespace plancha::text

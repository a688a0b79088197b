#include "text/grammar/compiler.h"

#include <algorithm>
#include <unordered_set>

#include "text/grammar.h"
#include "text/grammar/states.h"
#include "text/tokenizer/unicode.h"

namespace plancha::text {
namespace {

using List = Schema::List;

bool describes_objects(const Schema* schema) {
  return schema->property_order || !schema->required.empty() || schema->other_properties != nullptr ||
         schema->property_names != nullptr || !schema->pattern_properties.empty() ||
         schema->limits.members != Lengths();
}

bool describes_arrays(const Schema* schema) {
  return !schema->first_items.empty() || schema->other_items != nullptr ||
         schema->limits.items != Lengths() || schema->limits.distinct_items;
}

bool has_values(const Schema* schema) { return schema->values.has_value(); }

bool admits(const Limits& limits, const Literal& value) {
  if ((limits.types & value.type) == 0) return false;
  if (value.type == kString)
    return value.number >= limits.characters.least && value.number <= limits.characters.most;
  if (value.type != kInteger && value.type != kFraction) return true;
  const std::optional<Wide> units = in_units(value.number);
  return limits.lower.admits(value.number) && limits.negated_upper.admits(-value.number) &&
         (limits.step == 0 || (units && *units % limits.step == 0));
}

List with(List schemas, const Schema* another) {
  schemas.push_back(another);
  return schemas;
}

List item(const List& schemas, size_t index) {
  List parts;
  for (const Schema* schema : schemas)
    parts.push_back(index < schema->first_items.size() ? schema->first_items[index] : schema->other_items);
  return parts;
}

template <class Add>
std::shared_ptr<const Grammar> compile_text(std::string_view source, Add add_rule) {
  auto grammar = std::make_shared<Grammar>();
  grammar->source = source;
  grammar->start = add_rule(*grammar);
  grammar->prune();
  if (States states(*grammar); !states.can_go_on(states.start(grammar->start)))
    grammar->refuse("it leaves nothing to write");
  return grammar;
}

}  // namespace

Grammar::Node SchemaCompiler::compile(std::string_view schema) {
  const Node start = grammar_.add();
  grammar_.call(space(start), finish(parse_schema(schema, false).front(), Position::kValue),
                Grammar::kReturn);
  return start;
}

Grammar::Node SchemaCompiler::compile(const Tool& tool, Grammar::TypedValues& typed_values) {
  lenient_ = !tool.strict;
  typed_values_ = &typed_values;
  return finish(parse_schema(tool.schema, lenient_).front(), Position::kArguments);
}

Grammar::Node SchemaCompiler::finish(const Schema& root, Position position) {
  const Node start = rule({&root}, position);
  for (; !queue_.empty(); queue_.pop()) define(queue_.front());
  return start;
}

/// With all that they imply, each once. Null schemas are left out.
List SchemaCompiler::expand(const List& schemas) {
  List all;
  std::unordered_set<const Schema*> seen{nullptr};
  for (List open(schemas.rbegin(), schemas.rend()); !open.empty();) {
    const Schema* schema = open.back();
    open.pop_back();
    spend(0);
    if (!seen.insert(schema).second) continue;
    all.push_back(schema);
    open.insert(open.end(), schema->all_of.rbegin(), schema->all_of.rend());
  }
  return all;
}

/// The rule is defined later, so it may refer to itself.
Grammar::Node SchemaCompiler::rule(const List& schemas, Position position) {
  List all = expand(schemas), key = all;
  std::ranges::sort(key);
  const auto [known, is_new] = rules_.try_emplace({std::move(key), position});
  if (is_new) queue_.push({known->second = grammar_.add(), std::move(all), position});
  return known->second;
}

void SchemaCompiler::define(const Pending& rule) {
  const List& schemas = rule.schemas;
  const std::unordered_set<const Schema*> present(schemas.begin(), schemas.end());
  for (const Schema* choice : schemas) {
    spend(choice->branches.size());
    const auto is_taken = [&](const Schema* branch) { return present.contains(branch); };
    if (!choice->branches.empty() && std::ranges::none_of(choice->branches, is_taken))
      return add_choice(rule, *choice);
  }
  const unsigned possible = rule.position == Position::kArguments  ? unsigned(kObject)
                            : rule.position == Position::kBareText ? unsigned(kString)
                            : rule.position == Position::kTyped    ? kAnyType & ~kString
                                                                   : unsigned(kAnyType);
  if (const auto values = values_of(schemas, possible)) return add_values(rule, *values);
  Limits limits = limits_of(schemas);
  // Whoever lists properties or items and no type wants an object or an array.
  const unsigned implied = (std::ranges::any_of(schemas, describes_objects) ? unsigned(kObject) : 0) |
                           (std::ranges::any_of(schemas, describes_arrays) ? unsigned(kArray) : 0);
  if (limits.types == kAnyType && implied != 0) limits.types = implied;
  limits.types &= possible;
  const StringForm form = rule.position == Position::kBareText ? StringForm::kBareText : StringForm::kValue;
  if ((limits.types & kNull) != 0) grammar_.skip(rule.node, scalars_.values({"null"}));
  if ((limits.types & kBoolean) != 0) grammar_.skip(rule.node, scalars_.values({"true", "false"}));
  if ((limits.types & kInteger) != 0) grammar_.skip(rule.node, scalars_.number(limits));
  if ((limits.types & kString) != 0) grammar_.skip(rule.node, string_rule(schemas, form));
  if ((limits.types & kArray) != 0) add_array(rule.node, schemas, limits);
  if ((limits.types & kObject) != 0) add_object(rule, limits.members);
}

void SchemaCompiler::add_choice(const Pending& own, const Schema& choice) {
  const List& branches = choice.branches;
  for (size_t index = 0; index < branches.size(); ++index) {
    const List taken = with(own.schemas, branches[index]);
    grammar_.skip(own.node, rule(taken, own.position));
    for (size_t other = 0; choice.exclusive && !lenient_ && other < index; ++other) {
      if (!are_disjoint(expand(taken), expand(with(own.schemas, branches[other])))) {
        refuse_schema(
            "\"oneOf\" is supported only if its branches differ in type, or in a constant; use \"anyOf\"");
      }
    }
  }
}

bool SchemaCompiler::differ_in_values(const List& first, const List& second) {
  std::set<std::string> values;
  const auto left = std::ranges::find_if(first, has_values), right = std::ranges::find_if(second, has_values);
  if (left == first.end() || right == second.end()) return false;
  const auto identity = [&](const Literal& value) {
    spend(value.json.size());
    return json_identity(value.json);
  };
  for (const Literal& value : *(*left)->values) values.insert(identity(value));
  return std::ranges::none_of(*(*right)->values,
                              [&](const Literal& value) { return values.contains(identity(value)); });
}

/// True only if no value can satisfy both.
bool SchemaCompiler::are_disjoint(const List& first, const List& second) {
  const unsigned common = limits_of(first).types & limits_of(second).types;
  if (common == 0 || differ_in_values(first, second)) return true;
  const auto declared = [&](const List& schemas, const std::string& name) {
    List parts;
    for (const Schema* schema : schemas)
      if (schema->properties.contains(name)) parts.push_back(schema->properties.at(name));
    return expand(parts);
  };
  const auto tells_apart = [&](const std::string& name) {
    return differ_in_values(declared(first, name), declared(second, name));
  };
  return common == kObject && std::ranges::any_of(first, [&](const Schema* schema) {
           return std::ranges::any_of(schema->required, tells_apart);
         });
}

const Language& SchemaCompiler::language_of(const std::string& pattern, Match match) {
  const std::pair<std::string_view, Match> key(pattern, match);
  if (const auto known = languages_.find(key); known != languages_.end()) return known->second;
  try {
    return languages_.emplace(key, matching(grammar_, pattern, match)).first->second;
  } catch (const Error&) {
    if (!lenient_) throw;
    return languages_.emplace(key, Language::at_least(grammar_, 0)).first->second;
  }
}

/// Those of `enum` and `const` that pass every other keyword, if there are such lists.
std::optional<std::vector<const Literal*>> SchemaCompiler::values_of(const List& schemas, unsigned types) {
  const auto listing = std::ranges::find_if(schemas, has_values);
  if (listing == schemas.end()) return {};
  const Limits limits = limits_of(schemas);
  const unsigned described = (std::ranges::any_of(schemas, describes_objects) ? unsigned(kObject) : 0) |
                             (std::ranges::any_of(schemas, describes_arrays) ? unsigned(kArray) : 0);
  std::vector<const Literal*> values;
  for (const Literal& value : *(*listing)->values) {
    if ((value.type & types) == 0 || !admits(limits, value)) continue;
    if ((value.type & described) != 0 && !lenient_) {
      refuse_schema(
          "\"enum\" or \"const\" with objects or arrays is not supported beside keywords for their members");
    }
    values.push_back(&value);
  }
  for (const Schema* schema : schemas) {
    for (const std::string& pattern : schema->patterns) {
      spend(values.size());
      std::erase_if(values, [&](const Literal* value) {
        return value->type == kString && !language_of(pattern).contains(value->text);
      });
    }
    if (!schema->values) continue;
    std::unordered_set<std::string_view> listed;
    for (const Literal& value : *schema->values) spend(listed.insert(value.json).first->size());
    std::erase_if(values, [&](const Literal* value) { return !listed.contains(value->json); });
  }
  return values;
}

void SchemaCompiler::add_values(const Pending& rule, const std::vector<const Literal*>& values) {
  const Notation::Kind kind = scalars_.notation().kind;
  if (rule.position == Position::kArguments &&
      (kind == Notation::Kind::kPython || kind == Notation::Kind::kTags))
    refuse_schema("\"enum\" or \"const\" is not supported for all of a call's arguments");
  std::vector<std::string_view> json, strings;
  for (const Literal* value : values) {
    if (rule.position != Position::kBareText) json.push_back(value->json);
    if (value->type == kString && kind != Notation::Kind::kJson) strings.push_back(value->text);
  }
  grammar_.skip(rule.node, scalars_.values(json));
  const StringForm form = rule.position == Position::kBareText ? StringForm::kBareText : StringForm::kValue;
  if (!strings.empty()) grammar_.skip(rule.node, scalars_.string({Language::of(grammar_, strings)}, form));
}

Strings SchemaCompiler::strings_of(const List& schemas) {
  Strings strings{.lengths = limits_of(schemas).characters};
  std::set<std::string_view> seen;
  for (const Schema* schema : schemas)
    for (const std::string& pattern : schema->patterns)
      if (seen.insert(pattern).second) strings = strings & language_of(pattern);
  return strings;
}

Grammar::Node SchemaCompiler::string_rule(const List& schemas, StringForm form) {
  std::set<std::string_view> patterns;
  for (const Schema* schema : schemas) {
    spend(schema->patterns.size());
    patterns.insert(schema->patterns.begin(), schema->patterns.end());
  }
  const auto [known, is_new] = strings_.try_emplace({patterns, limits_of(schemas).characters, form});
  return is_new ? known->second = scalars_.string(strings_of(schemas), form) : known->second;
}

void SchemaCompiler::add_array(Node node, const List& schemas, const Limits& limits) {
  const Lengths lengths = limits.items;
  if (lengths.least > lengths.most) return;
  int32_t listed = 0;
  for (const Schema* schema : schemas) listed = std::max(listed, int32_t(schema->first_items.size()));
  if (limits.distinct_items && listed == 0) {
    const List items = expand(item(schemas, 0));
    const auto values = values_of(items, kAnyType);
    const int64_t kinds = values ? std::ssize(*values) : limits_of(items).types == kBoolean ? 2 : kUnbounded;
    if (lengths.least > kinds) return;
  }
  const auto sign = [&](Node from, std::string_view text, int events) {
    return grammar_.mark(grammar_.text(from, text), limits.distinct_items ? events : 0);
  };
  const auto comma = [&](Node from) { return sign(from, ",", Grammar::kEndsItem | Grammar::kBeginsItem); };
  const Node close = grammar_.add();
  grammar_.skip(sign(space(close), "]", Grammar::kEndsItem | Grammar::kCloses), Grammar::kReturn);
  // Items with schemas of their own come one by one, and then a loop that counts its turns.
  Node at = sign(node, "[", Grammar::kOpens);
  for (int32_t index = 0; index <= std::min(listed, lengths.most); ++index) {
    if (index >= lengths.least) grammar_.skip(at, close);
    if (index == lengths.most) return;
    at = grammar_.call(space(index == 0 ? at : comma(at)), rule(item(schemas, index)));
  }
  const int32_t least = std::max(lengths.least - listed - 1, 0);
  const Node another =
      grammar_.count(at, least, lengths.most == kUnbounded ? kUnbounded : lengths.most - listed - 1);
  grammar_.call(space(comma(another)), rule(item(schemas, listed)), at);
  grammar_.at_least(at, least, close);
}

std::shared_ptr<const Grammar> compile_regex(std::string_view pattern) {
  return compile_text("regex", [&](Grammar& grammar) {
    if (!is_utf8(pattern)) grammar.refuse("it is not UTF-8");
    if (pattern.size() > kMaxPatternBytes) grammar.refuse(formatted("it is over {} bytes", kMaxPatternBytes));
    return add_texts(grammar, matching(grammar, pattern, Match::kWhole), kUnbounded, kNoQuote,
                     Grammar::kReturn);
  });
}

std::shared_ptr<const Grammar> compile_choices(const std::vector<std::string>& texts) {
  return compile_text("choices", [&](Grammar& grammar) {
    return ScalarRules(grammar).literals({texts.begin(), texts.end()});
  });
}

std::shared_ptr<const Grammar> compile_schema(std::string_view schema) {
  auto grammar = std::make_shared<Grammar>();
  ScalarRules scalars(*grammar);
  grammar->start = SchemaCompiler(*grammar, scalars).compile(schema);
  if (!grammar->prune()) refuse_schema("no value satisfies it");
  return grammar;
}

}  // namespace plancha::text

#include <algorithm>
#include <queue>
#include <unordered_set>

#include "text/grammar.h"
#include "text/grammar/scalars.h"
#include "text/grammar/states.h"

// A rule is made for each set of schemas that some value must satisfy together. That is how $ref, allOf
// and anyOf combine with the keywords beside them. A rule may allow fewer texts than its schemas, never more.
namespace plancha::text {
namespace {

using Node = Grammar::Node;
using List = Schema::List;

constexpr int64_t kMaxCompilerWork = 1 << 22;

Limits limits_of(const List& schemas) {
  Limits limits;
  for (const Schema* schema : schemas) limits.narrow(schema->limits);
  return limits;
}

bool describes_objects(const Schema* schema) {
  return schema->property_order || !schema->required.empty() || schema->other_properties != nullptr;
}

bool describes_arrays(const Schema* schema) {
  return !schema->first_items.empty() || schema->other_items != nullptr || schema->limits.items != Lengths();
}

bool admits(const Limits& limits, const Literal& value) {
  if ((limits.types & value.type) == 0) return false;
  if (value.type == kString)
    return value.number >= limits.characters.least && value.number <= limits.characters.most;
  const bool is_number = value.type == kInteger || value.type == kFraction;
  return !is_number || (limits.lower.admits(value.number) && limits.negated_upper.admits(-value.number));
}

/// Equal for values that may be equal: 1 and 1.0 are, and objects with their keys in another order.
std::string identity(const Literal& value) {
  if (value.type == kArray || value.type == kObject) return "";
  return value.type == kInteger || value.type == kFraction ? formatted("{}", double(value.number) + 0.0)
                                                           : value.json;
}

class Compiler {
 public:
  explicit Compiler(Grammar& grammar) : grammar_(grammar), scalars_(grammar) {}

  void compile(const Schema& root) {
    grammar_.start = grammar_.add();
    grammar_.call(space(grammar_.start), rule({&root}), Grammar::kReturn);
    for (; !queue_.empty(); queue_.pop()) define(queue_.front().first, queue_.front().second);
  }

 private:
  /// Combinations of branches can multiply without end.
  void spend(size_t work) {
    work_ += int64_t(work) + 1;
    if (work_ > kMaxCompilerWork) refuse_schema("it is too complex");
  }

  /// With all that they imply, each once.
  List expand(const List& schemas) {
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

  /// Null schemas are ignored. The rule is defined later, so it may refer to itself.
  Node rule(const List& schemas) {
    List all = expand(schemas), key = all;
    std::ranges::sort(key);
    const auto [known, is_new] = rules_.emplace(std::move(key), Grammar::kReturn);
    if (is_new) queue_.emplace(known->second = grammar_.add(), std::move(all));
    return known->second;
  }

  Node space(Node from, Node to = Grammar::kNew) { return grammar_.call(from, scalars_.space(), to); }

  static List with(List schemas, const Schema* another) {
    schemas.push_back(another);
    return schemas;
  }

  static List property(const List& schemas, const std::string& name) {
    List parts;
    for (const Schema* schema : schemas) {
      parts.push_back(schema->properties.contains(name) ? schema->properties.at(name)
                                                        : schema->other_properties);
    }
    return parts;
  }

  static List item(const List& schemas, size_t index) {
    List parts;
    for (const Schema* schema : schemas) {
      parts.push_back(index < schema->first_items.size() ? schema->first_items[index] : schema->other_items);
    }
    return parts;
  }

  void define(Node node, const List& schemas) {
    const std::unordered_set<const Schema*> present(schemas.begin(), schemas.end());
    for (const Schema* choice : schemas) {
      spend(choice->branches.size());
      const auto is_taken = [&](const Schema* branch) { return present.contains(branch); };
      if (!choice->branches.empty() && std::ranges::none_of(choice->branches, is_taken)) {
        return add_choice(node, schemas, *choice);
      }
    }
    Limits limits = limits_of(schemas);
    const auto listed =
        std::ranges::find_if(schemas, [](const Schema* schema) { return schema->values.has_value(); });
    if (listed != schemas.end()) return add_values(node, schemas, *(*listed)->values);
    // Whoever lists properties or items and no type wants an object or an array.
    const unsigned implied = (std::ranges::any_of(schemas, describes_objects) ? unsigned(kObject) : 0) |
                             (std::ranges::any_of(schemas, describes_arrays) ? unsigned(kArray) : 0);
    if (limits.types == kAnyType && implied != 0) limits.types = implied;
    if ((limits.types & kNull) != 0) grammar_.text(node, "null", Grammar::kReturn);
    if ((limits.types & kBoolean) != 0)
      grammar_.text(node, "false", grammar_.text(node, "true", Grammar::kReturn));
    if ((limits.types & kInteger) != 0) grammar_.skip(node, scalars_.number(limits));
    if ((limits.types & kString) != 0) grammar_.skip(node, string_rule(schemas, limits.characters));
    if ((limits.types & kArray) != 0) add_array(node, schemas, limits.items);
    if ((limits.types & kObject) != 0) add_object(node, schemas);
  }

  void add_choice(Node node, const List& schemas, const Schema& choice) {
    const List& branches = choice.branches;
    for (size_t index = 0; index < branches.size(); ++index) {
      grammar_.skip(node, rule(with(schemas, branches[index])));
      for (size_t other = 0; choice.exclusive && other < index; ++other) {
        if (!are_disjoint(expand(with(schemas, branches[index])), expand(with(schemas, branches[other])))) {
          refuse_schema(
              "\"oneOf\" is supported only if its branches differ in type, or in a constant; use \"anyOf\"");
        }
      }
    }
  }

  bool differ_in_values(const List& first, const List& second) {
    std::set<std::string> values;
    const auto has_values = [](const Schema* schema) { return schema->values.has_value(); };
    const auto left = std::ranges::find_if(first, has_values),
               right = std::ranges::find_if(second, has_values);
    if (left == first.end() || right == second.end()) return false;
    spend((*left)->values->size() + (*right)->values->size());
    for (const Literal& value : *(*left)->values) values.insert(identity(value));
    return std::ranges::none_of(*(*right)->values,
                                [&](const Literal& value) { return values.contains(identity(value)); });
  }

  /// True only if no value can satisfy both.
  bool are_disjoint(const List& first, const List& second) {
    const unsigned common = limits_of(first).types & limits_of(second).types;
    if (common == 0 || differ_in_values(first, second)) return true;
    const auto tells_apart = [&](const std::string& name) {
      return differ_in_values(expand(property(first, name)), expand(property(second, name)));
    };
    return common == kObject && std::ranges::any_of(first, [&](const Schema* schema) {
             return std::ranges::any_of(schema->required, tells_apart);
           });
  }

  void add_values(Node node, const List& schemas, const std::vector<Literal>& values) {
    const Limits limits = limits_of(schemas);
    const bool objects = std::ranges::any_of(schemas, describes_objects),
               arrays = std::ranges::any_of(schemas, describes_arrays);
    const bool patterns =
        std::ranges::any_of(schemas, [](const Schema* schema) { return !schema->patterns.empty(); });
    std::vector<std::string_view> texts;
    for (const Literal& value : values) {
      if (!admits(limits, value)) continue;
      if ((value.type == kObject && objects) || (value.type == kArray && arrays)) {
        refuse_schema(
            "\"enum\" or \"const\" with objects or arrays is not supported beside keywords for their "
            "members");
      }
      if (value.type == kString && patterns)
        refuse_schema("\"enum\" or \"const\" is not supported beside \"pattern\" or \"format\"");
      texts.push_back(value.json);
    }
    for (const Schema* schema : schemas) {
      if (!schema->values) continue;
      std::unordered_set<std::string_view> listed;
      for (const Literal& value : *schema->values) spend(listed.insert(value.json).first->size());
      std::erase_if(texts, [&](std::string_view text) { return !listed.contains(text); });
    }
    grammar_.skip(node, scalars_.literals(texts));
  }

  Node string_rule(const List& schemas, Lengths lengths) {
    std::set<std::string_view> patterns;
    for (const Schema* schema : schemas) {
      spend(schema->patterns.size());
      patterns.insert(schema->patterns.begin(), schema->patterns.end());
    }
    if (patterns.empty()) return scalars_.string(lengths);
    if (patterns.size() > 1 || lengths != Lengths()) {
      refuse_schema("\"pattern\" or \"format\" is not supported beside another, or beside a length");
    }
    const auto [known, is_new] = patterns_.emplace(*patterns.begin(), Grammar::kReturn);
    if (is_new) known->second = add_pattern(grammar_, known->first);
    return known->second;
  }

  void add_array(Node node, const List& schemas, Lengths lengths) {
    if (lengths.least > lengths.most) return;
    int32_t listed = 0;
    for (const Schema* schema : schemas) listed = std::max(listed, int32_t(schema->first_items.size()));
    const Node close = grammar_.add();
    grammar_.text(space(close), "]", Grammar::kReturn);
    // Items with schemas of their own come one by one, and then a loop that counts its turns.
    Node at = grammar_.text(node, "[");
    for (int32_t index = 0; index <= std::min(listed, lengths.most); ++index) {
      if (index >= lengths.least) grammar_.skip(at, close);
      if (index == lengths.most) return;
      at = grammar_.call(space(index == 0 ? at : grammar_.text(at, ",")), rule(item(schemas, index)));
    }
    const int32_t least = std::max(lengths.least - listed - 1, 0);
    const Node another =
        grammar_.count(at, least, lengths.most == kUnbounded ? kUnbounded : lengths.most - listed - 1);
    grammar_.call(space(grammar_.text(another, ",")), rule(item(schemas, listed)), at);
    grammar_.at_least(at, least, close);
  }

  /// Properties come in the order written. Others follow only if the schema names none, or asks for them.
  void add_object(Node node, const List& schemas) {
    std::vector<std::string> order;
    std::set<std::string> names, required;
    const auto mention = [&](const std::string& name) {
      spend(name.size());
      if (names.insert(name).second) order.push_back(name);
    };
    List others;
    bool lists_properties = false, asks_for_others = false;
    for (const Schema* schema : schemas) {
      if (schema->property_order) std::ranges::for_each(*schema->property_order, mention);
      others.push_back(schema->other_properties);
      lists_properties = lists_properties || schema->property_order;
      asks_for_others = asks_for_others || schema->other_properties != nullptr;
    }
    for (const Schema* schema : schemas) {
      std::ranges::for_each(schema->required, mention);
      required.insert(schema->required.begin(), schema->required.end());
    }

    // Built from the last member back: `next` starts any of the members that may still come.
    const Node close = grammar_.add();
    grammar_.text(space(close), "}", Grammar::kReturn);
    Node next = grammar_.add();
    bool may_close = true;
    const auto add_value = [&](Node key_end, const List& parts) {
      const Node end = grammar_.call(space(grammar_.text(key_end, ":")), rule(parts));
      space(grammar_.text(end, ","), next);
      if (may_close) grammar_.skip(end, close);
    };
    if ((asks_for_others || !lists_properties) && limits_of(expand(others)).types != 0) {
      add_value(grammar_.call(next, scalars_.string_except(names)), others);
    }
    for (auto name = order.rbegin(); name != order.rend(); ++name) {
      const Node member = grammar_.add();
      add_value(grammar_.text(member, json_quote(*name)), property(schemas, *name));
      if (!required.contains(*name)) grammar_.skip(member, next);
      may_close = may_close && !required.contains(*name);
      next = member;
    }
    const Node open = grammar_.text(node, "{");
    space(open, next);
    if (may_close) grammar_.skip(open, close);
  }

  Grammar& grammar_;
  ScalarRules scalars_;
  std::map<List, Node> rules_;
  std::map<std::string_view, Node> patterns_;
  std::queue<std::pair<Node, List>> queue_;
  int64_t work_ = 0;
};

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

std::shared_ptr<const Grammar> compile_regex(std::string_view pattern) {
  return compile_text("regex", [&](Grammar& grammar) { return add_regex(grammar, pattern); });
}

std::shared_ptr<const Grammar> compile_choices(const std::vector<std::string>& texts) {
  return compile_text("choices", [&](Grammar& grammar) {
    return ScalarRules(grammar).literals({texts.begin(), texts.end()});
  });
}

std::shared_ptr<const Grammar> compile_schema(std::string_view schema) {
  auto grammar = std::make_shared<Grammar>();
  Compiler(*grammar).compile(parse_schema(schema).front());
  if (!grammar->prune()) refuse_schema("no value satisfies it");
  return grammar;
}

}  // namespace plancha::text

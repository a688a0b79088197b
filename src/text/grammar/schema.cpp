#include "text/grammar/schema.h"

#include <simdjson.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <set>

#include "base/strings.h"
#include "text/grammar/patterns.h"
#include "text/tokenizer/unicode.h"

namespace plancha::text {
namespace {

using simdjson::dom::element;

constexpr size_t kMaxBytes = 1 << 20, kMaxDepth = 128, kMaxSchemas = 1 << 16;

// Keywords that no draft defines are annotations, as the specification says.
bool is_unenforceable(std::string_view keyword) {
  static const std::set<std::string_view> keywords{
      "$dynamicRef",       "$recursiveRef",        "contains", "dependencies",
      "dependentRequired", "dependentSchemas",     "if",       "not",
      "unevaluatedItems",  "unevaluatedProperties"};
  return keywords.contains(keyword);
}

long double number_of(element value) {
  if (value.is_int64()) return int64_t(value);
  if (value.is_uint64()) return uint64_t(value);
  return double(value);
}

int32_t length_of(element value) {
  const long double number = number_of(value);
  if (number < 0 || number != std::floor(number))
    throw simdjson::simdjson_error(simdjson::NUMBER_OUT_OF_RANGE);
  return int32_t(std::min<long double>(number, kUnbounded - 1));
}

Literal literal_of(element value) {
  Literal literal{simdjson::minify(value)};
  if (value.is_number()) {
    literal.number = number_of(value);
    literal.type = literal.number == std::floor(literal.number) ? kInteger : kFraction;
  } else if (value.is_string()) {
    literal.number = count_characters(std::string_view(value));
    literal.type = kString;
    literal.text = std::string_view(value);
  } else {
    literal.type = value.is_null() ? kNull : value.is_bool() ? kBoolean : value.is_array() ? kArray : kObject;
  }
  return literal;
}

std::string identity_of(element value) {
  if (value.is_number()) return formatted("{}", number_of(value) + 0.0L);
  std::vector<std::string> parts;
  if (value.is_array()) {
    for (const element item : value) parts.push_back(identity_of(item));
    return "[" + join(parts, ",") + "]";
  }
  if (!value.is_object()) return simdjson::minify(value);
  std::map<std::string_view, std::string> members;
  for (const auto [key, member] : simdjson::dom::object(value)) members[key] = identity_of(member);
  for (const auto& [key, member] : members) parts.push_back(json_quote(key) + member);
  return "{" + join(parts, ",") + "}";
}

std::string pattern_of(std::string_view pattern) {
  if (pattern.size() > kMaxPatternBytes) refuse_schema("a \"pattern\" is over {} bytes", kMaxPatternBytes);
  return std::string(pattern);
}

unsigned types_of(element value) {
  static const std::map<std::string_view, unsigned> types{
      {"null", kNull},     {"boolean", kBoolean}, {"integer", kInteger}, {"number", kInteger | kFraction},
      {"string", kString}, {"array", kArray},     {"object", kObject}};
  if (value.is_array()) {
    unsigned any = 0;
    for (const element name : value) any |= types_of(name);
    return any;
  }
  const auto type = types.find(std::string_view(value));
  if (type == types.end()) refuse_schema("{} is not a type", simdjson::minify(value));
  return type->second;
}

std::string percent_decode(std::string_view text) {
  std::string out;
  for (size_t at = 0; at < text.size(); ++at) {
    auto byte = uint8_t(text[at]);
    if (byte == '%' && at + 2 < text.size() &&
        std::from_chars(&text[at + 1], &text[at + 2] + 1, byte, 16).ec == std::errc())
      at += 2;
    out += char(byte);
  }
  return out;
}

/// pydantic writes a Decimal as a number or a string, and leaves out that the string must hold a number too.
bool is_decimal(element first, element second) {
  std::string_view type;
  return !first["type"].get(type) && type == "number" && simdjson::minify(second) == R"({"type":"string"})";
}

/// Works through a queue, so that long chains of references need no stack.
class Reader {
 public:
  Reader(element root, bool lenient) : root_(root), lenient_(lenient) { by_pointer_[""] = add(root); }

  std::deque<Schema> read() {
    for (; !queue_.empty(); queue_.pop_front()) read_schema(queue_.front().first, *queue_.front().second);
    return std::move(schemas_);
  }

 private:
  Schema& add() {
    if (schemas_.size() == kMaxSchemas) refuse_schema("it has more than {} parts", kMaxSchemas);
    return schemas_.emplace_back();
  }

  const Schema* add(element json) { return queue_.emplace_back(json, &add()).second; }

  Schema::List add_each(simdjson::dom::array list) {
    Schema::List added;
    for (const element json : list) added.push_back(add(json));
    return added;
  }

  Schema::List add_alternatives(simdjson::dom::array list) {
    Schema::List added;
    std::optional<element> before;
    for (const element json : list) {
      if (!before || !is_decimal(*before, json)) added.push_back(add(json));
      before = json;
    }
    return added;
  }

  Schema& add_conjunct(Schema& parent) {
    Schema& part = add();
    parent.all_of.push_back(&part);
    return part;
  }

  const Schema* resolve(std::string_view reference) {
    const Schema*& target = by_pointer_[percent_decode(reference.substr(reference.empty() ? 0 : 1))];
    element json;
    if (!reference.starts_with('#') ||
        (!target && root_.at_pointer(percent_decode(reference.substr(1))).get(json))) {
      refuse_schema("$ref {} points to nothing within the schema", json_quote(reference));
    }
    if (target != nullptr) return target;
    // A target is read again if it lies within another.
    referenced_bytes_ += simdjson::minify(json).size();
    if (referenced_bytes_ > kMaxBytes) refuse_schema("its references point to more than {} bytes", kMaxBytes);
    return target = add(json);
  }

  void read_schema(element json, Schema& schema) {
    if (json.is_bool()) {
      schema.limits.types = bool(json) ? unsigned(kAnyType) : 0;
      return;
    }
    if (!json.is_object() && lenient_) return;
    if (!json.is_object()) refuse_schema("each schema must be an object or a boolean");
    for (const auto [keyword, value] : simdjson::dom::object(json)) {
      try {
        read_keyword(keyword, value, schema);
      } catch (const simdjson::simdjson_error&) {
        if (!lenient_) refuse_schema("the value of \"{}\" is not valid", keyword);
      } catch (const Error&) {
        if (!lenient_ || schemas_.size() == kMaxSchemas || referenced_bytes_ > kMaxBytes) throw;
      }
    }
    // Before draft 2020-12, a list of items was followed by additionalItems.
    if (element rest; json["items"].is_array() && !json["additionalItems"].get(rest))
      schema.other_items = add(rest);
  }

  void read_keyword(std::string_view keyword, element value, Schema& schema) {
    // Below the root, $id would change what references mean.
    if (is_unenforceable(keyword) || (keyword == "$id" && &schema != &schemas_.front()))
      refuse_schema("the keyword \"{}\" is not supported", keyword);
    if (keyword == "pattern") schema.patterns.push_back(pattern_of(std::string_view(value)));
    if (keyword == "format") {
      if (auto pattern = format_pattern(std::string_view(value), lenient_))
        schema.patterns.push_back(*pattern);
    }
    read_limit(keyword, value, schema.limits);
    read_members(keyword, value, schema);
    read_combination(keyword, value, schema);
  }

  static void read_limit(std::string_view keyword, element value, Limits& limits) {
    if (keyword == "type") limits.types = types_of(value);
    if (keyword == "minLength") limits.characters.least = length_of(value);
    if (keyword == "maxLength") limits.characters.most = length_of(value);
    if (keyword == "minItems") limits.items.least = length_of(value);
    if (keyword == "maxItems") limits.items.most = length_of(value);
    if (keyword == "minProperties") limits.members.least = length_of(value);
    if (keyword == "maxProperties") limits.members.most = length_of(value);
    if (keyword == "uniqueItems") limits.distinct_items = bool(value);
    if (keyword == "multipleOf") {
      limits.step = number_of(value) > 0 ? in_units(number_of(value)).value_or(0) : 0;
      if (limits.step == 0)
        refuse_schema("\"multipleOf\" must be above 0, within 64 bits and {} decimals", kDecimals);
    }
    if (keyword == "minimum" || keyword == "exclusiveMinimum") {
      limits.narrow({.lower = {number_of(value), keyword != "minimum"}});
    }
    if (keyword == "maximum" || keyword == "exclusiveMaximum") {
      limits.narrow({.negated_upper = {-number_of(value), keyword != "maximum"}});
    }
  }

  void read_members(std::string_view keyword, element value, Schema& schema) {
    if (keyword == "properties") {
      schema.property_order.emplace();
      for (const auto [name, json] : simdjson::dom::object(value)) {
        schema.property_order->emplace_back(name);
        schema.properties[std::string(name)] = add(json);
      }
    } else if (keyword == "required") {
      for (const element name : value) schema.required.emplace_back(std::string_view(name));
    } else if (keyword == "patternProperties") {
      for (const auto [pattern, json] : simdjson::dom::object(value))
        schema.pattern_properties.emplace_back(pattern_of(pattern), add(json));
    } else if (keyword == "propertyNames") {
      schema.property_names = add(value);
    } else if (keyword == "additionalProperties") {
      schema.other_properties = add(value);
    } else if (keyword == "prefixItems" || (keyword == "items" && value.is_array())) {
      schema.first_items = add_each(value);
    } else if (keyword == "items") {
      schema.other_items = add(value);
    }
  }

  void read_combination(std::string_view keyword, element value, Schema& schema) {
    if (keyword == "$ref") {
      schema.all_of.push_back(resolve(std::string_view(value)));
    } else if (keyword == "allOf") {
      for (const Schema* part : add_each(value)) schema.all_of.push_back(part);
    } else if (keyword == "anyOf" || keyword == "oneOf") {
      Schema& choice = add_conjunct(schema);
      choice.exclusive = keyword == "oneOf";
      choice.branches = choice.exclusive ? add_each(value) : add_alternatives(value);
      if (choice.branches.empty()) refuse_schema("\"{}\" is empty", keyword);
    } else if (keyword == "const") {
      add_conjunct(schema).values = {literal_of(value)};
    } else if (keyword == "enum") {
      const simdjson::dom::array members = value;
      schema.values.emplace();
      for (const element member : members) schema.values->push_back(literal_of(member));
    }
  }

  element root_;
  bool lenient_;
  size_t referenced_bytes_ = 0;
  std::deque<Schema> schemas_;
  std::deque<std::pair<element, Schema*>> queue_;
  std::map<std::string, const Schema*> by_pointer_;
};

}  // namespace

void Limits::narrow(const Limits& other) {
  const auto common = [](Lengths a, Lengths b) {
    return Lengths{std::max(a.least, b.least), std::min(a.most, b.most)};
  };
  types &= other.types;
  lower = std::max(lower, other.lower);
  negated_upper = std::max(negated_upper, other.negated_upper);
  characters = common(characters, other.characters);
  items = common(items, other.items);
  members = common(members, other.members);
  step = step == 0 || other.step == 0 ? step + other.step : common_multiple(step, other.step);
  distinct_items |= other.distinct_items;
}

Limits limits_of(const Schema::List& schemas) {
  Limits limits;
  for (const Schema* schema : schemas) limits.narrow(schema->limits);
  return limits;
}

std::optional<Wide> in_units(long double number) {
  number = std::abs(number);
  if (number > UINT64_MAX) return {};
  if (number == std::floor(number)) return Wide(number) * power_of_ten(kDecimals);
  std::array<char, 40> text;
  const auto [end, error] =
      std::to_chars(text.data(), text.data() + text.size(), double(number), std::chars_format::fixed);
  const auto decimals = int(end - std::find(text.data(), end, '.')) - 1;
  if (error != std::errc() || decimals > kDecimals) return {};
  Wide units = 0;
  for (const char digit : std::string_view(text.data(), end))
    if (digit != '.') units = units * 10 + (digit - '0');
  return units * power_of_ten(kDecimals - decimals);
}

Wide common_multiple(Wide first, Wide second) {
  Wide divisor = first;
  for (Wide rest = second; rest != 0;) divisor = std::exchange(rest, divisor % rest);
  if (first / divisor > UINT64_MAX * power_of_ten(kDecimals) / second)
    refuse_schema("the values of \"multipleOf\" have no common multiple within 64 bits");
  return first / divisor * second;
}

std::deque<Schema> parse_schema(std::string_view text, bool lenient) {
  if (text.size() > kMaxBytes) refuse_schema("it is longer than {} bytes", kMaxBytes);
  text = without_byte_order_mark(text);
  simdjson::dom::parser parser;
  element root;
  simdjson::error_code error = parser.allocate(text.size(), kMaxDepth);
  if (!error) error = parser.parse(text.data(), text.size()).get(root);
  if (error == simdjson::DEPTH_ERROR) refuse_schema("it is nested more than {} deep", kMaxDepth);
  if (error) refuse_schema("it is not valid JSON: {}", simdjson::error_message(error));
  return Reader(root, lenient).read();
}

std::string json_identity(std::string_view json) {
  simdjson::dom::parser parser;
  element value;
  return parser.parse(json.data(), json.size()).get(value) ? std::string(json) : identity_of(value);
}

}  // namespace plancha::text

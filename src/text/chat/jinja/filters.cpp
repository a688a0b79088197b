#include <algorithm>
#include <charconv>
#include <cmath>

#include "text/chat/jinja/builtins.h"
#include "text/chat/jinja/json.h"
#include "text/chat/jinja/operators.h"
#include "text/chat/jinja/strings.h"

namespace plancha::jinja {
namespace {

using Input = const Value&;
using Given = const Arguments&;
using Option = const std::optional<Value>&;

bool is_set(Option option) { return option && !option->is(Type::kNone); }
bool is_on(Option option) { return option && option->truth(); }

/// Follows a path such as "function.name" or "parts.0".
Value follow(Value value, Option path, Option fallback = {}) {
  if (!is_set(path)) return value;
  const std::string parts = path->str();
  for (const std::string_view part : split(parts, ".")) {
    int64_t index = 0;
    const bool numeric = !part.empty() && std::from_chars(part.begin(), part.end(), index).ptr == part.end();
    value = item(value, numeric ? Value(index) : part);
    if (!value.is_defined() && is_set(fallback)) value = *fallback;
  }
  return value;
}

List follow_each(Input input, Option path) {
  List values = input.elements();
  for (Value& value : values) value = follow(value, path);
  return values;
}

/// Each element with the key that it is compared by.
std::vector<Dict::Entry> keyed(Input input, Option case_sensitive, Option path) {
  std::vector<Dict::Entry> entries;
  for (const Value& element : input.elements()) {
    const Value key = follow(element, path);
    entries.push_back({key.is_text() && !is_on(case_sensitive) ? lower(key.text()) : key, element});
  }
  return entries;
}

Value sorted(std::vector<Dict::Entry> entries, bool reverse) {
  std::stable_sort(entries.begin(), entries.end(), [&](const Dict::Entry& a, const Dict::Entry& b) {
    return !(a.key == b.key) && (reverse ? b.key < a.key : a.key < b.key);
  });
  List values;
  for (const Dict::Entry& entry : entries) values.push_back(entry.value);
  return values;
}

template <bool kLargest>
Value extreme(Input input, Given given) {
  const auto [case_sensitive, path] = given.take("case_sensitive", "attribute");
  return sorted(keyed(input, case_sensitive, path), kLargest).first();
}

Value unique(Input input, Given given) {
  const auto [case_sensitive, path] = given.take("case_sensitive", "attribute");
  Dict seen;
  List kept;
  for (const auto& [key, value] : keyed(input, case_sensitive, path)) {
    if (seen.find(key) == nullptr) kept.push_back(value);
    seen.set(key, true);
  }
  return {std::move(kept), Type::kIterator};
}

template <bool kKeep, bool kByAttribute>
Value select(Input input, Given given) {
  constexpr size_t kTest = kByAttribute ? 1 : 0;
  const Arguments rest = given.after(kTest + 1);
  List kept;
  for (const Value& element : input.truth() ? input.elements() : List()) {
    const Value tested = kByAttribute ? follow(element, given.at(0)) : element;
    const bool passes =
        given.positional.size() > kTest ? apply_test(given.at(kTest).text(), tested, rest) : tested.truth();
    if (passes == kKeep) kept.push_back(element);
  }
  return {std::move(kept), Type::kIterator};
}

Value map(Input input, Given given) {
  List values = input.truth() ? input.elements() : List();
  const Arguments rest = given.after(1);
  for (Value& value : values) {
    if (!given.positional.empty()) {
      value = apply_filter(given.at(0).text(), value, rest);
      continue;
    }
    const auto [path, fallback] = given.take("attribute", "default");
    value = follow(value, path, fallback);
  }
  return {std::move(values), Type::kIterator};
}

Value fallback(Input input, Given given) {
  const auto [value, when_false] = given.take("default_value", "boolean");
  return !input.is_defined() || (is_on(when_false) && !input.truth()) ? value.value_or("") : input;
}

std::string indentation(Input width) {
  return (width.is_text() ? width : arithmetic("*", " ", width)).text();
}

Value indent(Input input, Given given) {
  const auto [width, first, blank] = given.take("width", "first", "blank");
  const std::string text = input.text() + "\n", margin = indentation(width.value_or(4));
  List lines;
  for (const std::string_view line : split_lines(text)) {
    const bool indented = lines.empty() ? is_on(first) : !line.empty() || is_on(blank);
    lines.emplace_back(std::string(indented ? margin : "").append(line));
  }
  return join(lines, "\n");
}

Value tojson(Input input, Given given) {
  const auto [ensure_ascii, width, separators, sort_keys] =
      given.take("ensure_ascii", "indent", "separators", "sort_keys");
  JsonStyle style{.ensure_ascii = is_on(ensure_ascii), .sort_keys = is_on(sort_keys)};
  if (is_set(width)) {
    style.indent = indentation(*width);
    style.comma.pop_back();
  }
  if (is_set(separators)) {
    style.comma = item(*separators, 0).text();
    style.colon = item(*separators, 1).text();
  }
  return to_json(input, style);
}

template <class T, class... Options>
std::optional<T> parse_number(std::string_view text, Options... options) {
  text = strip_left(strip_right(text));
  if (text.starts_with('+')) text.remove_prefix(1);
  T number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number, options...);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

std::optional<double> as_float(Input input) {
  if (input.is_text()) return parse_number<double>(input.text());
  return input.is_number() || !input.is_defined() ? std::optional(input.number()) : std::nullopt;
}

Value to_int(Input input, Given given) {
  const auto [otherwise, base] = given.take("default", "base");
  if (input.is_integer()) return input.integer();
  const int radix = int(std::clamp<int64_t>(base.value_or(10).integer(), 2, 36));
  if (const auto whole = input.is_text() ? parse_number<int64_t>(input.text(), radix) : std::nullopt)
    return *whole;
  const std::optional<double> number = as_float(input);
  if (!number || !std::isfinite(*number)) return otherwise.value_or(0);
  if (std::abs(*number) >= 0x1p63) raise("an integer does not fit in 63 bits");
  return int64_t(*number);
}

Value round(Input input, Given given) {
  const auto [precision, how] = given.take("precision", "method");
  const int64_t digits = precision.value_or(0).integer();
  if (digits < 0 || digits > 20) raise("round supports 0 to 20 digits");
  const double scale = std::pow(10, digits), number = input.number();
  if (how == Value("ceil")) return std::ceil(number * scale) / scale + 0.0;
  if (how == Value("floor")) return std::floor(number * scale) / scale + 0.0;
  return input.is_integer() ? Value(input.integer())
                            : parse_number<double>(formatted("{:.{}f}", number, digits)).value_or(number);
}

Value as_text(Input input, Given /*given*/) { return input.is_text() ? input : input.str(); }
Value length(Input input, Given /*given*/) { return input.length(); }
Value escape(Input input, Given /*given*/) {
  return input.is(Type::kMarkup) ? input : Value(escape_html(input.str()), Type::kMarkup);
}

const std::unordered_map<std::string_view, Value (*)(Input, Given)> kFilters = {
    {"count", length},
    {"d", fallback},
    {"default", fallback},
    {"e", escape},
    {"escape", escape},
    {"indent", indent},
    {"int", to_int},
    {"length", length},
    {"map", map},
    {"max", extreme<true>},
    {"min", extreme<false>},
    {"reject", select<false, false>},
    {"rejectattr", select<false, true>},
    {"round", round},
    {"select", select<true, false>},
    {"selectattr", select<true, true>},
    {"string", as_text},
    {"tojson", tojson},
    {"unique", unique},
    {"abs",
     [](Input input, Given) {
       return input.is_integer() ? arithmetic("*", input, input < 0 ? -1 : 1) : std::abs(input.number());
     }},
    {"capitalize", [](Input input, Given) -> Value { return capitalize(input.str()); }},
    {"first", [](Input input, Given) { return input.first(); }},
    {"last", [](Input input, Given) { return item(input.is_array() ? input : input.elements(), -1); }},
    {"list", [](Input input, Given) -> Value { return input.elements(); }},
    {"lower", [](Input input, Given) -> Value { return lower(input.str()); }},
    {"safe", [](Input input, Given) -> Value { return {input.str(), Type::kMarkup}; }},
    {"title", [](Input input, Given) -> Value { return title(input.str(), true); }},
    {"trim",
     [](Input input, Given given) { return method(as_text(input, {}), "strip")->object().call(given); }},
    {"upper", [](Input input, Given) -> Value { return upper(input.str()); }},
    {"dictsort",
     [](Input input, Given given) {
       const auto [case_sensitive, by, reverse] = given.take("case_sensitive", "by", "reverse");
       return sorted(keyed(items(input.dict()), case_sensitive, by == Value("value") ? 1 : 0),
                     is_on(reverse));
     }},
    {"float",
     [](Input input, Given given) {
       const std::optional<double> number = as_float(input);
       return number ? *number : given.take("default")[0].value_or(0.0);
     }},
    {"format",
     [](Input input, Given given) { return arithmetic("%", input.str(), {given.positional, Type::kTuple}); }},
    {"items",
     [](Input input, Given) -> Value {
       return {input.is_defined() ? items(input.dict()) : List(), Type::kIterator};
     }},
    {"join",
     [](Input input, Given given) {
       const auto [separator, path] = given.take("d", "attribute");
       return join(follow_each(input, path), separator.value_or("").str());
     }},
    {"replace",
     [](Input input, Given given) -> Value {
       const auto [from, to, limit] = given.take("old", "new", "count");
       if (!from || !to) raise("replace needs two arguments");
       return replace(input.str(), from->str(), to->str(), is_set(limit) ? limit->integer() : -1);
     }},
    {"reverse",
     [](Input input, Given) {
       if (input.is_text()) return slice(input, nullptr, nullptr, -1);
       const List all = input.elements();
       return Value(List(all.rbegin(), all.rend()),
                    input.is(Type::kIterator) ? Type::kList : Type::kIterator);
     }},
    {"sort",
     [](Input input, Given given) {
       const auto [reverse, case_sensitive, path] = given.take("reverse", "case_sensitive", "attribute");
       if (is_set(path) && compare("in", ",", path->str())) raise("sort supports one attribute");
       return sorted(keyed(input, case_sensitive, path), is_on(reverse));
     }},
    {"sum",
     [](Input input, Given given) {
       const auto [path, start] = given.take("attribute", "start");
       Value total = start.value_or(0);
       for (const Value& value : follow_each(input, path)) total = arithmetic("+", total, value);
       return total;
     }},
};

const std::unordered_map<std::string_view, bool (*)(Input, Given)> kTests = {
    {"boolean", [](Input input, Given) { return input.is(Type::kBool); }},
    {"callable",
     [](Input input, Given) {
       return !input.is_defined() || (input.is(Type::kObject) && input.object().is_callable());
     }},
    {"defined", [](Input input, Given) { return input.is_defined(); }},
    {"divisibleby", [](Input input, Given given) { return arithmetic("%", input, given.at(0)) == 0; }},
    {"even", [](Input input, Given) { return arithmetic("%", input, 2) == 0; }},
    {"false", [](Input input, Given) { return input.is_same(false); }},
    {"float", [](Input input, Given) { return input.is(Type::kFloat); }},
    {"integer", [](Input input, Given) { return input.is(Type::kInt); }},
    {"iterable", [](Input input, Given) { return input.is_iterable(); }},
    {"lower", [](Input input,
                 Given) { return input.str() == lower(input.str()) && input.str() != upper(input.str()); }},
    {"mapping", [](Input input, Given) { return input.is(Type::kDict); }},
    {"none", [](Input input, Given) { return input.is(Type::kNone); }},
    {"number", [](Input input, Given) { return input.is_number(); }},
    {"odd", [](Input input, Given) { return arithmetic("%", input, 2) == 1; }},
    {"sameas", [](Input input, Given given) { return input.is_same(given.at(0)); }},
    {"sequence",
     [](Input input, Given) {
       return input.is_iterable() && !input.is(Type::kView) && !input.is(Type::kIterator);
     }},
    {"string", [](Input input, Given) { return input.is_text(); }},
    {"true", [](Input input, Given) { return input.is_same(true); }},
    {"undefined", [](Input input, Given) { return !input.is_defined(); }},
    {"upper", [](Input input,
                 Given) { return input.str() == upper(input.str()) && input.str() != lower(input.str()); }},
};

const std::unordered_map<std::string_view, std::string_view> kComparisonTests = {
    {"==", "=="},         {"eq", "=="},      {"equalto", "=="}, {"!=", "!="}, {"ne", "!="}, {"<", "<"},
    {"lt", "<"},          {"lessthan", "<"}, {"<=", "<="},      {"le", "<="}, {">", ">"},   {"gt", ">"},
    {"greaterthan", ">"}, {">=", ">="},      {"ge", ">="},      {"in", "in"}};

}  // namespace

Value apply_filter(std::string_view name, const Value& input, const Arguments& arguments) {
  const Nesting nesting;
  const auto found = kFilters.find(name);
  if (found == kFilters.end()) fail(ErrorKind::kUnsupported, "the filter '{}' is not supported", name);
  return found->second(input, arguments);
}

bool apply_test(std::string_view name, const Value& input, const Arguments& arguments) {
  if (const auto found = kTests.find(name); found != kTests.end()) return found->second(input, arguments);
  const auto comparison = kComparisonTests.find(name);
  if (comparison == kComparisonTests.end())
    fail(ErrorKind::kUnsupported, "the test '{}' is not supported", name);
  return compare(comparison->second, input, arguments.at(0));
}

}  // namespace plancha::jinja

#include <algorithm>
#include <charconv>
#include <ctime>

#include "base/os.h"
#include "text/chat/jinja/builtins.h"
#include "text/chat/jinja/operators.h"
#include "text/chat/jinja/strings.h"

namespace plancha::jinja {
namespace {

using Self = const Value&;
using Given = const Arguments&;
using Methods = std::unordered_map<std::string_view, Value (*)(Self, Given)>;

constexpr int64_t kMaxRange = 100'000;  // as in Jinja's sandbox

std::optional<std::string_view> optional_text(const std::optional<Value>& value) {
  if (!value || value->is(Type::kNone)) return std::nullopt;
  return value->text();
}

Value list_of(const std::vector<std::string_view>& parts) { return List(parts.begin(), parts.end()); }

std::string reversed(std::string_view text) { return {text.rbegin(), text.rend()}; }

template <bool kLeft, bool kRight>
Value strip(Self self, Given given) {
  const auto [characters] = given.take("chars");
  const std::string_view text = kLeft ? strip_left(self.text(), optional_text(characters)) : self.text();
  return {std::string(kRight ? strip_right(text, optional_text(characters)) : text), self.type()};
}

/// The part of a text that a search's start and end arguments leave.
Value searched_part(Self self, Given given) {
  const auto [part, start, end] = given.take("sub", "start", "end");
  return start ? slice(self, *start, end.value_or(nullptr), nullptr) : self;
}

template <bool kAtStart>
Value has_affix(Self self, Given given) {
  const Value text = searched_part(self, given);
  return std::ranges::any_of(
      given.at(0).is(Type::kTuple) ? given.at(0).elements() : List{given.at(0)}, [&](Self affix) {
        return kAtStart ? text.text().starts_with(affix.text()) : text.text().ends_with(affix.text());
      });
}

template <bool kLast>
Value find_place(Self self, Given given) {
  const Value within = searched_part(self, given);
  const std::string_view text = within.text(), part = given.at(0).text();
  const size_t found = kLast ? find(reversed(text), reversed(part)) : find(text, part);
  if (found == kNowhere) return -1;
  const size_t skipped = given.positional.size() > 1 && !given.at(1).is(Type::kNone)
                             ? slice(self, 0, given.at(1), nullptr).length()
                             : 0;
  return skipped + character_count(text.substr(0, kLast ? text.size() - found - part.size() : found));
}

Value split_from_right(Self self, Given given) {
  const auto [separator, limit] = given.take("sep", "maxsplit");
  const Value text = slice(self, nullptr, nullptr, -1);
  const Value at = optional_text(separator) ? slice(*separator, nullptr, nullptr, -1) : nullptr;
  List parts;
  for (const std::string_view part : split(text.text(), optional_text(at), limit.value_or(-1).integer())) {
    parts.push_back(slice(part, nullptr, nullptr, -1));
  }
  return List(parts.rbegin(), parts.rend());
}

template <bool (*kTest)(int32_t)>
Value all_characters(Self self, Given /*given*/) {
  std::string_view rest = self.text();
  while (!rest.empty() && kTest(code_point(rest))) take_character(rest);
  return self.truth() && rest.empty();
}

bool is_letter_or_digit(int32_t code) { return is_letter(code) || is_digit(code); }

Value format(Self self, Given given) {
  std::string out;
  std::string_view rest = self.text();
  for (size_t place = 0, next = 0; (place = rest.find_first_of("{}")) != kNowhere;) {
    out += rest.substr(0, place);
    rest.remove_prefix(place);
    if (rest.starts_with("{{") || rest.starts_with("}}")) {
      out += rest[0];
      rest.remove_prefix(2);
      continue;
    }
    const size_t end = rest.find_first_of("{}:!.[", 1);
    if (rest[0] != '{' || end == kNowhere || rest[end] != '}')
      raise("format supports only {{}}, {{0}} and {{name}}");
    const std::string_view field = rest.substr(1, end - 1);
    size_t index = field.empty() ? next++ : kNowhere;
    std::from_chars(field.begin(), field.end(), index);
    const Value* value = index != kNowhere ? &given.at(index) : given.keywords.find(field);
    if (value == nullptr) raise("format lacks '{}'", field);
    spend(1);
    check_text_size(out.append(value->str()).size());
    rest.remove_prefix(end + 1);
  }
  return out.append(rest);
}

const Methods kTextMethods = {
    {"strip", strip<true, true>},
    {"lstrip", strip<true, false>},
    {"rstrip", strip<false, true>},
    {"startswith", has_affix<true>},
    {"endswith", has_affix<false>},
    {"find", find_place<false>},
    {"rfind", find_place<true>},
    {"rsplit", split_from_right},
    {"format", format},
    {"isspace", all_characters<is_space>},
    {"isalpha", all_characters<is_letter>},
    {"isdigit", all_characters<is_digit>},
    {"isalnum", all_characters<is_letter_or_digit>},
    {"lower", [](Self self, Given) -> Value { return lower(self.text()); }},
    {"upper", [](Self self, Given) -> Value { return upper(self.text()); }},
    {"capitalize", [](Self self, Given) -> Value { return capitalize(self.text()); }},
    {"title", [](Self self, Given) -> Value { return title(self.text(), false); }},
    {"index",
     [](Self self, Given given) {
       const Value place = find_place<false>(self, given);
       if (place.integer() < 0) raise("the substring is not in the string");
       return place;
     }},
    {"count",
     [](Self self, Given given) -> Value {
       return split(searched_part(self, given).text(), given.at(0).text()).size() - 1;
     }},
    {"split",
     [](Self self, Given given) {
       const auto [separator, limit] = given.take("sep", "maxsplit");
       return list_of(split(self.text(), optional_text(separator), limit.value_or(-1).integer()));
     }},
    {"splitlines",
     [](Self self, Given given) {
       return list_of(split_lines(self.text(), given.take("keepends")[0].value_or(false).truth()));
     }},
    {"partition",
     [](Self self, Given given) -> Value {
       const auto parts = split(self.text(), given.at(0).text(), 1);
       return {parts.size() == 2 ? List{parts[0], given.at(0), parts[1]} : List{self, "", ""}, Type::kTuple};
     }},
    {"replace",
     [](Self self, Given given) -> Value {
       const Value limit = given.take("old", "new", "count")[2].value_or(-1);
       return replace(self.text(), given.at(0).text(), given.at(1).text(), limit.integer());
     }},
    {"removeprefix",
     [](Self self, Given given) {
       return has_affix<true>(self, given).truth() ? self.text().substr(given.at(0).text().size()) : self;
     }},
    {"removesuffix",
     [](Self self, Given given) {
       return has_affix<false>(self, given).truth()
                  ? self.text().substr(0, self.text().size() - given.at(0).text().size())
                  : self;
     }},
    {"join",
     [](Self self, Given given) {
       const List parts = given.at(0).elements();
       for (const Value& part : parts) {
         if (!part.is_text()) part.refuse("a string");
       }
       return join(parts, self.text());
     }},
};

// Jinja's sandbox, as transformers sets it, has no methods that change a list or a dict.
const Methods kArrayMethods = {
    {"copy", [](Self self, Given) { return self; }},
    {"count", [](Self self, Given given) -> Value { return std::ranges::count(self.array(), given.at(0)); }},
    {"index",
     [](Self self, Given given) -> Value {
       const auto found = std::ranges::find(self.array(), given.take("value")[0].value_or(Value()));
       if (found == self.array().end()) raise("the value is not in the list");
       return found - self.array().begin();
     }},
};

const Methods kDictMethods = {
    {"copy", [](Self self, Given) { return self; }},
    {"items", [](Self self, Given) -> Value { return {items(self.dict()), Type::kView}; }},
    {"keys", [](Self self, Given) -> Value { return {self.elements(), Type::kView}; }},
    {"values",
     [](Self self, Given) -> Value {
       List values;
       for (const Dict::Entry& entry : self.dict().entries()) values.push_back(entry.value);
       return {std::move(values), Type::kView};
     }},
    {"get",
     [](Self self, Given given) {
       const Value* found = self.dict().find(given.at(0));
       return found != nullptr ? *found : given.take("key", "default")[1].value_or(nullptr);
     }},
};

Value range(Given given) {
  const auto [first, second, third] = given.take("start", "stop", "step");
  const int64_t stop = given.at(second ? 1 : 0).integer(), step = third.value_or(1).integer();
  if (step == 0) raise("a range's step is zero");
  List numbers;
  for (__int128_t i = second ? given.at(0).integer() : 0; step > 0 ? i < stop : i > stop; i += step) {
    if (numbers.size() == kMaxRange) raise("a range has more than {} elements", kMaxRange);
    numbers.emplace_back(int64_t(i));
  }
  return {std::move(numbers), Type::kRange};
}

Value strftime_now(Given given) {
  const std::tm now = local_time();
  std::string text(1024, '\0');
  spend(100);
  text.resize(std::strftime(text.data(), text.size(), given.at(0).text().c_str(), &now));
  if (text.empty() && given.at(0).truth()) raise("a date's format is too long");
  return text;
}

}  // namespace

std::optional<Value> method(const Value& self, std::string_view name) {
  if (!self.is_text() && !self.is_array() && !self.is(Type::kDict)) return std::nullopt;
  const Methods& methods = self.is_text() ? kTextMethods : self.is_array() ? kArrayMethods : kDictMethods;
  const auto found = methods.find(name);
  if (found == methods.end()) return std::nullopt;
  return function([self, body = found->second](Given given) { return body(self, given); }, self);
}

Dict global_functions() {
  Dict functions;
  functions.set("range", function(range));
  functions.set("dict", function(make_dict));
  functions.set("strftime_now", function(strftime_now));
  functions.set("raise_exception", function([](Given given) -> Value { raise("{}", given.at(0).str()); }));
  return functions;
}

Value join(const List& parts, std::string_view separator) {
  std::string out;
  for (size_t i = 0; i < parts.size(); ++i)
    check_text_size(out.append(i > 0 ? separator : "").append(parts[i].str()).size());
  return out;
}

Dict make_dict(const Arguments& arguments) {
  Dict dict;
  for (const Value& source : arguments.positional) {
    for (const Value& entry : source.is(Type::kDict) ? items(source.dict()) : source.elements()) {
      if (entry.array().size() != 2) raise("a dict is made of pairs");
      dict.set(entry.array()[0], entry.array()[1]);
    }
  }
  for (const auto& [key, value] : arguments.keywords.entries()) dict.set(key, value);
  return dict;
}

List items(const Dict& dict) {
  List pairs;
  for (const auto& [key, value] : dict.entries()) pairs.push_back(pair(key, value));
  return pairs;
}

}  // namespace plancha::jinja

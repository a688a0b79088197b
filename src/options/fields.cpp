#include "options/fields.h"

#include <charconv>

#include "base/strings.h"

namespace plancha {

using simdjson::dom::array;
using simdjson::dom::element;
using simdjson::dom::object;

Field::Field(std::optional<element> value, std::string path)
    : value_(value && !value->is_null() ? value : std::nullopt), path_(std::move(path)) {}

void Field::refuse(std::string_view complaint) const {
  throw FieldError(formatted("{} {}", path_.empty() ? "the JSON" : "'" + path_ + "'", complaint), path_,
                   !value_);
}

template <class T>
T Field::as(std::string_view kind) const {
  T result{};
  if (!value_) refuse("is required");
  if (value_->get(result)) refuse(formatted("must be {}", kind));
  return result;
}

Field Field::operator[](std::string_view key) const {
  element member;
  const bool found = value_ && !as<object>("an object")[key].get(member);
  return {found ? std::optional(member) : std::nullopt,
          formatted("{}{}{}", path_, path_.empty() ? "" : ".", key)};
}

size_t Field::size() const { return as<array>("a list").size(); }

std::vector<Field> Field::list(size_t most) const {
  if (size() > most) refuse(formatted("must have at most {} elements", most));
  std::vector<Field> elements;
  for (const element value : as<array>("a list"))
    elements.emplace_back(value, formatted("{}[{}]", path_, elements.size()));
  return elements;
}

std::vector<std::string_view> Field::keys() const {
  std::vector<std::string_view> keys;
  if (!value_) return keys;
  for (const auto member : as<object>("an object")) keys.push_back(member.key);
  return keys;
}

Field Field::first() const {
  element value;
  return {is_list() && !value_->at(0).get(value) ? std::optional(value) : std::nullopt, path_ + "[0]"};
}

std::string_view Field::view() const { return as<std::string_view>("a string"); }

Tokens Field::tokens() const {
  Tokens tokens;
  for (const element value : as<array>("a list of token ids")) {
    int64_t token = 0;
    if (value.get(token) || token != int32_t(token)) refuse("must be a list of token ids");
    tokens.push_back(int32_t(token));
  }
  return tokens;
}

std::string Field::json() const { return value_ ? simdjson::minify(*value_) : ""; }

std::string Field::embedded_json() const {
  if (is_text() && view().empty()) refuse("is empty");
  return is_text() ? text() : json();
}

bool Field::flag(bool otherwise) const { return value_ ? as<bool>("true or false") : otherwise; }

std::optional<int64_t> Field::integer(int64_t lowest, int64_t highest) const {
  if (!value_) return std::nullopt;
  const auto value = as<int64_t>("an integer");
  if (value < lowest || value > highest)
    refuse(formatted("must be from {} to {}, not {}", lowest, highest, value));
  return value;
}

void Field::convert(float& out) const { out = float(as<double>("a number")); }

// OpenAI's seeds have a sign.
void Field::convert(uint64_t& out) const {
  if (value_->get(out)) out = as<int64_t>("an integer");
}

void Field::convert(EarlyStopping& out) const {
  out = is_text() && view() == "never"         ? EarlyStopping::kNever
        : as<bool>("true, false or \"never\"") ? EarlyStopping::kTrue
                                               : EarlyStopping::kFalse;
}

void Field::convert(std::map<int32_t, float>& out) const {
  for (const auto [key, number] : as<object>("an object")) {
    int32_t token = -1;
    const char* end = key.data() + key.size();
    if (std::from_chars(key.data(), end, token).ptr != end || token < 0)
      refuse("must have token ids as its keys");
    Field(number, formatted("{}.{}", path_, key)).read(out[token]);
  }
}

void Field::read(const Option& option) const {
  if (!value_) return;
  if (is_list() && std::isfinite(option.range.most)) list(size_t(option.range.most));
  if (option.is(Option::kJson)) {
    *std::get<std::string*>(option.value) = embedded_json();
  } else {
    std::visit([this](auto* value) { convert(*value); }, option.value);
  }
  if (const std::string complaint = option.complaint(); !complaint.empty()) refuse(complaint);
}

JsonText::JsonText(std::string_view text, std::string_view name, size_t max_depth) {
  simdjson::error_code error = parser_.allocate(text.size(), max_depth);
  if (!error) error = parser_.parse(text.data(), text.size()).get(root_);
  if (!error) return;
  throw FieldError(error == simdjson::DEPTH_ERROR
                       ? formatted("{} is nested more than {} deep", name, max_depth)
                       : formatted("{} is not valid JSON: {}", name, simdjson::error_message(error)),
                   "", false);
}

}  // namespace plancha

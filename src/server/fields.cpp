#include "server/fields.h"

#include "base/strings.h"
#include "server/errors.h"

namespace plancha::server {

using simdjson::dom::array;
using simdjson::dom::element;
using simdjson::dom::object;

Field::Field(std::optional<element> value, std::string path)
    : value_(value && !value->is_null() ? value : std::nullopt), path_(std::move(path)) {}

void Field::refuse(std::string_view complaint) const {
  throw ApiError{400, value_ ? "invalid_value" : "missing_required_parameter",
                 formatted("'{}' {}", path_, complaint), path_};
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

std::vector<Field> Field::list(size_t most) const {
  std::vector<Field> elements;
  for (const element value : as<array>("a list")) {
    if (elements.size() == most) refuse(formatted("must have at most {} elements", most));
    elements.emplace_back(value, formatted("{}[{}]", path_, elements.size()));
  }
  return elements;
}

std::vector<std::pair<std::string, Field>> Field::members() const {
  std::vector<std::pair<std::string, Field>> members;
  if (!value_) return members;
  for (const auto [key, value] : as<object>("an object"))
    members.emplace_back(key, Field(value, formatted("{}.{}", path_, key)));
  return members;
}

Field Field::first() const {
  element value;
  return {is_list() && !value_->at(0).get(value) ? std::optional(value) : std::nullopt, path_ + "[0]"};
}

std::string Field::text() const { return std::string(as<std::string_view>("a string")); }

Tokens Field::tokens() const {
  Tokens tokens;
  for (const element value : as<array>("a list of token ids")) {
    uint64_t token = 0;
    if (value.get(token) || token > INT32_MAX) refuse("must be a list of token ids");
    tokens.push_back(int32_t(token));
  }
  return tokens;
}

std::string Field::json() const { return value_ ? simdjson::minify(*value_) : ""; }

bool Field::flag(bool otherwise) const { return value_ ? as<bool>("true or false") : otherwise; }

std::optional<int64_t> Field::integer(int64_t lowest, int64_t highest) const {
  if (!value_) return std::nullopt;
  const auto value = as<int64_t>("an integer");
  if (value < lowest || value > highest)
    refuse(formatted("must be from {} to {}, not {}", lowest, highest, value));
  return value;
}

std::optional<float> Field::number(double lowest, double highest) const {
  if (!value_) return std::nullopt;
  const auto value = as<double>("a number");
  if (value < lowest || value > highest)
    refuse(formatted("must be from {} to {}, not {}", lowest, highest, value));
  return float(value);
}

Body::Body(const std::string& text) {
  simdjson::error_code error = parser_.allocate(text.size(), kMaxJsonDepth);
  if (!error) error = parser_.parse(text).get(root_);
  if (!error && root_.is_object()) return;
  const std::string cause = error == simdjson::DEPTH_ERROR
                                ? formatted("is nested more than {} deep", kMaxJsonDepth)
                            : error ? formatted("is not valid JSON: {}", simdjson::error_message(error))
                                    : "must be a JSON object";
  throw ApiError{400, "invalid_json", "the body " + cause};
}

Inputs::Inputs(const Field& field) {
  if (field && !field.is_text() && !field.is_list()) field.refuse("must be a string or a list");
  const bool single = !field.is_list() || field.first().is_number();
  const bool as_text = !field.is_list() || field.first().is_text();
  for (const Field& input : single ? std::vector{field} : field.list(kMaxInputs)) {
    if (as_text) {
      texts.push_back(input.text());
    } else {
      tokens.push_back(input.tokens());
    }
  }
  if (size() == 0) field.refuse("must not be empty");
}

}  // namespace plancha::server

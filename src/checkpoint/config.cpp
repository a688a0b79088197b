#include "checkpoint/config.h"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace plancha {
namespace {

using Json = nlohmann::json;

// Copying and printing JSON recurse, so its depth is bounded.
constexpr int kMaxDepth = 64;

// Checks the nesting, and rewrites Python's Infinity and NaN, which configs hold but JSON lacks, as null.
std::string screen(std::string_view text, std::string_view file) {
  std::string screened;
  screened.reserve(text.size());
  bool quoted = false;
  for (size_t i = 0, depth = 0; i < text.size();) {
    const char c = text[i];
    size_t length = quoted && c == '\\' ? 2 : 1;
    std::string_view piece = text.substr(i, length);
    if (c == '"') quoted = !quoted;
    if (!quoted) {
      if ((c == '[' || c == '{') && ++depth > kMaxDepth)
        fail(ErrorKind::kBadFile, "{}: JSON is nested over {} deep", file, kMaxDepth);
      if ((c == ']' || c == '}') && depth > 0) --depth;
      for (const std::string_view word : {"-Infinity", "Infinity", "NaN"})
        if (c == word[0] && text.substr(i).starts_with(word)) piece = "null", length = word.size();
    }
    screened += piece;
    i += length;
  }
  return screened;
}

// What a value would have to be to read as a T; null if it does.
template <class T>
const char* unmet(const Json& value) {
  if constexpr (std::is_same_v<T, bool>) {
    return value.is_boolean() ? nullptr : "true or false";
  } else if constexpr (std::is_same_v<T, std::string>) {
    return value.is_string() ? nullptr : "a string";
  } else {
    if (!value.is_number()) return "a number";
    const auto number = value.get<double>();
    if (std::is_integral_v<T> && number != std::floor(number)) return "a whole number";
    return std::abs(number) < double(std::numeric_limits<T>::max()) + 1 ? nullptr : "a smaller number";
  }
}

template <class T>
constexpr bool kIsList = false;
template <class T>
constexpr bool kIsList<std::vector<T>> = true;

}  // namespace

Json parse_json(std::string_view text, std::string_view file) {
  try {
    return Json::parse(screen(text, file));
  } catch (const Json::parse_error& error) {
    fail(ErrorKind::kBadFile, "{}: not valid JSON near byte {}", file, error.byte);
  } catch (const Json::out_of_range&) {
    fail(ErrorKind::kBadFile, "{}: a number in the JSON is too large", file);
  }
}

Config::Config() : Config(Json::object(), "") {}

Config::Config(Json value, std::string file)
    : value_(std::make_shared<const Json>(std::move(value))), file_(std::move(file)) {}

Config Config::parse(std::string_view text, std::string file) {
  Json value = parse_json(text, file);
  return {std::move(value), std::move(file)};
}

template <class T>
T Config::as() const {
  if constexpr (std::is_same_v<T, Config>) {
    return *this;
  } else if constexpr (kIsList<T>) {
    using Item = typename T::value_type;
    if (!value_->is_array()) return T{as<Item>()};
    T items;
    for (const Json& item : *value_) {
      // A vocabulary has too many items to give each a path before it is known to be wrong.
      if constexpr (!std::is_same_v<Item, Config>) {
        if (!unmet<Item>(item)) {
          items.push_back(item.get<Item>());
          continue;
        }
      }
      items.push_back(part(item, std::to_string(items.size())).template as<Item>());
    }
    return items;
  } else {
    if (const char* need = unmet<T>(*value_)) refuse("", formatted("must be {}, not {:.40}", need, dump()));
    return value_->get<T>();
  }
}

template bool Config::as() const;
template int Config::as() const;
template int64_t Config::as() const;
template float Config::as() const;
template double Config::as() const;
template std::string Config::as() const;
template Config Config::as() const;
template std::vector<int> Config::as() const;
template std::vector<int64_t> Config::as() const;
template std::vector<float> Config::as() const;
template std::vector<std::string> Config::as() const;
template std::vector<Config> Config::as() const;

bool Config::is_null(std::string_view key) const { return value_->contains(key) && !has(key); }
bool Config::is_string() const { return value_->is_string(); }
bool Config::is_object() const { return value_->is_object(); }

std::vector<std::string> Config::keys() const {
  if (!is_object()) refuse("", "must be a JSON object");
  std::vector<std::string> names;
  for (const auto& [key, value] : value_->items())
    if (!value.is_null()) names.push_back(key);
  return names;
}

void Config::refuse(std::string_view key, std::string_view problem, ErrorKind kind) const {
  const std::string path = path_to(key);
  fail(kind, "{}: {} {}", file_, path.empty() ? "the content" : path, problem);
}

std::string Config::dump() const { return value_->dump(-1, ' ', false, Json::error_handler_t::replace); }

std::optional<Config> Config::child(std::string_view key) const {
  if (!is_object()) refuse("", "must be a JSON object");
  const auto found = value_->find(key);
  return found == value_->end() || found->is_null() ? std::nullopt : std::optional(part(*found, key));
}

Config Config::part(const Json& value, std::string_view key) const {
  Config inner = *this;
  inner.value_ = {value_, &value};
  inner.path_ = path_to(key);
  return inner;
}

std::string Config::path_to(std::string_view key) const {
  return formatted("{}{}{}", path_, path_.empty() || key.empty() ? "" : ".", key);
}

}  // namespace plancha

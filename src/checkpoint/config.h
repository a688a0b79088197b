#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plancha/error.h"

namespace plancha {

/// JSON from a stranger. Bad syntax and deep nesting are errors that name `file`; a BOM is skipped.
nlohmann::json parse_json(std::string_view text, std::string_view file);

/// A JSON value from a model's files, read by type. Errors name the key and the file. Cheap to copy.
///
/// T is bool, int, int64_t, float, double, std::string, Config, or a std::vector of int, int64_t, float,
/// std::string or Config. A lone value reads as a list of one. A key whose value is null counts as absent.
class Config {
 public:
  Config();  // an object with no keys
  Config(nlohmann::json value, std::string file);
  static Config parse(std::string_view text, std::string file);

  /// This value itself, such as the list that modules.json holds.
  template <class T>
  T as() const;

  template <class T = Config>
  std::optional<T> find(std::string_view key) const {
    const std::optional<Config> value = child(key);
    return value ? std::optional<T>(value->as<T>()) : std::nullopt;
  }

  template <class T = Config>
  T get(std::string_view key) const {
    if (!has(key)) refuse(key, "is missing");
    return *find<T>(key);
  }

  template <class T>
  T get(std::string_view key, std::type_identity_t<T> fallback) const {
    return find<T>(key).value_or(std::move(fallback));
  }

  bool has(std::string_view key) const { return child(key).has_value(); }
  /// Whether the key is there and set to null, which to transformers can differ from leaving it out.
  bool is_null(std::string_view key) const;
  bool is_string() const;
  bool is_object() const;
  /// In alphabetical order, without those set to null.
  std::vector<std::string> keys() const;

  /// Throws "FILE: KEY PROBLEM".
  [[noreturn]] void refuse(std::string_view key, std::string_view problem,
                           ErrorKind kind = ErrorKind::kBadFile) const;

  const std::string& file() const { return file_; }
  const nlohmann::json& json() const { return *value_; }
  /// As JSON text.
  std::string dump() const;

 private:
  std::optional<Config> child(std::string_view key) const;
  Config part(const nlohmann::json& value, std::string_view key) const;
  std::string path_to(std::string_view key) const;

  std::shared_ptr<const nlohmann::json> value_;
  std::string file_, path_;
};

}  // namespace plancha

#pragma once

#include <simdjson.h>

#include <optional>
#include <string>
#include <vector>

#include "plancha/types.h"

namespace plancha::server {

constexpr int kMaxJsonDepth = 64;
constexpr size_t kMaxInputs = 2048;  // prompts, texts or documents of one request

/// A place in a request's JSON. Null counts as absent. A wrong type or range throws an ApiError that names
/// it.
class Field {
 public:
  Field(std::optional<simdjson::dom::element> value, std::string path);

  explicit operator bool() const { return value_.has_value(); }
  bool is_text() const { return value_ && value_->is_string(); }
  bool is_list() const { return value_ && value_->is_array(); }
  bool is_number() const { return value_ && value_->is_number(); }

  Field operator[](std::string_view key) const;
  std::vector<Field> list(size_t most) const;
  std::vector<std::pair<std::string, Field>> members() const;
  /// Absent for anything but a list with elements.
  Field first() const;
  std::string text() const;
  std::optional<std::string> optional_text() const { return value_ ? std::optional(text()) : std::nullopt; }
  Tokens tokens() const;
  /// As JSON text, with its keys in their order. Empty if absent.
  std::string json() const;

  bool flag(bool otherwise = false) const;
  std::optional<int64_t> integer(int64_t lowest, int64_t highest = INT32_MAX) const;
  std::optional<float> number(double lowest, double highest) const;

  /// "'path' " and then the complaint.
  [[noreturn]] void refuse(std::string_view complaint) const;

 private:
  template <class T>
  T as(std::string_view kind) const;

  std::optional<simdjson::dom::element> value_;
  std::string path_;
};

/// Owns what its fields refer to.
class Body {
 public:
  explicit Body(const std::string& text);
  Field operator[](std::string_view key) const { return Field(root_, "")[key]; }

 private:
  simdjson::dom::parser parser_;
  simdjson::dom::element root_;
};

/// A prompt or an embedding's input: a text, a list of token ids, or a list of either. One member is filled.
struct Inputs {
  explicit Inputs(const Field& field);
  size_t size() const { return texts.size() + tokens.size(); }

  std::vector<std::string> texts;
  std::vector<Tokens> tokens;
};

}  // namespace plancha::server

#pragma once

#include <simdjson.h>

#include <concepts>
#include <limits>

#include "options/table.h"
#include "plancha/error.h"

// A caller's JSON, read by type: the server's requests and the C API's options.
namespace plancha {

struct FieldError : Error {
  FieldError(const std::string& message, std::string field, bool absent)
      : Error(ErrorKind::kInvalidArgument, message), path(std::move(field)), missing(absent) {}
  std::string path;  // empty if the whole text is at fault
  bool missing;
};

/// A place in the JSON. Null counts as absent. A wrong type or range throws a FieldError that names it.
class Field {
 public:
  Field(std::optional<simdjson::dom::element> value, std::string path);

  explicit operator bool() const { return value_.has_value(); }
  bool is_text() const { return value_ && value_->is_string(); }
  bool is_list() const { return value_ && value_->is_array(); }
  bool is_number() const { return value_ && value_->is_number(); }

  Field operator[](std::string_view key) const;
  std::vector<Field> list(size_t most = SIZE_MAX) const;
  /// Of a list.
  size_t size() const;
  /// Of an object, those set to null included.
  std::vector<std::string_view> keys() const;
  /// Absent for anything but a list with elements.
  Field first() const;
  std::string_view view() const;
  std::string text() const { return std::string(view()); }
  std::optional<std::string> optional_text() const { return value_ ? std::optional(text()) : std::nullopt; }
  Tokens tokens() const;
  /// As JSON text, with its keys in their order. Empty if absent.
  std::string json() const;
  /// The same, but a string is taken to hold the JSON text.
  std::string embedded_json() const;

  bool flag(bool otherwise = false) const;
  std::optional<int64_t> integer(int64_t lowest, int64_t highest = INT32_MAX) const;

  /// Leaves `out` alone if the field is absent. A lone value reads as a list of one.
  template <class T>
  void read(T& out) const {
    if (value_) convert(out);
  }
  /// Also holds the value to the option's limits.
  void read(const Option& option) const;

  /// "'path' " and then the complaint.
  [[noreturn]] void refuse(std::string_view complaint) const;

 private:
  template <class T>
  T as(std::string_view kind) const;

  void convert(bool& out) const { out = flag(); }
  void convert(float& out) const;
  void convert(uint64_t& out) const;
  void convert(std::string& out) const { out = view(); }
  void convert(Tokens& out) const { out = is_list() ? tokens() : Tokens{int32_t(*integer(INT32_MIN))}; }
  void convert(EarlyStopping& out) const;
  void convert(std::map<int32_t, float>& out) const;
  template <std::integral T>
  void convert(T& out) const {
    if (!value_) refuse("is required");
    out = T(*integer(std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
  }
  template <class T>
  void convert(std::optional<T>& out) const {
    convert(out.emplace());
  }
  template <class T>
  void convert(std::vector<T>& out) const {
    out.clear();
    if (!is_list()) return convert(out.emplace_back());
    for (const Field& element : list()) element.convert(out.emplace_back());
  }

  std::optional<simdjson::dom::element> value_;
  std::string path_;
};

/// Owns what its fields refer to.
class JsonText {
 public:
  /// `name` is for errors.
  JsonText(std::string_view text, std::string_view name, size_t max_depth);
  Field root(std::string path = {}) const { return {root_, std::move(path)}; }
  /// The root must be an object.
  Field operator[](std::string_view key) const { return root()[key]; }

 private:
  simdjson::dom::parser parser_;
  simdjson::dom::element root_;
};

}  // namespace plancha

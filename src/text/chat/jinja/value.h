#pragma once

#include <array>
#include <concepts>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/error.h"
#include "text/chat/jinja/budget.h"

namespace plancha::jinja {

/// Where Python would raise.
template <class... Args>
[[noreturn]] void raise(std::format_string<Args...> message, Args&&... args) {
  fail(ErrorKind::kInvalidArgument, message, std::forward<Args>(args)...);
}

enum class Type : uint8_t {
  kUndefined,
  kNone,
  kBool,
  kInt,
  kFloat,
  kText,
  kMarkup,  // text marked safe: what is added to it gets HTML-escaped
  kList,
  kTuple,
  kRange,
  kView,      // a dict's keys, values or items
  kIterator,  // always true, of unknown length, and read once
  kDict,
  kObject,
};

class Dict;
class Object;
class Value;
using List = std::vector<Value>;

/// An immutable Python value, cheap to copy. An accessor raises if the type is not its own.
class Value {
 public:
  Value() = default;
  Value(std::nullptr_t) : type_(Type::kNone) {}
  template <std::integral T>
  Value(T number) : type_(std::same_as<T, bool> ? Type::kBool : Type::kInt), integer_(int64_t(number)) {}
  Value(double number);
  Value(std::string text, Type type = Type::kText);
  Value(std::string_view text) : Value(std::string(text)) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(List elements, Type type = Type::kList);
  Value(Dict dict);
  /// `source` is the value that the object keeps alive.
  Value(std::shared_ptr<Object> object, const Value& source);
  static Value undefined(std::string_view name);

  Type type() const { return type_; }
  bool is(Type type) const { return type_ == type; }
  bool is_defined() const { return type_ != Type::kUndefined; }
  bool is_nothing() const { return type_ <= Type::kNone; }
  bool is_integer() const { return is(Type::kBool) || is(Type::kInt); }
  bool is_number() const { return is_integer() || is(Type::kFloat); }
  bool is_text() const { return is(Type::kText) || is(Type::kMarkup); }
  bool is_array() const { return type_ >= Type::kList && type_ <= Type::kRange; }
  bool is_iterable() const { return !is_defined() || (type_ >= Type::kText && type_ <= Type::kDict); }
  bool is_same(const Value& other) const;

  int64_t integer() const;
  double number() const;
  const std::string& text() const;
  const List& array() const;
  const Dict& dict() const;
  Object& object() const;
  [[noreturn]] void refuse(std::string_view wanted) const;

  bool truth() const;
  size_t length() const;
  /// What a loop over it gives.
  List elements() const;
  Value first() const;
  std::string str() const;
  std::string repr() const;

  friend bool operator==(const Value& a, const Value& b);
  friend bool operator<(const Value& a, const Value& b);

 private:
  template <class T>
  T& held() const {
    return *static_cast<T*>(held_.get());
  }
  void enclose(const Value& inner);
  void write_repr(std::string& out) const;

  Type type_ = Type::kUndefined;
  int depth_ = 0;
  int64_t integer_ = 0;         // or a float's bits
  std::shared_ptr<void> held_;  // a string (an undefined value's name too), List, Dict or Object
};

/// Keeps the order of insertion.
class Dict {
 public:
  struct Entry {
    Value key, value;
  };
  void set(const Value& key, Value value);
  /// Undefined if the key is absent.
  Value get(const Value& key) const;
  const Value* find(const Value& key) const;
  const std::vector<Entry>& entries() const { return entries_; }

 private:
  std::vector<Entry> entries_;
  std::unordered_map<std::string, size_t> places_;
};

struct Arguments {
  List positional;
  Dict keywords;

  /// The parameters of a function, given by place or by name.
  template <class... Names>
  std::array<std::optional<Value>, sizeof...(Names)> take(Names... names) const {
    std::array<std::optional<Value>, sizeof...(Names)> values;
    bind(std::array<std::string_view, sizeof...(Names)>{names...}, values);
    return values;
  }
  void bind(std::span<const std::string_view> names, std::span<std::optional<Value>> values) const;
  const Value& at(size_t place) const;
  /// Without the first `count` positional ones.
  Arguments after(size_t count) const;
};

/// A function, a namespace or a loop.
class Object {
 public:
  virtual ~Object() = default;
  virtual Value attribute(std::string_view name) { return Value::undefined(name); }
  virtual void assign(std::string_view name, const Value& value);
  virtual bool is_callable() const { return false; }
  virtual Value call(const Arguments& arguments);
};

Value function(std::function<Value(const Arguments&)> body, const Value& source = {});
Value pair(Value first, Value second);

}  // namespace plancha::jinja

#include "text/chat/jinja/value.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "text/chat/jinja/strings.h"

namespace plancha::jinja {
namespace {

constexpr size_t kOverhead = 96;  // of an allocation, with its counts

template <class T>
std::shared_ptr<void> hold(T data, size_t bytes) {
  struct Held {
    Held(T&& moved, size_t size) : data(std::move(moved)), holding(size) {}
    T data;
    Holding holding;
  };
  const auto held = std::make_shared<Held>(std::move(data), bytes + kOverhead);
  return {held, &held->data};
}

/// Equal for keys that Python takes as equal. No valid UTF-8 starts with 0xff.
std::string hash_text(const Value& key) {
  if (key.is_text()) return key.text();
  if (key.is(Type::kList) || key.is(Type::kDict)) key.refuse("a hashable value");
  return "\xff" + (key.is_integer() ? std::to_string(key.integer()) : key.repr());
}

class Function : public Object {
 public:
  explicit Function(std::function<Value(const Arguments&)> body) : body_(std::move(body)) {}
  bool is_callable() const override { return true; }
  Value call(const Arguments& arguments) override { return body_(arguments); }

 private:
  std::function<Value(const Arguments&)> body_;
  Holding holding_{2 * kOverhead};
};

}  // namespace

Value::Value(double number) : type_(Type::kFloat), integer_(std::bit_cast<int64_t>(number)) {}

Value::Value(std::string text, Type type) : type_(type) {
  const size_t bytes = text.size();
  check_text_size(bytes);
  held_ = hold(std::move(text), bytes);
}

Value::Value(List elements, Type type) : type_(type) {
  for (const Value& element : elements) enclose(element);
  const size_t bytes = elements.capacity() * sizeof(Value);
  held_ = hold(std::move(elements), bytes);
}

Value::Value(Dict dict) : type_(Type::kDict) {
  size_t bytes = 0;
  for (const auto& [key, value] : dict.entries()) {
    enclose(key);
    enclose(value);
    bytes += sizeof(Dict::Entry) + kOverhead + hash_text(key).size();
  }
  held_ = hold(std::move(dict), bytes);
}

Value::Value(std::shared_ptr<Object> object, const Value& source)
    : type_(Type::kObject), held_(std::move(object)) {
  enclose(source);
}

Value Value::undefined(std::string_view name) {
  return {std::string(name.substr(0, character_offset(name, 60))), Type::kUndefined};
}

void Value::enclose(const Value& inner) {
  depth_ = std::max(depth_, inner.depth_ + 1);
  if (depth_ > kMaxValueDepth) raise("a value is nested more than {} deep", kMaxValueDepth);
}

void Value::refuse(std::string_view wanted) const {
  static constexpr std::array kNames = {"an undefined value",
                                        "None",
                                        "a boolean",
                                        "an integer",
                                        "a float",
                                        "a string",
                                        "a string",
                                        "a list",
                                        "a tuple",
                                        "a range",
                                        "a dict's view",
                                        "a generator",
                                        "a dict",
                                        "a function or object"};
  if (!is_defined() && held_) raise("'{}' is undefined", held<std::string>());
  raise("expected {}, not {}", wanted, kNames[size_t(type_)]);
}

bool Value::is_same(const Value& other) const {
  return type_ == other.type_ && integer_ == other.integer_ && held_ == other.held_;
}

int64_t Value::integer() const {
  if (!is_integer()) refuse("an integer");
  return integer_;
}

double Value::number() const {
  if (!is_number()) refuse("a number");
  return is_integer() ? double(integer_) : std::bit_cast<double>(integer_);
}

const std::string& Value::text() const {
  if (!is_text()) refuse("a string");
  spend_bytes(held<std::string>().size());
  return held<std::string>();
}

const List& Value::array() const {
  if (!is_array()) refuse("a list");
  return held<List>();
}

const Dict& Value::dict() const {
  if (!is(Type::kDict)) refuse("a dict");
  return held<Dict>();
}

Object& Value::object() const {
  if (!is(Type::kObject)) refuse("a function or namespace");
  return held<Object>();
}

bool Value::truth() const {
  if (is_nothing()) return false;
  if (is_number()) return number() != 0;
  if (is_text()) return !held<std::string>().empty();
  return is(Type::kIterator) || is(Type::kObject) || length() > 0;
}

size_t Value::length() const {
  if (!is_defined()) return 0;
  if (is_text()) return character_count(text());
  if (is(Type::kDict)) return dict().entries().size();
  if (!is_array() && !is(Type::kView)) refuse("a value with a length");
  return held<List>().size();
}

List Value::elements() const {
  if (!is_iterable()) refuse("an iterable value");
  List result;
  if (is_text()) {
    for (std::string_view rest = text(); !rest.empty();) result.emplace_back(take_character(rest));
  } else if (is(Type::kDict)) {
    for (const Dict::Entry& entry : dict().entries()) result.push_back(entry.key);
  } else if (is(Type::kIterator)) {
    result.swap(held<List>());
  } else if (is_defined()) {
    result = held<List>();
  }
  spend(result.size());
  return result;
}

Value Value::first() const {
  if (is_array()) return array().empty() ? undefined("first") : array()[0];
  const List all = elements();
  if (all.empty()) return undefined("first");
  if (is(Type::kIterator)) held<List>().assign(all.begin() + 1, all.end());
  return all[0];
}

std::string Value::str() const { return is_text() ? text() : is_defined() ? repr() : ""; }

std::string Value::repr() const {
  std::string out;
  write_repr(out);
  return out;
}

void Value::write_repr(std::string& out) const {
  spend(1);
  check_text_size(out.size());
  const char* separator = "";
  switch (type_) {
    case Type::kUndefined:
      out += "Undefined";
      break;
    case Type::kNone:
      out += "None";
      break;
    case Type::kBool:
      out += truth() ? "True" : "False";
      break;
    case Type::kInt:
      out += std::to_string(integer_);
      break;
    case Type::kFloat:
      out += float_repr(number());
      break;
    case Type::kText:
      out += text_repr(text());
      break;
    case Type::kMarkup:
      out += formatted("Markup({})", text_repr(text()));
      break;
    case Type::kList:
    case Type::kTuple:
      out += is(Type::kList) ? '[' : '(';
      for (const Value& element : array()) element.write_repr(out += std::exchange(separator, ", "));
      out += is(Type::kList) ? "]" : length() == 1 ? ",)" : ")";
      break;
    case Type::kDict:
      out += '{';
      for (const auto& [key, value] : dict().entries()) {
        key.write_repr(out += std::exchange(separator, ", "));
        value.write_repr(out += ": ");
      }
      out += '}';
      break;
    default:
      refuse("a value that can be printed");
  }
}

bool operator==(const Value& a, const Value& b) {
  spend(1);
  if (a.is_integer() && b.is_integer()) return a.integer_ == b.integer_;
  if (a.is_number() && b.is_number()) return a.number() == b.number();
  if (a.is_text() && b.is_text()) {
    return a.held<std::string>().size() == b.held<std::string>().size() && a.text() == b.text();
  }
  if (a.type_ != b.type_) return false;
  if (a.is_nothing() || a.held_ == b.held_) return true;
  if (a.is_array()) return a.array() == b.array();
  if (a.is(Type::kView)) return std::ranges::is_permutation(a.held<List>(), b.held<List>());
  return a.is(Type::kDict) && a.length() == b.length() &&
         std::ranges::all_of(a.dict().entries(), [&](const Dict::Entry& entry) {
           const Value* other = b.dict().find(entry.key);
           return other != nullptr && *other == entry.value;
         });
}

bool operator<(const Value& a, const Value& b) {
  spend(1);
  if (a.is_integer() && b.is_integer()) return a.integer_ < b.integer_;
  if (a.is_text()) return a.text() < b.text();
  if (!a.is_array()) return a.number() < b.number();
  const auto [left, right] = std::ranges::mismatch(a.array(), b.array());
  return right != b.array().end() && (left == a.array().end() || *left < *right);
}

void Dict::set(const Value& key, Value value) {
  spend(1);
  const auto [place, added] = places_.emplace(hash_text(key), entries_.size());
  if (added) entries_.push_back({key, {}});
  entries_[place->second].value = std::move(value);
}

const Value* Dict::find(const Value& key) const {
  const auto place = key.is_text() ? places_.find(key.text()) : places_.find(hash_text(key));
  return place == places_.end() ? nullptr : &entries_[place->second].value;
}

Value Dict::get(const Value& key) const {
  const Value* value = find(key);
  return value != nullptr ? *value : Value::undefined(key.str());
}

void Arguments::bind(std::span<const std::string_view> names, std::span<std::optional<Value>> values) const {
  if (positional.size() > names.size()) raise("a call has more than {} arguments", names.size());
  std::ranges::copy(positional, values.begin());
  for (const auto& [key, value] : keywords.entries()) {
    spend(names.size());
    const size_t place = std::ranges::find(names, key.text()) - names.begin();
    if (place == names.size() || values[place]) raise("unexpected argument '{}'", key.text());
    values[place] = value;
  }
}

const Value& Arguments::at(size_t place) const {
  if (place >= positional.size()) raise("a call lacks argument {}", place + 1);
  return positional[place];
}

Arguments Arguments::after(size_t count) const {
  return {List(positional.begin() + ptrdiff_t(std::min(count, positional.size())), positional.end()),
          keywords};
}

void Object::assign(std::string_view name, const Value& /*value*/) {
  raise("'{}' can be assigned only on a namespace", name);
}

Value Object::call(const Arguments& /*arguments*/) { raise("this object cannot be called"); }

Value function(std::function<Value(const Arguments&)> body, const Value& source) {
  return {std::make_shared<Function>(std::move(body)), source};
}

Value pair(Value first, Value second) { return {List{std::move(first), std::move(second)}, Type::kTuple}; }

}  // namespace plancha::jinja

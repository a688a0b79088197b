#include "text/chat/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "text/chat/jinja/builtins.h"
#include "text/chat/jinja/strings.h"

namespace plancha::jinja {
namespace {

int64_t integer_arithmetic(std::string_view symbol, int64_t a, int64_t b) {
  __int128_t result = 0;
  if (symbol == "**") {
    // Past 64 factors only 0, 1 and -1 fit, and for those only the parity matters.
    result = 1;
    for (int64_t left = std::min(b, 64 + b % 2); left > 0; --left)
      result = integer_arithmetic("*", int64_t(result), a);
  } else if (symbol == "//" || symbol == "%") {
    const __int128_t wide = a, floor = wide / b - int(wide % b != 0 && (a < 0) != (b < 0));
    result = symbol == "//" ? floor : wide - floor * b;
  } else {
    result = symbol == "+" ? __int128_t(a) + b : symbol == "-" ? __int128_t(a) - b : __int128_t(a) * b;
  }
  if (result != int64_t(result)) raise("an integer does not fit in 63 bits");
  return int64_t(result);
}

double float_arithmetic(std::string_view symbol, double a, double b) {
  if (symbol == "**") return std::pow(a, b);
  if (symbol != "//" && symbol != "%")
    return symbol == "+" ? a + b : symbol == "-" ? a - b : symbol == "*" ? a * b : a / b;
  double remainder = std::fmod(a, b);
  if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
  return symbol == "%" ? std::copysign(remainder, b) : std::copysign(std::round((a - remainder) / b), a / b);
}

Value add_texts(const Value& a, const Value& b) {
  if (!a.is(Type::kMarkup) && !b.is(Type::kMarkup)) return a.text() + b.text();
  const auto safe = [](const Value& side) {
    return side.is(Type::kMarkup) ? side.text() : escape_html(side.text());
  };
  return {safe(a) + safe(b), Type::kMarkup};
}

Value add_arrays(const Value& a, const Value& b) {
  if (a.type() != b.type()) b.refuse(a.is(Type::kList) ? "a list" : "a tuple");
  spend(a.length() + b.length());
  List joined = a.array();
  joined.insert(joined.end(), b.array().begin(), b.array().end());
  return {std::move(joined), a.type()};
}

Value repeat(const Value& unit, int64_t count) {
  const size_t times = unit.truth() ? std::clamp<int64_t>(count, 0, kMaxText + 1) : 0;
  check_text_size(times * (unit.is_text() ? unit.text().size() : unit.length() * sizeof(Value)));
  spend(times);
  std::string text;
  List list;
  for (size_t i = 0; i < times; ++i) {
    if (unit.is_text()) {
      text += unit.text();
    } else {
      list.insert(list.end(), unit.array().begin(), unit.array().end());
    }
  }
  return unit.is_text() ? Value(std::move(text)) : Value(std::move(list), unit.type());
}

Value percent_format(std::string_view pattern, const Value& values) {
  const List list = values.is(Type::kTuple) ? values.array() : List{values};
  std::string out;
  size_t used = 0;
  for (size_t place = 0; (place = pattern.find('%')) != std::string_view::npos;
       pattern.remove_prefix(place + 2)) {
    out += pattern.substr(0, place);
    const std::string_view letter = pattern.substr(place + 1, 1);
    if (letter == "%") {
      out += letter;
      continue;
    }
    if (letter != "s" && letter != "r" && letter != "d") raise("a % format supports only %s, %r and %d");
    if (used == list.size()) raise("a % format has too few values");
    const Value& value = list[used++];
    out += letter == "s" ? value.str() : letter == "r" ? value.repr() : std::to_string(value.integer());
    check_text_size(out.size());
  }
  if (used < list.size()) raise("a % format has too many values");
  return out.append(pattern);
}

bool contains(const Value& whole, const Value& part) {
  if (whole.is_text()) return find(whole.text(), part.text()) != std::string_view::npos;
  if (whole.is(Type::kDict)) return whole.dict().find(part) != nullptr;
  return std::ranges::count(whole.elements(), part) > 0;
}

std::optional<Value> element(const Value& object, const Value& key) {
  if (object.is(Type::kDict)) {
    const Value* found = object.dict().find(key);
    return found != nullptr ? std::optional(*found) : std::nullopt;
  }
  if (!key.is_integer() || (!object.is_text() && !object.is_array())) return std::nullopt;
  const auto length = int64_t(object.length());
  const int64_t index = key.integer() + (key.integer() < 0 ? length : 0);
  if (index < 0 || index >= length) return std::nullopt;
  return object.is_text() ? slice(object, index, index + 1, nullptr) : object.array()[index];
}

}  // namespace

Value arithmetic(std::string_view symbol, const Value& a, const Value& b) {
  if (symbol == "~") return a.str() + b.str();
  if (symbol == "+" && a.is_text()) return add_texts(a, b);
  if (symbol == "+" && a.is_array()) return add_arrays(a, b);
  if (symbol == "%" && a.is_text()) return percent_format(a.text(), b);
  if (symbol == "*" && (a.is_text() || a.is_array())) return repeat(a, b.integer());
  if (symbol == "*" && (b.is_text() || b.is_array())) return repeat(b, a.integer());
  const double left = a.number(), right = b.number();
  if (right == 0 && (symbol[0] == '/' || symbol == "%")) raise("division by zero");
  const bool whole = a.is_integer() && b.is_integer() && symbol != "/" && (symbol != "**" || right >= 0);
  return whole ? Value(integer_arithmetic(symbol, a.integer(), b.integer()))
               : float_arithmetic(symbol, left, right);
}

bool compare(std::string_view symbol, const Value& a, const Value& b) {
  if (symbol == "==" || symbol == "!=") return (a == b) == (symbol == "==");
  if (symbol == "in" || symbol == "not in") return contains(b, a) == (symbol == "in");
  return (symbol[0] == '<' ? a < b : b < a) || (symbol.ends_with('=') && a == b);
}

Value attribute(const Value& object, const Value& name) {
  if (!object.is_defined()) object.refuse("a value with attributes");
  if (object.is(Type::kObject)) return object.object().attribute(name.text());
  if (std::optional<Value> bound = method(object, name.text())) return *bound;
  return object.is(Type::kDict) ? object.dict().get(name) : Value::undefined(name.text());
}

Value item(const Value& object, const Value& key) {
  if (std::optional<Value> found = element(object, key)) return *found;
  return attribute(object, key.is_text() ? key : "[" + key.repr() + "]");
}

Value slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (!object.is_text() && !object.is_array()) object.refuse("a string or list to slice");
  const auto length = int64_t(object.length());
  const int64_t stride = step.is(Type::kNone) ? 1 : std::clamp(step.integer(), -length - 1, length + 1);
  if (stride == 0) raise("a slice's step is zero");
  const int64_t lowest = stride > 0 ? 0 : -1, highest = lowest + length;
  const auto bound = [&](const Value& given, int64_t otherwise) {
    if (given.is(Type::kNone)) return otherwise;
    return std::clamp(given.integer() + (given.integer() < 0 ? length : 0), lowest, highest);
  };
  const int64_t from = bound(start, stride > 0 ? lowest : highest),
                to = bound(stop, stride > 0 ? highest : lowest);
  if (object.is_text() && stride == 1) {
    const std::string_view tail =
        std::string_view(object.text()).substr(character_offset(object.text(), from));
    return tail.substr(0, character_offset(tail, std::max<int64_t>(to - from, 0)));
  }
  const Value source = object.is_text() ? object.elements() : object;
  List picked;
  for (int64_t i = from; stride > 0 ? i < to : i > to; i += stride) picked.push_back(source.array()[i]);
  return object.is_text() ? join(picked, "") : Value(std::move(picked), object.type());
}

}  // namespace plancha::jinja

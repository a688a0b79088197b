#pragma once

#include <cmath>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "text/grammar/automaton.h"
#include "text/grammar/value_reader.h"

namespace plancha::text {

enum JsonType : unsigned {
  kNull = 1,
  kBoolean = 2,
  kInteger = 4,
  kFraction = 8,  // the numbers that are not whole
  kString = 16,
  kArray = 32,
  kObject = 64,
  kAnyType = 127,
};

using Wide = __int128;
constexpr int kDecimals = 15;  // of numbers with bounds or steps
constexpr Wide power_of_ten(int exponent) { return exponent == 0 ? 1 : 10 * power_of_ten(exponent - 1); }
/// A magnitude's shortest decimal form, in units of its last decimal. None if it has more, or passes 64 bits.
std::optional<Wide> in_units(long double number);
Wide common_multiple(Wide first, Wide second);

/// A value of `enum` or `const`.
struct Literal {
  std::string json;
  unsigned type;
  long double number = 0;  // or a string's length
  std::string text;        // of a string
};

/// A lower bound on numbers. An upper one is kept as the lower bound on their negatives.
struct Bound {
  long double value = -HUGE_VALL;  // holds any 64-bit integer exactly
  bool exclusive = false;

  bool admits(long double number) const { return exclusive ? number > value : number >= value; }
  auto operator<=>(const Bound&) const = default;  // the greater is the tighter
};

struct Lengths {
  int32_t least = 0, most = kUnbounded;
  auto operator<=>(const Lengths&) const = default;
};

/// The keywords whose conjunction is again one of each.
struct Limits {
  unsigned types = kAnyType;
  Bound lower, negated_upper;
  Lengths characters, items, members;
  Wide step = 0;  // of multipleOf, in_units
  bool distinct_items = false;

  void narrow(const Limits& other);
};

struct Schema {
  using List = std::vector<const Schema*>;

  Limits limits;
  std::vector<std::string> patterns;  // a format is one too
  std::optional<std::vector<Literal>> values;
  std::optional<std::vector<std::string>> property_order;
  std::map<std::string, const Schema*> properties;
  std::vector<std::string> required;
  std::vector<std::pair<std::string, const Schema*>> pattern_properties;
  const Schema *other_properties = nullptr, *property_names = nullptr;
  List first_items;
  const Schema* other_items = nullptr;
  List all_of;             // with the target of $ref, and a schema each for const, anyOf and oneOf
  List branches;           // if any, one of them must hold
  bool exclusive = false;  // and only one
};

Limits limits_of(const Schema::List& schemas);

/// The root and every schema that it reaches, root first. Keywords that cannot be enforced are refused, or if
/// `lenient` passed over.
std::deque<Schema> parse_schema(std::string_view text, bool lenient);

/// The same for JSON texts of equal values: 1 and 1.0 are, and objects with their keys in another order.
std::string json_identity(std::string_view json);

}  // namespace plancha::text

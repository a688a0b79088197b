#pragma once

#include <cmath>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "text/grammar/automaton.h"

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

/// A value of `enum` or `const`.
struct Literal {
  std::string json;
  unsigned type;
  long double number = 0;  // or a string's length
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
  Lengths characters, items;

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
  const Schema* other_properties = nullptr;
  List first_items;
  const Schema* other_items = nullptr;
  List all_of;             // with the target of $ref, and a schema each for const, anyOf and oneOf
  List branches;           // if any, one of them must hold
  bool exclusive = false;  // and only one
};

/// The root and every schema that it reaches, root first. Refuses keywords that cannot be enforced.
std::deque<Schema> parse_schema(std::string_view text);

/// As a JSON string.
std::string json_quote(std::string_view text);

}  // namespace plancha::text

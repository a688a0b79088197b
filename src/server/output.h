#pragma once

#include <chrono>
#include <nlohmann/json.hpp>
#include <random>

#include "base/strings.h"

namespace plancha::server {

/// Keeps its keys in order, and prints a float with only the digits that it has.
using Json =
    nlohmann::basic_json<nlohmann::ordered_map, std::vector, std::string, bool, int64_t, uint64_t, float>;

/// A token may be part of a character, which becomes U+FFFD.
inline std::string dump(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

/// Adds JSON text to an object's text, unless it is empty. A client's or a model's own JSON passes through
/// this way, since Json would round its numbers.
inline std::string with_member(std::string object, std::string_view key, std::string_view json) {
  if (json.empty()) return object;
  object.pop_back();
  object.append(object.size() > 1 ? ",\"" : "\"").append(key).append("\":").append(json) += '}';
  return object;
}

/// Of two objects' texts. Where both have a key, the second's counts.
inline std::string merged(std::string first, const std::string& second) {
  if (first == "{}" || second == "{}") return first == "{}" ? second : first;
  first.back() = ',';
  return first.append(second, 1);
}

inline std::string list_of(const std::vector<std::string>& json) { return "[" + join(json, ",") + "]"; }

/// RFC 3339's form of seconds since 1970.
inline std::string timestamp(int64_t seconds) {
  return formatted("{:%FT%TZ}", std::chrono::sys_seconds(std::chrono::seconds(seconds)));
}

inline std::string new_id(std::string_view prefix) {
  std::random_device random;
  return formatted("{}{:08x}{:08x}{:08x}", prefix, random(), random(), random());
}

}  // namespace plancha::server

#pragma once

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

inline std::string new_id(std::string_view prefix) {
  std::random_device random;
  return formatted("{}-{:08x}{:08x}{:08x}", prefix, random(), random(), random());
}

}  // namespace plancha::server

#pragma once

#include "base/strings.h"

namespace plancha {

inline std::string human_bytes(double bytes) {
  if (bytes >= 1e9) return formatted("{:.2f} GB", bytes / 1e9);
  return bytes >= 1e6 ? formatted("{:.1f} MB", bytes / 1e6) : formatted("{:.1f} kB", bytes / 1e3);
}

}  // namespace plancha

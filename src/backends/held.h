#pragma once

#include "backends/device.h"

namespace plancha {

/// A weight as a device holds it, which may be wider or narrower than its file does.
struct Held {
  Format format;
  int64_t bytes;
};

/// On a device that takes the first `format_count` formats.
Held held(const Tensor& weight, int format_count, Precision precision);

}  // namespace plancha

#pragma once

#include "backends/device.h"

namespace plancha {

/// A weight as a device holds it, which may be wider or narrower than its file does.
struct Held {
  Format format;
  int64_t bytes;
};

Held held(const Tensor& weight, Precision precision);

}  // namespace plancha

#pragma once

#include "backends/devices.h"

namespace plancha::vulkan {

struct Survey {
  std::vector<DeviceDescription> devices;  // those that can run a tier
  std::string problem;                     // why there are none, or why one was left out
};

Survey survey();

/// `index` counts Survey::devices.
std::unique_ptr<Device> open(int index, const DeviceOptions& options);

}  // namespace plancha::vulkan

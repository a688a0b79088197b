#pragma once

#include <functional>

#include "backends/devices.h"

namespace plancha::vulkan {

struct Survey {
  std::vector<DeviceDescription> devices;  // those that can run a tier
  std::vector<std::string> details;        // of each: its limits, features and quirks
  std::string problem;                     // why there are none, or why one was left out
};

Survey survey();

/// Says how a device's results are wrong, or nothing.
using Check = std::function<std::string(Device&)>;

/// `index` counts Survey::devices. A tier is checked on its first use with a driver, and dropped if it fails.
std::unique_ptr<Device> open(int index, const DeviceOptions& options, const Check& check);

/// Checks every tier afresh.
std::vector<CheckResult> check_tiers(int index, const Check& check);

}  // namespace plancha::vulkan

#pragma once

#include "backends/back_end.h"

namespace plancha::vulkan {

Survey survey();

/// `index` counts Survey::devices. A tier is checked on its first use with a driver, and dropped if it fails.
std::unique_ptr<Device> open(int index, const DeviceOptions& options, const Check& check);

/// Checks every tier afresh.
std::vector<CheckResult> check_tiers(int index, const Check& check);

}  // namespace plancha::vulkan

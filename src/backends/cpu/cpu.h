#pragma once

#include "backends/devices.h"

namespace plancha::cpu {

DeviceDescription describe();
std::unique_ptr<Device> open(const DeviceOptions& options);

}  // namespace plancha::cpu

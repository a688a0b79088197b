#pragma once

#include <optional>

#include "backends/devices.h"
#include "backends/split.h"

namespace plancha {

/// Shares a program's layers evenly between devices, as far as each has room, and gives the rest to the CPU.
/// `gpu_layers` says how many go to GPUs, whatever their room, or fewer if the program cannot be cut there.
/// Each device keeps `reserved` bytes free.
std::vector<DeviceShare> share_layers(const Program& program, Precision precision,
                                      std::vector<std::unique_ptr<Device>> devices,
                                      std::optional<int> gpu_layers, const DeviceOptions& options,
                                      int64_t reserved = 0);

}  // namespace plancha

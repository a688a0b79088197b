#pragma once

#include <optional>

#include "backends/devices.h"

// A model's layers over several devices.
namespace plancha {

struct DeviceShare {
  std::unique_ptr<Device> device;
  int layers = 0;
};

/// A device that runs the first layers of a program on the first share, and so on. Each has a cache for
/// its own layers, and the values between them pass through the host.
std::unique_ptr<Device> split_device(std::vector<DeviceShare> shares);

/// Bytes of keys and values for one token, in the cache layers that these layers use.
int64_t cache_bytes_per_token(const Program& program, Precision precision, int first_layer, int end_layer);

/// Shares a program's layers evenly between devices, as far as each has room, and gives the rest to the CPU.
/// `gpu_layers` says how many go to GPUs, whatever their room. The first device keeps `reserved` bytes free.
std::vector<DeviceShare> share_layers(const Program& program, Precision precision,
                                      std::vector<std::unique_ptr<Device>> devices,
                                      std::optional<int> gpu_layers, const DeviceOptions& options,
                                      int64_t reserved = 0);

}  // namespace plancha

#pragma once

#include "backends/device.h"

// A model's layers over several devices.
namespace plancha {

struct DeviceShare {
  std::unique_ptr<Device> device;
  int layers = 0;
};

/// A device that runs the first layers of a program on the first share, and so on. Each has a cache for
/// its own layers, and the values between them pass through the host.
std::unique_ptr<Device> split_device(std::vector<DeviceShare> shares);

}  // namespace plancha

#pragma once

#include <string_view>

#include "backends/device.h"

namespace plancha {

struct DeviceOptions {
  int threads = 0;                           // of the CPU back end; 0 for every usable core
  std::string tier;                          // one of DeviceDescription::tiers; empty for the best
  std::vector<const CustomKernel*> kernels;  // "auto" passes over a back end that one of them has no code for
  bool scans = false;    // the program has recurrent layers, so a GPU must pass their check too
  bool experts = false;  // likewise
};

/// Keeps "auto" from the back ends that one of the program's custom kernels has no code for.
DeviceOptions suited_to(const Program& program, DeviceOptions options);

struct OpenedDevice {
  std::unique_ptr<Device> device;
  std::string reason;  // why "auto" fell back to the CPU, if it did
};

/// The CUDA devices, the Vulkan ones, then the CPU.
std::vector<DeviceDescription> list_devices();

struct CheckResult {
  std::string name;     // of a tier, and whether its dispatches overlapped
  std::string problem;  // empty if it passed
};

/// Compares each tier of a listed device with the CPU's float32 results.
std::vector<CheckResult> check_device(const DeviceDescription& device);

/// Takes "auto", "cpu", "vulkan[:N]" or "cuda[:N]". A named device that is absent is an error.
OpenedDevice open_device(std::string_view name, const DeviceOptions& options = {});

}  // namespace plancha

#pragma once

#include "backends/back_end.h"

// The CUDA back end is a library of its own, so that the program starts on machines without CUDA.
namespace plancha::cuda {

/// What that library exports, through `const Module* plancha_cuda()`.
struct Module {
  Survey (*survey)();
  /// `index` counts Survey::devices.
  std::unique_ptr<Device> (*open)(int index, const DeviceOptions& options);
};

/// These load the library first. Without a driver they return at once.
Survey survey();
std::unique_ptr<Device> open(int index, const DeviceOptions& options);

}  // namespace plancha::cuda

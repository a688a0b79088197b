#pragma once

#include "plancha/load.h"

namespace plancha {

struct DeviceReport {
  DeviceInfo device;
  std::string details;  // a GPU's limits, features and known quirks
  /// Each tier's name, and how its results are wrong; empty if they are right.
  std::vector<std::pair<std::string, std::string>> checks;
};

struct Diagnosis {
  std::string vulkan_problem;  // why Vulkan has no device, or why one was left out
  std::vector<DeviceReport> devices;
};

/// Runs a small model on every tier of every device. Later loads go by what it finds.
Diagnosis diagnose();

}  // namespace plancha

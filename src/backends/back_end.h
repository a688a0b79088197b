#pragma once

#include "backends/devices.h"

namespace plancha {

struct Survey {
  std::vector<DeviceDescription> devices;  // those that can run a tier
  std::string problem;                     // why there are none, or why one was left out
};

/// Says how a device's results are wrong, or nothing.
using Check = std::function<std::string(Device&)>;

/// A row of the table of GPU back ends in devices.cpp. An `index` counts Survey::devices.
struct BackEnd {
  std::string_view name, title;  // as --device takes it, and as messages give it
  Survey (*survey)();
  std::unique_ptr<Device> (*open)(int index, const DeviceOptions& options);
  bool (*has_code)(const CustomKernel& kernel);
  /// For one that runs the self-check by itself as it opens, and keeps the verdicts: checks every tier
  /// afresh.
  std::vector<CheckResult> (*check_tiers)(int index) = nullptr;
  const char* index_variable = nullptr;  // which names one of its devices, for "auto" too
  std::string (*check_at_opening)(Device& device) = nullptr;
};

}  // namespace plancha

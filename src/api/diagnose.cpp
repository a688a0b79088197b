#include "plancha/diagnose.h"

#include "backends/vulkan/vulkan.h"
#include "base/error.h"

namespace plancha {

Diagnosis diagnose() {
  Diagnosis diagnosis{vulkan::survey().problem};
  const std::vector<DeviceDescription> listed = list_devices();
  for (const DeviceInfo& device : devices()) {
    DeviceReport& report = diagnosis.devices.emplace_back(DeviceReport{device});
    for (const DeviceDescription& it : listed)
      if (it.id == device.id) report.details = it.details;
    try {
      for (const auto& [name, problem] : check_device({.id = device.id, .tiers = device.tiers}))
        report.checks.emplace_back(name, problem);
    } catch (const Error& error) {
      report.checks.emplace_back("opening", error.what());
    }
  }
  return diagnosis;
}

}  // namespace plancha

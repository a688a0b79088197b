#include "plancha/diagnose.h"

#include "backends/vulkan/vulkan.h"
#include "base/error.h"

namespace plancha {

Diagnosis diagnose() {
  const vulkan::Survey survey = vulkan::survey();
  Diagnosis diagnosis{survey.problem};
  for (const DeviceInfo& device : devices()) {
    DeviceReport& report = diagnosis.devices.emplace_back(DeviceReport{device});
    for (size_t i = 0; i < survey.devices.size(); ++i)
      if (survey.devices[i].id == device.id) report.details = survey.details[i];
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

#include "backends/devices.h"

#include "backends/cpu/cpu.h"
#include "base/error.h"

namespace plancha {

std::vector<DeviceDescription> list_devices() { return {cpu::describe()}; }

OpenedDevice open_device(std::string_view name, const DeviceOptions& options) {
  if (name != "auto" && name != "cpu") fail(ErrorKind::kNotFound, "no device '{}'", name);
  return {cpu::open(options)};
}

}  // namespace plancha

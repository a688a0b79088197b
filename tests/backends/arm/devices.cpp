#include "backends/devices.h"

#include "backends/cpu/cpu.h"

// The CPU alone, so that cross-compiling the op tests needs no libraries built for the other machine.
namespace plancha {

std::vector<DeviceDescription> list_devices() { return {cpu::describe()}; }

OpenedDevice open_device(std::string_view /*name*/, const DeviceOptions& options) {
  return {cpu::open(options)};
}

}  // namespace plancha

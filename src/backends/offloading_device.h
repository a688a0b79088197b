#pragma once

#include "backends/offload.h"

namespace plancha {

/// Whether a device can leave weights in host memory.
bool can_offload(const Device& device);

/// A GPU that leaves the moved weights of `program`, or of a part cut from it, in host memory. Other programs
/// are loaded whole.
std::unique_ptr<Device> offloading_device(std::unique_ptr<Device> gpu, const Program& program,
                                          const Offload& offload, int threads);

}  // namespace plancha

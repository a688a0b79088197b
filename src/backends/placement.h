#pragma once

#include "backends/offload.h"
#include "backends/split.h"

namespace plancha {

/// Shares a program's layers evenly between devices, as far as each has room, or as far as
/// Demand::gpu_layers goes. The rest go to the CPU if it is listed, and else to GPUs that will
/// offload weights.
std::vector<DeviceShare> share_layers(const Program& program, const Demand& demand,
                                      std::vector<std::unique_ptr<Device>> devices);

struct Placement {
  std::unique_ptr<Device> device;  // null if the model does not fit
  std::string summary;             // what is where and why, in one line; or the sizes that do not fit
  int64_t host_bytes = 0;          // of the weights
  int context = 0;                 // about so many tokens of one sequence fit beside them
};

/// It loads nothing.
Placement place(const Program& program, const Demand& demand, std::vector<std::unique_ptr<Device>> devices);

}  // namespace plancha

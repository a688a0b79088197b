#pragma once

#include "backends/split.h"

namespace plancha {

/// Loads a part of the program on each device. A step runs on them in turn, when it is waited for.
std::unique_ptr<Runner> load_split(const Program& program, Precision precision,
                                   std::span<const DeviceShare> shares);

}  // namespace plancha

#pragma once

#include <span>

#include "backends/devices.h"

namespace plancha::cpu {

DeviceDescription describe();
std::unique_ptr<Device> open(const DeviceOptions& options);

/// The Sample op for one row, for logits that the host has changed.
Choice sample(std::span<const float> logits, const Sampling& sampling);

}  // namespace plancha::cpu

#pragma once

#include "backends/vulkan/runner.h"

// Launches measured on this GPU and driver, which then take the place of the rules in launches.cpp.
namespace plancha::vulkan {

Tuning read_tuning(const Capabilities& device);

/// Times each candidate of each linear op inside whole steps, at every class of size, and saves the winners.
/// It overwrites the cache's first page.
Tuning tune(VulkanRunner& runner, const Target& target, int step_rows);

/// Starts compiling what steps of any size need, so that no later request waits for it.
void prepare_all_sizes(VulkanRunner& runner, const Program& program, int step_rows);

}  // namespace plancha::vulkan

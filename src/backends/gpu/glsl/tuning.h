#pragma once

#include "backends/gpu/glsl/runner.h"

// Launches measured on this GPU and driver, which then take the place of the rules in launches.cpp.
namespace plancha::glsl {

Tuning read_tuning(const Limits& device);

/// Times each candidate of each linear op inside whole steps, at every class of size, and saves the winners.
/// It overwrites the cache's first page.
Tuning tune(GlslRunner& runner, const Target& target, int step_rows);

/// Starts compiling what steps of any size need, so that no later request waits for it.
void prepare_all_sizes(GlslRunner& runner, const Program& program, int step_rows);

}  // namespace plancha::glsl

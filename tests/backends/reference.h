#pragma once

#include "backends/device.h"

namespace plancha::test {

/// The definition of every op: scalar code in double precision, with no thought for speed.
std::unique_ptr<Runner> load_reference(const Program& program);

/// The definition of Sample, for one row.
Choice reference_choice(std::span<const float> logits, const Sampling& sampling);

}  // namespace plancha::test

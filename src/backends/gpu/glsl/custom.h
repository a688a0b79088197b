#pragma once

#include "plancha/kernel.h"

namespace plancha::glsl {

/// A user's kernel as SPIR-V, compiled once and kept for the life of the process. Its arguments lie in the
/// order that custom.cpp's preamble has.
const std::vector<uint32_t>& spirv_of(const CustomKernel& kernel);

}  // namespace plancha::glsl

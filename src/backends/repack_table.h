#pragma once

#include "backends/cpu/kernels.h"
#include "backends/gpu/repack.h"

namespace plancha {

/// Finds where each bit of a chunk of `inputs` goes, by packing the same random weights for the CPU and for a
/// GPU. So each layout is written down once. Empty if one is not just a rearrangement of the other.
std::optional<gpu::RepackTable> learn_repack_table(Format format, int inputs, const cpu::Kernels& kernels);

}  // namespace plancha

#pragma once

#include "backends/gpu/host.h"
#include "backends/movable.h"

namespace plancha {

/// Packs these matrices of a program for the CPU. If it `streams`, each layer's are a load.
std::shared_ptr<gpu::Host> hold_on_host(const Program& program, Precision precision,
                                        std::span<const Movable> moved, bool streams, int threads);

}  // namespace plancha

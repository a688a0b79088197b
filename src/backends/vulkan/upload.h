#pragma once

#include "backends/gpu/weights.h"
#include "backends/vulkan/gpu.h"

namespace plancha::vulkan {

/// Packs parcels on every core and copies them into `blocks`, so that reading, packing and transfer overlap.
void upload(Gpu& gpu, const std::vector<gpu::Parcel>& parcels,
            const std::vector<std::unique_ptr<Buffer>>& blocks);

}  // namespace plancha::vulkan

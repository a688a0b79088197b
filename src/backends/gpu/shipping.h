#pragma once

#include "backends/gpu/weights.h"

namespace plancha::gpu {

/// Packs the next few parcels into a staging buffer and returns its pieces; none when all have gone.
using Packer = std::function<std::vector<Parcel::Piece>(std::byte* staging)>;

/// Runs `carry` on every core, so that reading, packing and transfer overlap. It makes a staging buffer of
/// the size given, and copies what the packer puts there. Small parcels travel together, up to `most_bytes`.
void ship(const std::vector<Parcel>& parcels, int64_t most_bytes,
          const std::function<void(int64_t staging_bytes, const Packer&)>& carry);

}  // namespace plancha::gpu

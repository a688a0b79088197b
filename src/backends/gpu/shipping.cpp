#include "backends/gpu/shipping.h"

#include <algorithm>
#include <atomic>

#include "base/arithmetic.h"
#include "base/os.h"
#include "base/parallel.h"

namespace plancha::gpu {

void ship(const std::vector<Parcel>& parcels, int64_t most_bytes,
          const std::function<void(int64_t staging_bytes, const Packer&)>& carry) {
  // Load i is parcels [starts[i], starts[i + 1]).
  std::vector<size_t> starts;
  int64_t bytes = 0, largest = 0;
  for (size_t i = 0; i < parcels.size(); ++i) {
    if (i == 0 || bytes + parcels[i].bytes() > most_bytes) starts.push_back(i), bytes = 0;
    bytes += round_up(parcels[i].bytes(), 16);
    largest = std::max(largest, bytes);
  }
  const size_t loads = starts.size();
  starts.push_back(parcels.size());

  std::atomic<size_t> next = 0;
  const Packer pack = [&](std::byte* staging) {
    std::vector<Parcel::Piece> pieces;
    const size_t load = next++;
    if (load >= loads) return pieces;
    int64_t offset = 0;
    for (size_t i = starts[load]; i < starts[load + 1]; ++i) {
      parcels[i].write(staging + offset);
      for (const Parcel::Piece& it : parcels[i].pieces)
        pieces.push_back({offset + it.offset, it.bytes, it.target});
      offset += round_up(parcels[i].bytes(), 16);
    }
    return pieces;
  };
  parallel_for(std::min<int64_t>(int64_t(loads), usable_cores()), [&](int64_t) {
    try {
      carry(largest, pack);
    } catch (...) {
      next = loads;
      throw;
    }
  });
}

}  // namespace plancha::gpu

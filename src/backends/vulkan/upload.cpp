#include "backends/vulkan/upload.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/os.h"
#include "base/parallel.h"

namespace plancha::vulkan {

void upload(Gpu& gpu, const std::vector<gpu::Parcel>& parcels,
            const std::vector<std::unique_ptr<Buffer>>& blocks) {
  // Small parcels travel together: load i is parcels [starts[i], starts[i + 1]).
  std::vector<size_t> starts;
  int64_t bytes = 0, largest = 0;
  for (size_t i = 0; i < parcels.size(); ++i) {
    if (i == 0 || bytes + parcels[i].bytes() >
                      std::min(gpu::Weights::kParcelBytes, gpu.capabilities().largest_allocation - 16))
      starts.push_back(i), bytes = 0;
    bytes += round_up(parcels[i].bytes(), 16);
    largest = std::max(largest, bytes);
  }
  const size_t loads = starts.size();
  starts.push_back(parcels.size());

  const auto send = [&](size_t load, const Buffer& staging) {
    Commands commands(gpu);
    VkCommandBuffer list = commands.begin();
    int64_t offset = 0;
    for (const gpu::Parcel& parcel :
         std::span(parcels).subspan(starts[load], starts[load + 1] - starts[load])) {
      parcel.write(staging.mapped() + offset);
      for (const gpu::Parcel::Piece& piece : parcel.pieces) {
        const Buffer& block = **std::find_if(blocks.begin(), blocks.end(), [&](const auto& it) {
          return piece.target - it->address() < uint64_t(it->bytes());
        });
        const VkBufferCopy copy{VkDeviceSize(offset + piece.offset), piece.target - block.address(),
                                VkDeviceSize(piece.bytes)};
        vk().CmdCopyBuffer(list, staging.handle(), block.handle(), 1, &copy);
      }
      offset += round_up(parcel.bytes(), 16);
    }
    run_now(gpu, commands);
  };
  std::atomic<size_t> next = 0;
  parallel_for(std::min<int64_t>(int64_t(loads), usable_cores()), [&](int64_t) {
    try {
      const Buffer staging(gpu, largest, Buffer::Place::kHost);
      for (size_t load = 0; (load = next++) < loads;) send(load, staging);
    } catch (...) {
      next = loads;
      throw;
    }
  });
}

}  // namespace plancha::vulkan

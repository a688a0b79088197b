#include "backends/vulkan/upload.h"

#include <algorithm>

#include "backends/gpu/shipping.h"

namespace plancha::vulkan {

void upload(Gpu& gpu, const std::vector<gpu::Parcel>& parcels,
            const std::vector<std::unique_ptr<Buffer>>& blocks) {
  const int64_t most_bytes = std::min(gpu::Weights::kParcelBytes, gpu.capabilities().largest_allocation - 16);
  gpu::ship(parcels, most_bytes, [&](int64_t staging_bytes, const gpu::Packer& pack) {
    const Buffer staging(gpu, staging_bytes, Buffer::Place::kHost);
    Commands commands(gpu);
    Fence fence(gpu);
    for (auto pieces = pack(staging.mapped()); !pieces.empty(); pieces = pack(staging.mapped())) {
      VkCommandBuffer list = commands.begin_again();
      for (const gpu::Parcel::Piece& piece : pieces) {
        const Buffer& block = **std::find_if(blocks.begin(), blocks.end(), [&](const auto& it) {
          return piece.target - it->address() < uint64_t(it->bytes());
        });
        const VkBufferCopy copy{VkDeviceSize(piece.offset), piece.target - block.address(),
                                VkDeviceSize(piece.bytes)};
        vk().CmdCopyBuffer(list, staging.handle(), block.handle(), 1, &copy);
      }
      commands.barrier(true);
      gpu.submit(commands.finish(), fence.handle());
      fence.wait();
    }
  });
}

}  // namespace plancha::vulkan

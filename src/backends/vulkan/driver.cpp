#include "backends/vulkan/driver.h"

#include <algorithm>

#include "backends/gpu/shipping.h"

namespace plancha::vulkan {
namespace {

VkBuffer handle_of(const gpu::Buffer& buffer) { return static_cast<const Buffer&>(buffer).handle(); }

class VulkanCommands : public gpu::Commands {
 public:
  VulkanCommands(Gpu& gpu, Pipelines& pipelines, int stamps)
      : gpu_(gpu),
        pipelines_(pipelines),
        lists_(gpu),
        fence_(gpu),
        queries_(gpu.device(), vk().DestroyQueryPool) {
    lists_.begin();
    if (stamps == 0) return;
    queries_.create(vk().CreateQueryPool,
                    VkQueryPoolCreateInfo{VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO, nullptr, 0,
                                          VK_QUERY_TYPE_TIMESTAMP, uint32_t(stamps)},
                    "creating timestamps");
    vk().CmdResetQueryPool(list(), queries_.get(), 0, stamps);
  }

  void dispatch(const gpu::Dispatch& dispatch, std::span<const gpu::Address> addresses) override {
    pipelines_.record(list(), dispatch, addresses);
  }
  void barrier() override { lists_.barrier(); }
  void cut() override { lists_.begin(); }
  void pause() override {
    lists_.barrier(true);
    leg_starts_.push_back(lists_.lists().size());
    lists_.begin();
  }
  void stamp() override {
    vk().CmdWriteTimestamp(list(), VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, queries_.get(), stamps_++);
  }
  void finish() override {
    lists_.barrier(true);
    leg_starts_.push_back(lists_.finish().size());
  }
  void submit(int leg) override {
    gpu_.submit(lists_.lists().first(leg_starts_[leg + 1]).subspan(leg_starts_[leg]), fence_.handle());
  }
  void wait(double spin_seconds) override { fence_.wait(spin_seconds); }

  std::vector<double> stamps() const override {
    if (stamps_ == 0) return {};
    std::vector<uint64_t> ticks(stamps_);
    check(vk().GetQueryPoolResults(gpu_.device(), queries_.get(), 0, stamps_, 8 * ticks.size(), ticks.data(),
                                   8, VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
          "reading timestamps");
    std::vector<double> seconds;
    for (const uint64_t tick : ticks)
      seconds.push_back(double(tick - ticks[0]) * gpu_.capabilities().timestamp_seconds);
    return seconds;
  }

 private:
  VkCommandBuffer list() const { return lists_.lists().back(); }

  Gpu& gpu_;
  Pipelines& pipelines_;
  CommandLists lists_;
  std::vector<size_t> leg_starts_{0};  // among the lists
  Fence fence_;
  Owned<VkQueryPool> queries_;
  uint32_t stamps_ = 0;
};

}  // namespace

std::unique_ptr<gpu::Commands> VulkanDriver::record(int stamps) {
  return std::make_unique<VulkanCommands>(gpu_, pipelines_, stamps);
}

gpu::Job VulkanDriver::copier(std::vector<gpu::Copy> copies) {
  const auto commands = std::make_shared<CommandLists>(gpu_, Engine::kCopy);
  VkCommandBuffer list = commands->begin();
  for (const gpu::Copy& it : copies) {
    const VkBufferCopy region{VkDeviceSize(it.from_offset), VkDeviceSize(it.to_offset),
                              VkDeviceSize(it.bytes)};
    vk().CmdCopyBuffer(list, handle_of(*it.from), handle_of(*it.to), 1, &region);
  }
  commands->finish();
  return [this, commands, fence = std::make_shared<Fence>(gpu_)] {
    gpu_.submit(commands->lists(), fence->handle(), Engine::kCopy);
    fence->wait();
  };
}

void VulkanDriver::write(gpu::Buffer& buffer, std::span<const std::byte> bytes) {
  CommandLists commands(gpu_);
  VkCommandBuffer list = commands.begin();
  commands.barrier(true);
  vk().CmdUpdateBuffer(list, handle_of(buffer), 0, bytes.size(), bytes.data());
  commands.barrier(true);
  Fence fence(gpu_);
  gpu_.submit(commands.finish(), fence.handle());
  fence.wait();
}

void VulkanDriver::upload(const std::vector<gpu::Parcel>& parcels,
                          std::span<const std::shared_ptr<gpu::Buffer>> blocks) {
  const int64_t most_bytes = std::min(gpu::Weights::kParcelBytes, largest_allocation() - 16);
  gpu::ship(parcels, most_bytes, [&](int64_t staging_bytes, const gpu::Packer& pack) {
    const Buffer staging(gpu_, staging_bytes, Buffer::Place::kHost);
    CommandLists commands(gpu_);
    Fence fence(gpu_);
    for (auto pieces = pack(staging.mapped()); !pieces.empty(); pieces = pack(staging.mapped())) {
      VkCommandBuffer list = commands.begin_again();
      for (const gpu::Parcel::Piece& piece : pieces) {
        const gpu::Buffer& block = **std::find_if(blocks.begin(), blocks.end(), [&](const auto& it) {
          return piece.target - it->address() < uint64_t(it->bytes());
        });
        const VkBufferCopy copy{VkDeviceSize(piece.offset), piece.target - block.address(),
                                VkDeviceSize(piece.bytes)};
        vk().CmdCopyBuffer(list, staging.handle(), handle_of(block), 1, &copy);
      }
      commands.barrier(true);
      gpu_.submit(commands.finish(), fence.handle());
      fence.wait();
    }
  });
}

}  // namespace plancha::vulkan

#pragma once

#include "backends/vulkan/pipelines.h"

namespace plancha::vulkan {

class VulkanDriver : public gpu::Driver {
 public:
  explicit VulkanDriver(Capabilities capabilities) : gpu_(std::move(capabilities)), pipelines_(gpu_) {}

  const Gpu& gpu() const { return gpu_; }

  int64_t largest_allocation() const override { return gpu_.capabilities().largest_allocation; }
  std::shared_ptr<gpu::Buffer> allocate(int64_t bytes, gpu::Place place) override {
    return std::make_shared<Buffer>(gpu_, bytes, place);
  }
  void upload(const std::vector<gpu::Parcel>& parcels,
              std::span<const std::shared_ptr<gpu::Buffer>> blocks) override;
  void write(gpu::Buffer& buffer, std::span<const std::byte> bytes) override;
  std::shared_ptr<gpu::Buffer> pin(std::span<std::byte> memory) override {
    return std::make_shared<Buffer>(gpu_, memory);
  }
  gpu::Job copier(std::vector<gpu::Copy> copies) override;
  void prepare(const gpu::Schedule& schedule, bool urgent) override { pipelines_.prepare(schedule, urgent); }
  std::unique_ptr<gpu::Commands> record(int stamps) override;
  void drain() override { gpu_.drain(); }

 private:
  Gpu gpu_;
  Pipelines pipelines_;
};

}  // namespace plancha::vulkan

#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>

#include "backends/gpu/driver.h"
#include "backends/vulkan/capabilities.h"

namespace plancha::vulkan {

/// Owns one Vulkan object.
template <class Handle>
class Owned {
 public:
  using Destroy = void (*)(VkDevice, Handle, const VkAllocationCallbacks*);
  Owned(VkDevice device, Destroy destroy) : device_(device), destroy_(destroy) {}
  ~Owned() {
    if (handle_) destroy_(device_, handle_, nullptr);
  }
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;

  /// `call` is Vulkan's function that makes one from `info`.
  template <class Call, class Info>
  void create(Call call, const Info& info, const char* action) {
    Handle made = VK_NULL_HANDLE;
    check(call(device_, &info, nullptr, &made), action);
    handle_ = made;
  }
  Handle get() const { return handle_; }

 private:
  VkDevice device_;
  Destroy destroy_;
  Handle handle_ = VK_NULL_HANDLE;
};

/// Where commands run. Both are one queue on a GPU that has none for copies alone.
enum class Engine { kCompute, kCopy };

/// A logical device and its queues. Safe from several threads; it must outlive what is made from it.
class Gpu {
 public:
  explicit Gpu(Capabilities capabilities);
  ~Gpu();
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;

  const Capabilities& capabilities() const { return capabilities_; }
  VkDevice device() const { return device_; }
  uint32_t queue_family(Engine engine) const { return families_[int(engine)]; }
  int64_t free_memory() const;
  /// Each list is a submission of its own, as watchdogs time those. `fence` follows the last.
  void submit(std::span<const VkCommandBuffer> lists, VkFence fence, Engine engine = Engine::kCompute);
  /// Ignores errors: it is for tearing down.
  void drain();

 private:
  friend class Buffer;
  using ByHeap = std::array<int64_t, VK_MAX_MEMORY_HEAPS>;
  /// Free bytes; 0 for a heap that is not the device's memory.
  ByHeap room() const;

  Capabilities capabilities_;
  std::array<uint32_t, 2> families_;  // by Engine
  VkDevice device_ = VK_NULL_HANDLE;
  std::array<VkQueue, 2> queues_{};
  std::mutex queue_mutex_;
  std::array<std::atomic<int64_t>, VK_MAX_MEMORY_HEAPS> allocated_{};
};

/// A buffer with an allocation of its own, in the device's memory or mapped from the host's.
class Buffer : public gpu::Buffer {
 public:
  using Place = gpu::Place;
  Buffer(Gpu& gpu, int64_t bytes, Place place);
  /// Over memory that the host already has, for copies to read. It has no address.
  Buffer(Gpu& gpu, std::span<std::byte> memory);
  ~Buffer() override;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  VkBuffer handle() const { return buffer_.get(); }
  uint64_t address() const override { return address_; }
  int64_t bytes() const override { return bytes_; }
  std::byte* mapped() const override { return mapped_; }

 private:
  Gpu& gpu_;
  Owned<VkDeviceMemory> memory_;
  Owned<VkBuffer> buffer_;
  int64_t bytes_;
  uint32_t heap_ = 0;
  uint64_t address_ = 0;
  std::byte* mapped_ = nullptr;
};

class Fence {
 public:
  explicit Fence(Gpu& gpu);
  VkFence handle() const { return fence_.get(); }
  /// Waits, and resets the fence. Polling for the first `spin_seconds` saves the driver's time to wake us.
  void wait(double spin_seconds = 0);

 private:
  Gpu& gpu_;
  Owned<VkFence> fence_;
};

/// Command lists that are recorded once and freed together. For one thread at a time.
class CommandLists {
 public:
  explicit CommandLists(const Gpu& gpu, Engine engine = Engine::kCompute);

  /// Starts a list, after any before it, and behind a barrier if it is for kernels.
  VkCommandBuffer begin();
  std::span<const VkCommandBuffer> finish();
  /// Records the one list afresh, once it has run.
  VkCommandBuffer begin_again();
  std::span<const VkCommandBuffer> lists() const { return lists_; }
  /// Between dispatches; or `everything`, which covers transfers and the host too.
  void barrier(bool everything = false);

 private:
  VkCommandBuffer open_last();

  VkDevice device_;
  Engine engine_;
  Owned<VkCommandPool> pool_;
  std::vector<VkCommandBuffer> lists_;
};

}  // namespace plancha::vulkan

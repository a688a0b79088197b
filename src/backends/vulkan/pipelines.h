#pragma once

#include <condition_variable>
#include <deque>
#include <thread>

#include "backends/gpu/glsl/shader.h"
#include "backends/gpu/schedule.h"
#include "backends/vulkan/gpu.h"

namespace plancha::vulkan {

/// Compiles kernels on background threads, once each, through a cache on disk.
class Pipelines {
 public:
  explicit Pipelines(const Gpu& gpu);
  ~Pipelines();
  Pipelines(const Pipelines&) = delete;
  Pipelines& operator=(const Pipelines&) = delete;

  /// Starts on a schedule's kernels: before all others if `urgent`.
  void prepare(const gpu::Schedule& schedule, bool urgent);
  /// Records a dispatch, waiting for its kernel if need be. `addresses` has one for each buffer.
  void record(VkCommandBuffer list, const gpu::Dispatch& dispatch, std::span<const uint64_t> addresses);

 private:
  struct Entry {
    bool started = false, done = false;
    VkPipeline pipeline = VK_NULL_HANDLE;
  };
  using Entries = std::map<gpu::Kernel, Entry>;

  VkPipeline get(const gpu::Kernel& kernel);
  VkPipeline compile(const gpu::Kernel& kernel) const;
  void build(Entries::iterator entry, std::unique_lock<std::mutex>& lock);
  void work();

  const Gpu& gpu_;
  Owned<VkPipelineLayout> layout_;
  Owned<VkPipelineCache> cache_;
  size_t cached_bytes_ = 0;
  std::map<std::string_view, glsl::Shader> shaders_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Entries entries_;
  std::deque<Entries::iterator> queue_;
  bool closing_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace plancha::vulkan

#pragma once

#include <chrono>

#include "backends/gpu/queue.h"
#include "backends/vulkan/lowering.h"
#include "backends/vulkan/recording.h"

namespace plancha::vulkan {

/// An open device, shared by the programs loaded on it.
struct Context {
  Context(Capabilities capabilities, Settings settings)
      : settings(std::move(settings)), gpu(std::move(capabilities)), pipelines(gpu) {}

  Settings settings;
  Gpu gpu;
  Pipelines pipelines;
  bool compiles_ahead = false;
  std::atomic<bool> overlap = false;  // until a wait expires
};

class VulkanRunner : public gpu::QueuedRunner {
 public:
  VulkanRunner(std::shared_ptr<Context> context, Tier tier, const Program& program, Precision precision);
  ~VulkanRunner() override;
  VulkanRunner(const VulkanRunner&) = delete;
  VulkanRunner& operator=(const VulkanRunner&) = delete;

  int64_t page_bytes() const override { return page_bytes_; }
  void grow_cache(int pages) override;
  int tune() override;

  /// Changes how steps are lowered from here on.
  void retarget(const std::function<void(Target&)>& change);
  /// Starts compiling the kernels that a step like this one needs.
  void prepare(const Batch& batch);

 private:
  using Clock = std::chrono::steady_clock;
  /// What is kept for one shape of step. Slots have host buffers of their own, so each has its recording.
  struct Compiled {
    gpu::StepLayout layout;
    gpu::Schedule schedule;
    double work, most_work;
    bool overlap;
    std::array<std::shared_ptr<Recording>, kStepsInFlight> recordings;
  };
  struct Slot {
    Fence fence;
    std::shared_ptr<Buffer> upload, results;
    // Of the step in flight.
    std::shared_ptr<Compiled> compiled;
    std::shared_ptr<Recording> recording;
    Clock::time_point submitted;
    std::chrono::duration<double> waited{};
  };

  void use_tuning(Tuning tuning);
  bool overlaps(const gpu::StepShape& shape) const;
  double submission_seconds() const;
  double most_work() const { return speed_ * submission_seconds(); }
  gpu::Schedule lower(const gpu::StepShape& shape, const gpu::StepLayout& layout, bool overlap) const;
  std::shared_ptr<Compiled> compile(const gpu::StepShape& shape);
  void reserve(std::shared_ptr<Buffer>& buffer, int64_t bytes, Buffer::Place place);
  void clear_faults();

  void launch(const Step& step, const gpu::StepShape& whole) override;
  uint32_t await(const Step& step) override;
  void avoid(uint32_t fault) override;
  StepResult collect(const Step& step) override;
  void forget_shapes() override { compiled_.clear(); }

  std::shared_ptr<Context> context_;
  Gpu& gpu_;
  std::vector<std::unique_ptr<Buffer>> blocks_;  // of weights and of cache pages
  gpu::Weights weights_;
  Target target_;
  int64_t page_bytes_;
  std::vector<gpu::Address> pages_;
  Buffer sampled_, report_;
  Workspace shared_;  // but for its host buffers, which the slots have
  std::array<Slot, kStepsInFlight> slots_;
  gpu::ShapeCache<Compiled> compiled_;
  double speed_;  // Dispatch::work a second: a cautious guess, then as measured
};

}  // namespace plancha::vulkan

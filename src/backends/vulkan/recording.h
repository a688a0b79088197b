#pragma once

#include "backends/gpu/step.h"
#include "backends/vulkan/pipelines.h"

namespace plancha::vulkan {

/// The buffers that a step works in. A recording keeps its own alive when the runner moves on to larger ones.
struct Workspace {
  std::shared_ptr<Buffer> control, arena, tables, upload, results;
};

struct RecordingOptions {
  bool overlap = false;  // dispatches wait on counters instead of barriers
  uint32_t max_spins = 0;
  bool timestamps = false;
  double most_work = 0;  // in one submission
  int64_t page_bytes = 0;
};

/// Bytes of Workspace::control that a schedule needs.
int64_t control_bytes(const gpu::Schedule& schedule);

/// Sets which kernels overlap. It comes before they are compiled.
void mark_overlap(gpu::Schedule& schedule);

/// One step's commands, to be submitted again and again.
class Recording {
 public:
  Recording(Gpu& gpu, Pipelines& pipelines, gpu::Schedule schedule, const gpu::StepShape& shape,
            const gpu::StepLayout& layout, Workspace workspace, const RecordingOptions& options);

  std::span<const VkCommandBuffer> lists() const { return commands_.lists(); }
  const Workspace& workspace() const { return workspace_; }
  /// After it has run with timestamps: each stage's time, under its dispatches' labels.
  std::vector<OpTime> times() const;

 private:
  void stamp(std::string label);

  const Gpu& gpu_;
  Workspace workspace_;
  Commands commands_;
  Owned<VkQueryPool> queries_;
  std::vector<std::string> labels_;
};

}  // namespace plancha::vulkan

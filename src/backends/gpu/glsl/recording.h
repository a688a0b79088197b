#pragma once

#include "backends/gpu/glsl/limits.h"
#include "backends/gpu/runner.h"

namespace plancha::glsl {

struct RecordingOptions {
  uint32_t max_spins = 0;
  bool timestamps = false;
  int64_t page_bytes = 0;
};

/// Bytes of Workspace::control that a schedule needs.
int64_t control_bytes(const gpu::Schedule& schedule);

/// Sets which kernels overlap. It comes before they are compiled.
void mark_overlap(gpu::Schedule& schedule);

/// One step's commands, to be submitted again and again.
struct StepCommands {
  StepCommands(gpu::Driver& driver, const Limits& limits, gpu::Schedule schedule, const gpu::StepShape& shape,
               const gpu::StepLayout& layout, const gpu::Workspace& workspace,
               const RecordingOptions& options);

  /// After they have run with timestamps: each stage's time, under its dispatches' labels.
  std::vector<OpTime> stage_times() const;

  std::unique_ptr<gpu::Commands> commands;
  int legs, submissions = 1;
  std::vector<std::string> labels;  // of what comes before each stamp; empty if that is not the GPU's work
};

}  // namespace plancha::glsl

#pragma once

#include <atomic>
#include <chrono>

#include "backends/gpu/glsl/lowering.h"
#include "backends/gpu/glsl/recording.h"

namespace plancha::glsl {

/// An open device, shared by the programs loaded on it.
struct Context {
  Limits limits;
  Settings settings;
  std::shared_ptr<gpu::Driver> driver;
  bool compiles_ahead = false;
  std::atomic<bool> overlap = false;  // until a wait expires
};

/// As Device::bandwidth_probe.
std::function<double()> bandwidth_probe(const std::shared_ptr<Context>& context, int64_t free_memory);

/// Runs a program as the GLSL kernels, on any driver.
class GlslRunner : public gpu::GpuRunner {
 public:
  GlslRunner(std::shared_ptr<Context> context, Tier tier, const Program& program, Precision precision,
             std::shared_ptr<gpu::Host> host);
  ~GlslRunner() override { driver_.drain(); }
  GlslRunner(const GlslRunner&) = delete;
  GlslRunner& operator=(const GlslRunner&) = delete;

  int tune() override;

  /// Changes how steps are lowered from here on.
  void retarget(const std::function<void(Target&)>& change);
  /// Starts compiling the kernels that a step like this one needs.
  void prepare(const Batch& batch);

 private:
  using Clock = std::chrono::steady_clock;
  struct Recorded : Recording, StepCommands {
    using StepCommands::StepCommands;
    std::vector<OpTime> times() const override { return stage_times(); }
  };

  void use_tuning(Tuning tuning);
  double submission_seconds() const;
  double spin_seconds() const;
  double most_work() const { return speed_ * submission_seconds(); }
  gpu::Schedule schedule_for(const gpu::StepShape& shape, const gpu::StepLayout& layout) const;

  gpu::Schedule lower(const gpu::StepShape& shape, const gpu::StepLayout& layout) override;
  bool still_suits(const gpu::Schedule& schedule) const override;
  void start(int index, Slot& slot, const gpu::StepShape& shape) override;
  void finish(int index, const Slot& slot) override;
  void avoid(uint32_t fault) override;
  gpu::Job repacker(std::vector<gpu::Repack> repacks) override;

  std::shared_ptr<Context> context_;
  gpu::Driver& driver_;
  const Limits& limits_;
  Target target_;
  std::shared_ptr<gpu::Buffer> sampled_;
  std::array<Clock::time_point, kStepsInFlight> submitted_;
  double speed_;  // Dispatch::work a second: a cautious guess, then as measured
};

}  // namespace plancha::glsl

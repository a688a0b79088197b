#pragma once

#include "backends/cuda/lowering.h"
#include "backends/gpu/runner.h"

namespace plancha::cuda {

class CudaRunner : public gpu::GpuRunner {
 public:
  CudaRunner(const Card& card, const Program& program, Precision precision, std::shared_ptr<gpu::Host> host);
  ~CudaRunner() override;
  CudaRunner(const CudaRunner&) = delete;
  CudaRunner& operator=(const CudaRunner&) = delete;

 private:
  /// A step's launches as a graph for each leg. When profiling, an event follows each.
  struct Recorded : Recording {
    std::vector<OpTime> times() const override;

    std::vector<Graph> legs;
    std::vector<std::pair<std::string, Event>> stamps;
  };

  void run(const Slot& slot, const gpu::StepShape& shape, const std::function<void(std::string)>& stamp,
           const std::function<void()>& end_leg);
  std::shared_ptr<Recorded> record(const Slot& slot, const gpu::StepShape& shape);

  gpu::Schedule lower(const gpu::StepShape& shape, const gpu::StepLayout& layout) override;
  void start(int index, Slot& slot, const gpu::StepShape& shape) override;
  void finish(int index, const Slot& slot) override;
  void avoid(uint32_t fault) override;
  gpu::Job repacker(std::vector<gpu::Repack> repacks) override;

  OwnedStream stream_ = make_stream();
  Target target_;
  Blas blas_;
  std::array<Event, kStepsInFlight> done_;  // a slot each
};

}  // namespace plancha::cuda

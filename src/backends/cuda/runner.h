#pragma once

#include "backends/cuda/lowering.h"
#include "backends/gpu/queue.h"

namespace plancha::cuda {

class CudaRunner : public gpu::QueuedRunner {
 public:
  CudaRunner(const Card& card, const Program& program, Precision precision);
  ~CudaRunner() override;
  CudaRunner(const CudaRunner&) = delete;
  CudaRunner& operator=(const CudaRunner&) = delete;

  int64_t page_bytes() const override { return target_.page_bytes; }
  void grow_cache(int pages) override;

 private:
  /// A step's launches as a graph. When profiling, an event follows each.
  struct Recording {
    Graph graph;
    std::vector<std::pair<std::string, Event>> stamps;
  };
  /// What is kept for one shape of step. Slots have host buffers of their own, so each has its recording.
  struct Compiled {
    gpu::StepLayout layout;
    gpu::Schedule schedule;
    int uses = 0;
    std::array<std::shared_ptr<Recording>, kStepsInFlight> recordings;
  };
  struct Slot {
    Event done = make_event();
    Buffer upload, results;
    // Of the step in flight.
    std::shared_ptr<Compiled> compiled;
    std::shared_ptr<Recording> recording;
  };

  void upload_weights();
  void reserve(Buffer& buffer, int64_t bytes, Buffer::Place place);
  void clear_faults();
  void run(const Slot& slot, const gpu::StepShape& shape, const std::function<void(std::string)>& stamp);
  std::shared_ptr<Recording> record(const Slot& slot, const gpu::StepShape& shape);

  void launch(const Step& step, const gpu::StepShape& shape) override;
  uint32_t await(const Step& step) override;
  void avoid(uint32_t fault) override;
  StepResult collect(const Step& step) override;
  void forget_shapes() override { compiled_.clear(); }

  OwnedStream stream_ = make_stream();
  std::vector<Buffer> blocks_;  // of weights and of cache pages
  gpu::Weights weights_;
  Buffer control_, report_, arena_, tables_;
  Target target_;
  Blas blas_;
  std::vector<gpu::Address> pages_;
  std::array<Slot, kStepsInFlight> slots_;
  gpu::ShapeCache<Compiled> compiled_;
};

}  // namespace plancha::cuda

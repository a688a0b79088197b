#pragma once

#include "backends/gpu/queue.h"
#include "backends/gpu/streamer.h"

namespace plancha::gpu {

/// The buffers that a step works in. A step in flight keeps its own when the runner moves on to larger ones.
struct Workspace {
  std::shared_ptr<Buffer> control, arena, tables, upload, results;
};

/// A program on a GPU: its weights, pages and buffers, and each shape of step that it has met. A back end
/// adds how a shape becomes kernels, and how those are started.
class GpuRunner : public QueuedRunner {
 public:
  int64_t page_bytes() const final { return page_.bytes; }
  int state_pages() const final { return page_.state_pages; }
  void grow_cache(int pages) final;

 protected:
  /// A step's launches, ready to be repeated.
  struct Recording {
    virtual ~Recording() = default;
    /// Of its last run, if it was made while profiling.
    virtual std::vector<OpTime> times() const = 0;
  };
  /// What is kept for one shape of step. Slots have host buffers of their own, so each has its recording.
  struct Compiled {
    StepShape shape;
    StepLayout layout;
    Schedule schedule;
    int uses = 0;
    std::array<std::shared_ptr<Recording>, kStepsInFlight> recordings;
  };
  /// What a step in flight uses.
  struct Slot {
    std::shared_ptr<Compiled> compiled;
    std::shared_ptr<Recording> recording;
    Workspace workspace;
    bool waits = false;  // for its turn: a step with pauses runs when it is awaited
  };

  /// Places the weights, but for any that `host` holds; upload_weights() then writes them. The control block
  /// starts with a Control.
  GpuRunner(std::shared_ptr<Memory> memory, const Program& program, Precision precision, PageLayout page,
            int64_t control_bytes, std::shared_ptr<Host> host);
  void upload_weights();
  /// Before the first layout_for().
  void prepare_streaming();
  void clear_faults();
  void forget_shapes() final { compiled_.clear(); }
  StepLayout layout_for(const StepShape& shape) const;
  /// Does the host's work after a leg of a step, which has ended.
  void pause(const Slot& slot, int leg);

  virtual Schedule lower(const StepShape& shape, const StepLayout& layout) = 0;
  /// Whether a schedule from earlier is still good enough.
  virtual bool still_suits(const Schedule& /*schedule*/) const { return true; }
  /// Runs a step whose tables are written, up to the start of its last leg. It may make the slot's recording,
  /// which is kept for the next time.
  virtual void start(int index, Slot& slot, const StepShape& shape) = 0;
  virtual void finish(int index, const Slot& slot) = 0;
  /// As Streamer::Repacker.
  virtual Job repacker(std::vector<Repack> repacks) = 0;

  const std::shared_ptr<Memory> memory_;

 private:
  const std::shared_ptr<Host> host_;             // or null
  std::vector<std::shared_ptr<Buffer>> blocks_;  // of weights and of cache pages

 protected:
  Weights weights_;
  const PageLayout page_;
  const std::shared_ptr<Buffer> control_;

 private:
  void reserve(std::shared_ptr<Buffer>& buffer, int64_t bytes, Place place);
  void launch(const Step& step, const StepShape& shape) final;
  void begin(int index);
  uint32_t await(const Step& step) final;
  StepResult collect(const Step& step) final;
  const volatile uint32_t* report() const { return reinterpret_cast<uint32_t*>(report_->mapped()); }

  std::unique_ptr<Streamer> streamer_;
  std::vector<Address> pages_;
  std::shared_ptr<Buffer> report_, arena_, tables_;
  std::array<Slot, kStepsInFlight> slots_;
  ShapeCache<Compiled> compiled_;
};

}  // namespace plancha::gpu

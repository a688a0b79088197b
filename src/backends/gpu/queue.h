#pragma once

#include <algorithm>
#include <deque>
#include <map>

#include "backends/gpu/step.h"
#include "plan/early_select.h"

namespace plancha::gpu {

/// A runner's steps in flight. One that meets a fault runs again, with those behind it.
class QueuedRunner : public Runner {
 public:
  void submit(Batch batch) final;
  StepResult wait() final;
  std::vector<OpTime> profile(bool enabled) final;
  int plans() const { return int(shortcuts_.size()); }

 protected:
  static constexpr int kMostSamples = 65535;

  /// Steps in flight have different slots, below kStepsInFlight.
  struct Step {
    Batch batch;
    int slot = 0;
    uint32_t serial = 0;
  };

  explicit QueuedRunner(const Program& program);
  /// It names a plan's shortcut where that suits the batch.
  StepShape shape_for(const Batch& batch) const;

  virtual void launch(const Step& step, const StepShape& shape) = 0;
  /// Returns the step's Fault, or 0.
  virtual uint32_t await(const Step& step) = 0;
  /// Clears the fault, and gives up what caused it. The device is idle.
  virtual void avoid(uint32_t fault) = 0;
  virtual StepResult collect(const Step& step) = 0;
  virtual void forget_shapes() = 0;

  bool profiles() const { return profile_.has_value(); }
  void add_time(const OpTime& time);

  Program program_;  // without its weights, and with a shortcut for each plan after those

 private:
  void start(Step& step);
  void recover(uint32_t fault);

  std::vector<std::optional<EarlySelect>> shortcuts_;
  std::deque<Step> in_flight_;
  std::vector<Choice> last_choices_;
  std::optional<std::vector<OpTime>> profile_;
  uint32_t serial_ = 0;
  bool broken_ = false;  // a wait failed, so later results would be another step's
};

/// What a runner keeps for each of the shapes of step that it met last.
template <class Compiled>
class ShapeCache {
 public:
  /// Null until the caller sets it.
  std::shared_ptr<Compiled>& operator[](const StepShape& shape) {
    if (entries_.size() >= kMostShapes && !entries_.contains(shape))
      entries_.erase(std::min_element(entries_.begin(), entries_.end(), [](auto& a, auto& b) {
        return a.second.last_used < b.second.last_used;
      }));
    Entry& entry = entries_[shape];
    entry.last_used = ++uses_;
    return entry.compiled;
  }
  void for_each(const auto& visit) {
    for (const auto& [shape, entry] : entries_)
      if (entry.compiled) visit(*entry.compiled);
  }
  void clear() { entries_.clear(); }

 private:
  static constexpr size_t kMostShapes = 256;
  struct Entry {
    std::shared_ptr<Compiled> compiled;
    uint64_t last_used = 0;
  };
  std::map<StepShape, Entry> entries_;
  uint64_t uses_ = 0;
};

}  // namespace plancha::gpu

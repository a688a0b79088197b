#include "backends/gpu/queue.h"

#include <utility>

#include "base/error.h"

namespace plancha::gpu {

QueuedRunner::QueuedRunner(const Program& program)
    : program_{{}, program.cache_layers, program.plans, program.state_layers} {
  for (const Plan& plan : program.plans) {
    shortcuts_.push_back(select_early(plan));
    program_.plans.push_back(shortcuts_.back() ? shortcuts_.back()->plan : Plan());
  }
}

StepShape QueuedRunner::shape_for(const Batch& batch) const {
  StepShape shape = shape_of(batch);
  if (!program_.state_layers.empty()) count_scans(batch, shape);
  if (const auto& shortcut = shortcuts_[batch.plan]; shortcut && shortcut->suits(batch))
    shape.plan += plans();
  return shape;
}

void QueuedRunner::start(Step& step) {
  const StepShape shape = shape_for(step.batch);
  if (shape.samples && shape.outputs > kMostSamples)
    fail(ErrorKind::kUnsupported, "{} samples in one step are past the limit of {}", shape.outputs,
         kMostSamples);
  step.serial = ++serial_;
  launch(step, shape);
}

void QueuedRunner::submit(Batch batch) {
  if (broken_) fail(ErrorKind::kDevice, "the GPU failed in an earlier step");
  Step step{std::move(batch), in_flight_.empty() ? 0 : (in_flight_.back().slot + 1) % kStepsInFlight};
  start(step);
  in_flight_.push_back(std::move(step));
}

// The oldest step met a fault. It and those after it stopped writing to the cache from then on, and sampled
// nonsense; they run again without what caused it.
void QueuedRunner::recover(uint32_t fault) {
  for (size_t i = 1; i < in_flight_.size(); ++i) await(in_flight_[i]);
  avoid(fault);
  forget_shapes();
  Batch& batch = in_flight_.front().batch;
  batch.page_copies.clear();  // they were made before the fault
  for (int32_t& token : batch.tokens)
    if (token < 0) token = std::max(last_choices_[-1 - token].chosen.token, 0);
  for (Step& step : in_flight_) start(step);
}

StepResult QueuedRunner::wait() {
  const Step& step = in_flight_.front();
  broken_ = true;
  while (const uint32_t fault = await(step)) recover(fault);
  StepResult result = collect(step);
  last_choices_ = result.choices;
  in_flight_.pop_front();
  broken_ = false;
  return result;
}

void QueuedRunner::add_time(const OpTime& time) {
  if (!profile_) return;
  auto sum = std::find_if(profile_->begin(), profile_->end(),
                          [&](const OpTime& it) { return it.name == time.name; });
  if (sum == profile_->end()) sum = profile_->insert(sum, {time.name});
  sum->calls += time.calls;
  sum->seconds += time.seconds;
}

std::vector<OpTime> QueuedRunner::profile(bool enabled) {
  if (enabled != profiles()) forget_shapes();
  return std::exchange(profile_, enabled ? std::optional(std::vector<OpTime>()) : std::nullopt)
      .value_or(std::vector<OpTime>());
}

}  // namespace plancha::gpu

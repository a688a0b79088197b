#include "backends/gpu/glsl/runner.h"

#include <algorithm>
#include <future>
#include <utility>

#include "backends/gpu/glsl/custom.h"
#include "backends/gpu/glsl/tuning.h"
#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"
#include "plan/custom.h"

namespace plancha::glsl {
namespace {

constexpr double kLeastSpeed = 0.002;  // no GPU is as slow, whatever held a step up
constexpr int64_t kControlBytes = 1 << 20;
constexpr double kSpinSeconds = 0.004;
constexpr int kMostOverlappedTokens = 4;

}  // namespace

GlslRunner::GlslRunner(std::shared_ptr<Context> context, Tier tier, const Program& program,
                       Precision precision, std::shared_ptr<gpu::Host> host)
    : GpuRunner(context->driver, program, precision, page_layout(program, precision), kControlBytes,
                std::move(host)),
      context_(std::move(context)),
      driver_(*context_->driver),
      limits_(context_->limits),
      target_{limits_, tier, precision, context_->settings, program_, weights_},
      sampled_(driver_.allocate(kMostSamples * sizeof(int32_t), gpu::Place::kDevice)),
      speed_(limits_.kind == DeviceKind::kDiscreteGpu ? 2 : 0.2) {
  for (const CustomKernel* kernel : kernels_of(program)) spirv_of(*kernel);
  target_.sampled = sampled_->address();
  use_tuning(read_tuning(limits_));
  clear_faults();
  prepare_streaming();
  // The first steps' kernels compile while the weights go up, and then those of other sizes.
  const bool compiles_ahead = context_->compiles_ahead &&
                              target_.settings.get("compile_ahead", limits_.kind != DeviceKind::kSoftwareGpu);
  std::future<void> ahead;
  if (compiles_ahead)
    ahead = std::async(std::launch::async,
                       [this] { prepare_all_sizes(*this, program_, step_rows(limits_, target_.tier)); });
  upload_weights();
  if (ahead.valid()) ahead.get();
}

void GlslRunner::use_tuning(Tuning tuning) {
  retarget([&](Target& target) {
    target.choose = [&device = limits_, tuning = std::move(tuning)](const Problem& problem) {
      // A tuned launch counts only while the device's limits still allow it.
      const std::vector<Launch> all = candidates(device, problem);
      const auto tuned = tuning.find(problem.name());
      return tuned != tuning.end() && std::count(all.begin(), all.end(), tuned->second) != 0 ? tuned->second
                                                                                             : all.front();
    };
  });
}

int GlslRunner::tune() {
  Tuning tuning;
  try {
    tuning = glsl::tune(*this, target_, step_rows(limits_, target_.tier));
  } catch (...) {  // the trial's choice of launches ends with it
    use_tuning(read_tuning(limits_));
    profile(false);
    throw;
  }
  const auto count = int(tuning.size());
  use_tuning(std::move(tuning));
  return count;
}

// Drivers reset a GPU after about two seconds.
double GlslRunner::submission_seconds() const { return target_.settings.get("submission_us", 1e5) * 1e-6; }

double GlslRunner::spin_seconds() const {
  return limits_.kind == DeviceKind::kDiscreteGpu ? kSpinSeconds : 0;
}

gpu::Schedule GlslRunner::schedule_for(const gpu::StepShape& shape, const gpu::StepLayout& layout) const {
  gpu::Schedule schedule = Lowering(target_, shape, layout, most_work()).take();
  // Matrix products have many workgroups a core, whose fences cost more than a barrier does.
  if (context_->overlap && !profiles() && shape.tokens <= kMostOverlappedTokens) mark_overlap(schedule);
  return schedule;
}

void GlslRunner::prepare(const Batch& batch) {
  const gpu::StepShape shape = shape_for(batch);
  driver_.prepare(schedule_for(shape, layout_for(shape)), false);
}

void GlslRunner::retarget(const std::function<void(Target&)>& change) {
  change(target_);
  forget_shapes();
}

gpu::Schedule GlslRunner::lower(const gpu::StepShape& shape, const gpu::StepLayout& layout) {
  gpu::Schedule schedule = schedule_for(shape, layout);
  if (control_bytes(schedule) > kControlBytes)
    fail(ErrorKind::kUnsupported, "a step of {} dispatches needs more counters than there are",
         schedule.dispatches.size());
  driver_.prepare(schedule, true);
  return schedule;
}

// Whether its submissions are still about the right length.
bool GlslRunner::still_suits(const gpu::Schedule& schedule) const {
  const auto [least, most] = std::minmax({schedule.most_work, most_work()});
  return schedule.work <= least || most <= 2 * least;
}

void GlslRunner::start(int index, Slot& slot, const gpu::StepShape& shape) {
  if (!slot.recording)
    slot.recording = std::make_shared<Recorded>(
        driver_, limits_, slot.compiled->schedule, shape, slot.compiled->layout, slot.workspace,
        RecordingOptions{target_.settings.get("max_spins", 1U << 18), profiles(), page_.bytes});
  submitted_[index] = Clock::now();
  const auto& recorded = static_cast<Recorded&>(*slot.recording);
  recorded.commands->submit(0);
  for (int leg = 1; leg < recorded.legs; ++leg) {
    recorded.commands->wait(spin_seconds());
    pause(slot, leg - 1);
    recorded.commands->submit(leg);
  }
}

void GlslRunner::finish(int index, const Slot& slot) {
  const auto& recorded = static_cast<const Recorded&>(*slot.recording);
  const auto seconds_since = [](Clock::time_point time) {
    return std::chrono::duration<double>(Clock::now() - time).count();
  };
  const Clock::time_point start = Clock::now();
  recorded.commands->wait(spin_seconds());
  // The step took no longer than since it was submitted, and no less than we waited for it.
  const double work = slot.compiled->schedule.work, shortest = seconds_since(start);
  speed_ = std::max(speed_, work / seconds_since(submitted_[index]));
  if (shortest > 2 * submission_seconds() * recorded.submissions)
    speed_ = std::clamp(work / shortest, kLeastSpeed, speed_);
}

void GlslRunner::avoid(uint32_t fault) {
  if (fault == gpu::kFaultWait) {
    log_info("the GPU did not keep overlapped kernels running; using barriers from here on");
    context_->overlap = false;
  } else {
    log_debug("an activation passed f16's range; scaling every row from here on");
    target_.narrow_outputs = false;
  }
  clear_faults();
}

gpu::Job GlslRunner::repacker(std::vector<gpu::Repack> repacks) {
  constexpr int kThreads = 128;
  const std::shared_ptr<gpu::Commands> commands = driver_.record(0);
  for (const gpu::Repack& it : repacks) {
    gpu::Dispatch dispatch{
        "repack",
        {"repack", {{"THREADS", kThreads}, {"TERMS", gpu::kRepackTerms}}},
        {ceil_div(int(it.words * it.strip_groups), kThreads),
         std::min({int(it.experts * it.strips), 8 * limits_.cores, limits_.workgroups[1]}), 1}};
    dispatch.set("table", it.table).set("source", it.source).set("target", it.target).set("words", it.words);
    dispatch.set("strip_groups", it.strip_groups).set("experts", it.experts).set("strips", it.strips);
    dispatch.set("chunks", it.chunks).set("last_strip", it.last_strip).set("skipped", it.skipped);
    dispatch.set("groups", it.groups).set("source_expert", it.source_expert);
    dispatch.set("source_strip", it.source_strip).set("source_chunk", it.source_chunk);
    dispatch.set("target_expert", it.target_expert).set("target_group", it.target_group);
    commands->dispatch(dispatch, {});
  }
  commands->finish();
  return [commands, spin = spin_seconds()] { commands->submit(0), commands->wait(spin); };
}

std::function<double()> bandwidth_probe(const std::shared_ptr<Context>& context, int64_t free_memory) {
  constexpr int kPasses = 16, kThreads = 128;
  const int64_t wanted = context->limits.kind == DeviceKind::kDiscreteGpu ? 2000 << 20 : 128 << 20;
  const int64_t unit = int64_t(64) * kThreads;  // a workgroup's
  const int64_t room = std::min({wanted, free_memory / 2, context->driver->largest_allocation()});
  const int64_t workgroups = std::clamp<int64_t>(room / unit, 1, context->limits.workgroups[0]);
  const auto buffer = context->driver->allocate(
      std::max(room / (unit * workgroups), int64_t(1)) * unit * workgroups, gpu::Place::kDevice);
  gpu::Dispatch stream{"stream", {"stream", {{"THREADS", kThreads}}}, {int(workgroups), 1, 1}};
  stream.set("source", buffer->address()).set("vectors", buffer->bytes() / 16);
  // The pair frees its buffer before the context that the buffer is from.
  return [kept = std::pair(context, buffer), stream] {
    const auto& [context, buffer] = kept;
    const auto commands = context->driver->record(0);
    for (int pass = 0; pass < kPasses; ++pass) commands->dispatch(stream, {}), commands->barrier();
    commands->finish();
    const auto start = std::chrono::steady_clock::now();
    commands->submit(0);
    commands->wait(0);
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    return double(buffer->bytes()) * kPasses / time.count();
  };
}

}  // namespace plancha::glsl

#include "backends/vulkan/runner.h"

#include <algorithm>
#include <cstring>
#include <future>
#include <utility>

#include "backends/vulkan/custom.h"
#include "backends/vulkan/tuning.h"
#include "backends/vulkan/upload.h"
#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"
#include "plan/custom.h"

namespace plancha::vulkan {
namespace {

constexpr double kLeastSpeed = 0.002;  // no GPU is as slow, whatever held a step up
constexpr int64_t kControlBytes = 1 << 20;
constexpr int64_t kReportBytes = 8;  // a fault, and the serial number of its step
constexpr double kSpinSeconds = 0.004;
constexpr int kMostOverlappedTokens = 4;

}  // namespace

VulkanRunner::VulkanRunner(std::shared_ptr<Context> context, Tier tier, const Program& program,
                           Precision precision)
    : QueuedRunner(program),
      context_(std::move(context)),
      gpu_(context_->gpu),
      weights_(program, precision, gpu_.capabilities().largest_allocation,
               [&](int64_t bytes, gpu::Place place) {
                 return blocks_.emplace_back(std::make_unique<Buffer>(gpu_, bytes, place))->address();
               }),
      target_{gpu_.capabilities(), tier, precision, context_->settings, program_, weights_},
      page_bytes_(target_.page.bytes),
      sampled_(gpu_, kMostSamples * sizeof(int32_t), Buffer::Place::kDevice),
      report_(gpu_, kReportBytes, Buffer::Place::kHost),
      shared_{std::make_shared<Buffer>(gpu_, kControlBytes, Buffer::Place::kDevice)},
      slots_{Slot{Fence(gpu_)}, Slot{Fence(gpu_)}},
      speed_(gpu_.capabilities().kind == DeviceKind::kDiscreteGpu ? 2 : 0.2) {
  for (const CustomKernel* kernel : kernels_of(program)) spirv_of(*kernel);
  target_.sampled = sampled_.address();
  use_tuning(read_tuning(gpu_.capabilities()));
  clear_faults();
  // The first steps' kernels compile while the weights go up, and then those of other sizes.
  const bool compiles_ahead =
      context_->compiles_ahead &&
      target_.settings.get("compile_ahead", gpu_.capabilities().kind != DeviceKind::kSoftwareGpu);
  const std::vector<gpu::Parcel> parcels = weights_.take_parcels();
  std::future<void> ahead;
  if (compiles_ahead)
    ahead = std::async(std::launch::async, [this] {
      prepare_all_sizes(*this, program_, step_rows(gpu_.capabilities(), target_.tier));
    });
  upload(gpu_, parcels, blocks_);
  if (ahead.valid()) ahead.get();
}

void VulkanRunner::use_tuning(Tuning tuning) {
  retarget([&](Target& target) {
    target.choose = [&device = gpu_.capabilities(), tuning = std::move(tuning)](const Problem& problem) {
      // A tuned launch counts only while the device's limits still allow it.
      const std::vector<Launch> all = candidates(device, problem);
      const auto tuned = tuning.find(problem.name());
      return tuned != tuning.end() && std::count(all.begin(), all.end(), tuned->second) != 0 ? tuned->second
                                                                                             : all.front();
    };
  });
}

int VulkanRunner::tune() {
  Tuning tuning;
  try {
    tuning = vulkan::tune(*this, target_, step_rows(gpu_.capabilities(), target_.tier));
  } catch (...) {  // the trial's choice of launches ends with it
    use_tuning(read_tuning(gpu_.capabilities()));
    profile(false);
    throw;
  }
  const auto count = int(tuning.size());
  use_tuning(std::move(tuning));
  return count;
}

VulkanRunner::~VulkanRunner() { gpu_.drain(); }

void VulkanRunner::grow_cache(int pages) {
  const int64_t bytes = std::max<int64_t>(page_bytes_, 16);
  const int64_t per_block = std::max<int64_t>(gpu_.capabilities().largest_allocation / bytes, 1);
  while (int(pages_.size()) < pages) {
    const int64_t count = std::min(per_block, pages - int64_t(pages_.size()));
    blocks_.push_back(std::make_unique<Buffer>(gpu_, count * bytes, Buffer::Place::kDevice));
    for (int64_t i = 0; i < count; ++i) pages_.push_back(blocks_.back()->address() + i * bytes);
  }
}

// Matrix products have many workgroups a core, whose fences cost more than a barrier does.
bool VulkanRunner::overlaps(const gpu::StepShape& shape) const {
  return context_->overlap && !profiles() && shape.tokens <= kMostOverlappedTokens;
}

// Drivers reset a GPU after about two seconds.
double VulkanRunner::submission_seconds() const { return target_.settings.get("submission_us", 1e5) * 1e-6; }

gpu::Schedule VulkanRunner::lower(const gpu::StepShape& shape, const gpu::StepLayout& layout,
                                  bool overlap) const {
  gpu::Schedule schedule = Lowering(target_, shape, layout, most_work()).take();
  if (overlap) mark_overlap(schedule);
  return schedule;
}

void VulkanRunner::prepare(const Batch& batch) {
  const gpu::StepShape shape = shape_for(batch);
  context_->pipelines.prepare(lower(shape, gpu::StepLayout(program_, shape), overlaps(shape)), false);
}

void VulkanRunner::retarget(const std::function<void(Target&)>& change) {
  change(target_);
  compiled_.clear();
}

std::shared_ptr<VulkanRunner::Compiled> VulkanRunner::compile(const gpu::StepShape& shape) {
  std::shared_ptr<Compiled>& kept = compiled_[shape];
  if (kept) {
    const auto [least, most] = std::minmax({kept->most_work, most_work()});
    if (kept->work <= least || most <= 2 * least) return kept;  // its submissions are still about right
  }
  const gpu::StepLayout layout(program_, shape);
  const bool overlap = overlaps(shape);
  auto made =
      std::make_shared<Compiled>(Compiled{layout, lower(shape, layout, overlap), 0, most_work(), overlap});
  for (const gpu::Dispatch& dispatch : made->schedule.dispatches) made->work += dispatch.work;
  context_->pipelines.prepare(made->schedule, true);
  return kept = std::move(made);
}

// Steps in flight keep the old buffer until they end.
void VulkanRunner::reserve(std::shared_ptr<Buffer>& buffer, int64_t bytes, Buffer::Place place) {
  if (buffer && buffer->bytes() >= bytes) return;
  compiled_.for_each([](Compiled& it) { it.recordings = {}; });
  buffer.reset();
  const int64_t roomy = std::min(std::max<int64_t>(bytes + std::min<int64_t>(bytes / 2, 16 << 20), 1 << 16),
                                 gpu_.capabilities().largest_allocation);
  buffer = std::make_shared<Buffer>(gpu_, std::max(bytes, roomy), place);
}

void VulkanRunner::clear_faults() {
  std::memset(report_.mapped(), 0, kReportBytes);
  const gpu::Control control{.report = report_.address()};
  Commands commands(gpu_);
  VkCommandBuffer list = commands.begin();
  commands.barrier(true);
  vk().CmdUpdateBuffer(list, shared_.control->handle(), 0, sizeof control, &control);
  run_now(gpu_, commands);
}

void VulkanRunner::launch(const Step& step, const gpu::StepShape& shape) {
  Slot& slot = slots_[step.slot];
  slot.compiled = compile(shape);
  Compiled& compiled = *slot.compiled;
  if (control_bytes(compiled.schedule) > shared_.control->bytes())
    fail(ErrorKind::kUnsupported, "a step of {} dispatches needs more counters than there are",
         compiled.schedule.dispatches.size());

  const int64_t table_bytes = gpu::table_bytes(compiled.layout, step.batch);
  reserve(shared_.arena, compiled.schedule.arena_bytes, Buffer::Place::kDevice);
  reserve(shared_.tables, table_bytes + gpu::kSlackBytes, Buffer::Place::kDevice);
  reserve(slot.upload, table_bytes, Buffer::Place::kHost);
  reserve(slot.results, compiled.layout.result_bytes, Buffer::Place::kHost);
  auto& recording = compiled.recordings[step.slot];
  if (!recording) {
    const RecordingOptions options{compiled.overlap, target_.settings.get("max_spins", 1U << 18), profiles(),
                                   compiled.most_work, page_bytes_};
    recording = std::make_shared<Recording>(
        gpu_, context_->pipelines, compiled.schedule, shape, compiled.layout,
        Workspace{shared_.control, shared_.arena, shared_.tables, slot.upload, slot.results}, options);
  }
  slot.recording = recording;
  gpu::write_tables(program_.plans[shape.plan], compiled.layout, step.batch, pages_, step.serial,
                    slot.upload->mapped());
  slot.submitted = Clock::now();
  gpu_.submit(recording->lists(), slot.fence.handle());
}

uint32_t VulkanRunner::await(const Step& step) {
  Slot& slot = slots_[step.slot];
  const Clock::time_point start = Clock::now();
  slot.fence.wait(gpu_.capabilities().kind == DeviceKind::kDiscreteGpu ? kSpinSeconds : 0);
  slot.waited = Clock::now() - start;
  const volatile auto* report = reinterpret_cast<const volatile uint32_t*>(report_.mapped());
  return report[1] == step.serial ? report[0] : 0;
}

void VulkanRunner::avoid(uint32_t fault) {
  if (fault == gpu::kFaultWait) {
    log_info("the GPU did not keep overlapped kernels running; using barriers from here on");
    context_->overlap = false;
  } else {
    log_debug("an activation passed f16's range; scaling every row from here on");
    target_.narrow_outputs = false;
  }
  clear_faults();
}

StepResult VulkanRunner::collect(const Step& step) {
  Slot& slot = slots_[step.slot];
  const std::shared_ptr<Recording> recording = std::move(slot.recording);
  // The step took no longer than since it was submitted, and no less than we waited for it.
  const double longest = std::chrono::duration<double>(Clock::now() - slot.submitted).count();
  const double work = slot.compiled->work, shortest = slot.waited.count();
  speed_ = std::max(speed_, work / longest);
  if (shortest > 2 * submission_seconds() * double(recording->lists().size()))
    speed_ = std::clamp(work / shortest, kLeastSpeed, speed_);
  for (const OpTime& time : recording->times()) add_time(time);
  return gpu::read_results(program_.plans[step.batch.plan], slot.compiled->layout, step.batch,
                           recording->workspace().results->mapped());
}

}  // namespace plancha::vulkan

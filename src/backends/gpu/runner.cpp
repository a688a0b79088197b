#include "backends/gpu/runner.h"

#include <cstring>

namespace plancha::gpu {
namespace {

constexpr int64_t kReportBytes = 8;  // a fault, and the serial number of its step

}  // namespace

GpuRunner::GpuRunner(std::shared_ptr<Memory> memory, const Program& program, Precision precision,
                     PageLayout page, int64_t control_bytes)
    : QueuedRunner(program),
      memory_(std::move(memory)),
      weights_(program, precision, memory_->largest_allocation(),
               [&](int64_t bytes, Place place) {
                 return blocks_.emplace_back(memory_->allocate(bytes, place))->address();
               }),
      page_(std::move(page)),
      control_(memory_->allocate(control_bytes, Place::kDevice)),
      report_(memory_->allocate(kReportBytes, Place::kHost)) {}

void GpuRunner::upload_weights() { memory_->upload(weights_.take_parcels(), blocks_); }

void GpuRunner::clear_faults() {
  std::memset(report_->mapped(), 0, kReportBytes);
  const Control control{.report = report_->address()};
  memory_->write(*control_, std::as_bytes(std::span(&control, 1)));
}

void GpuRunner::grow_cache(int pages) {
  const int64_t bytes = std::max<int64_t>(page_.bytes, 16);
  const int64_t per_block = std::max<int64_t>(memory_->largest_allocation() / bytes, 1);
  while (std::ssize(pages_) < pages) {
    const int64_t count = std::min(per_block, pages - std::ssize(pages_));
    blocks_.push_back(memory_->allocate(count * bytes, Place::kDevice));
    for (int64_t i = 0; i < count; ++i) pages_.push_back(blocks_.back()->address() + i * bytes);
  }
}

void GpuRunner::reserve(std::shared_ptr<Buffer>& buffer, int64_t bytes, Place place) {
  if (buffer && buffer->bytes() >= bytes) return;
  compiled_.for_each([](Compiled& it) { it.recordings = {}; });
  buffer.reset();
  const int64_t roomy = std::max<int64_t>(bytes + std::min<int64_t>(bytes / 2, 16 << 20), 1 << 16);
  buffer = memory_->allocate(std::max(bytes, std::min(roomy, memory_->largest_allocation())), place);
}

void GpuRunner::launch(const Step& step, const StepShape& shape) {
  std::shared_ptr<Compiled>& kept = compiled_[shape];
  if (!kept || !still_suits(kept->schedule)) {
    const StepLayout layout(program_, shape);
    kept = std::make_shared<Compiled>(Compiled{layout, lower(shape, layout)});
  }
  Slot& slot = slots_[step.slot];
  Compiled& compiled = *(slot.compiled = kept);
  Workspace& workspace = slot.workspace;
  const int64_t bytes = table_bytes(compiled.layout, step.batch);
  reserve(arena_, compiled.schedule.arena_bytes, Place::kDevice);
  reserve(tables_, bytes + kSlackBytes, Place::kDevice);
  reserve(workspace.upload, bytes, Place::kHost);
  reserve(workspace.results, compiled.layout.result_bytes, Place::kHost);
  workspace = {control_, arena_, tables_, workspace.upload, workspace.results};
  write_tables(program_.plans[shape.plan], compiled.layout, step.batch, pages_, step.serial,
               workspace.upload->mapped());
  ++compiled.uses;
  slot.recording = compiled.recordings[step.slot];
  start(step.slot, slot, shape);
  compiled.recordings[step.slot] = slot.recording;
}

uint32_t GpuRunner::await(const Step& step) {
  finish(step.slot, slots_[step.slot]);
  const volatile auto* report = reinterpret_cast<const volatile uint32_t*>(report_->mapped());
  return report[1] == step.serial ? report[0] : 0;
}

StepResult GpuRunner::collect(const Step& step) {
  Slot& slot = slots_[step.slot];
  if (slot.recording)
    for (const OpTime& time : slot.recording->times()) add_time(time);
  slot.recording.reset();
  slot.workspace.arena = slot.workspace.tables = nullptr;
  return read_results(program_.plans[step.batch.plan], slot.compiled->layout, step.batch,
                      slot.workspace.results->mapped());
}

}  // namespace plancha::gpu

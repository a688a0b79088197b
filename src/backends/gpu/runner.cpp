#include "backends/gpu/runner.h"

#include <chrono>
#include <cstring>
#include <utility>

#include "backends/gpu/relay.h"
#include "base/error.h"
#include "base/log.h"

namespace plancha::gpu {
namespace {

constexpr int64_t kReportBytes = 8;  // a fault, and the serial number of its step

}  // namespace

GpuRunner::GpuRunner(std::shared_ptr<Memory> memory, const Program& program, Precision precision,
                     PageLayout page, int64_t control_bytes, std::shared_ptr<Host> host)
    : QueuedRunner(program),
      memory_(std::move(memory)),
      host_(std::move(host)),
      weights_(
          program, precision, memory_->largest_allocation(),
          [&](int64_t bytes, Place place) {
            return blocks_.emplace_back(memory_->allocate(bytes, place))->address();
          },
          host_ ? host_->loads() : std::span<const int>()),
      page_(std::move(page)),
      control_(memory_->allocate(control_bytes, Place::kDevice)),
      report_(memory_->allocate(kReportBytes, Place::kHost)) {}

void GpuRunner::upload_weights() { memory_->upload(weights_.take_parcels(), blocks_); }

void GpuRunner::prepare_streaming() {
  if (weights_.streamed().empty()) return;
  try {
    streamer_ = std::make_unique<Streamer>(*memory_, weights_, *host_,
                                           [&](std::vector<Repack> all) { return repacker(std::move(all)); });
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kDevice) throw;
    log_info("prompts will be slow, as the host's weights cannot be streamed to the GPU: {}", error.what());
  }
}

StepLayout GpuRunner::layout_for(const StepShape& shape) const {
  StepLayout layout(program_, shape);
  if (!host_) return layout;
  layout.relay = std::make_shared<Relay>(program_.plans[shape.plan], shape, *host_, streamer_ != nullptr,
                                         layout.result_bytes);
  layout.result_bytes = layout.relay->result_bytes;
  return layout;
}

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
    const StepLayout layout = layout_for(shape);
    kept = std::make_shared<Compiled>(Compiled{shape, layout, lower(shape, layout)});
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
  slot.waits = host_ != nullptr;
  if (!slot.waits) begin(step.slot);
}

void GpuRunner::begin(int index) {
  Slot& slot = slots_[index];
  Compiled& compiled = *slot.compiled;
  if (const auto load = streamer_ ? compiled.layout.relay->load_from(0) : std::nullopt)
    streamer_->request(*load);
  start(index, slot, compiled.shape);
  // A step that was queued meanwhile may have moved on to larger buffers.
  if (slot.workspace.arena == arena_ && slot.workspace.tables == tables_)
    compiled.recordings[index] = slot.recording;
}

void GpuRunner::pause(const Slot& slot, int leg) {
  if (report()[0] != 0) return;  // the step is void, and what it sent may be anything
  const auto timed = [&](std::string_view name, const auto& act) {
    const auto start = std::chrono::steady_clock::now();
    act();
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    if (profiles()) add_time({formatted("host: {}", name), 1, time.count()});
  };
  const Relay& relay = *slot.compiled->layout.relay;
  const Relay::Pause& it = relay.pauses[leg];
  if (it.load < 0)
    return timed(name_of(it.work.ops.back()),
                 [&] { host_->run(relay.plan, it.work, slot.workspace.results->mapped()); });
  timed("waiting for weights", [&] { streamer_->await(it.load); });
  timed("repacking weights", [&] { streamer_->repack(); });
  if (const auto next = relay.load_from(leg + 1)) streamer_->request(*next);
}

uint32_t GpuRunner::await(const Step& step) {
  if (std::exchange(slots_[step.slot].waits, false)) {
    if (report()[0] != 0) return 0;  // it is behind a step that met a fault, and will be launched again
    begin(step.slot);
  }
  finish(step.slot, slots_[step.slot]);
  return report()[1] == step.serial ? report()[0] : 0;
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

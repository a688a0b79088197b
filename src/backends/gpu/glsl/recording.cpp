#include "backends/gpu/glsl/recording.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"

namespace plancha::glsl {
namespace {

using gpu::Dispatch;

constexpr int kCounterStride = 32;  // words: each stage's counter has a cache line to itself
constexpr int kThreads = 128;

int counter_words(const gpu::Schedule& schedule) {
  int words = schedule.stages * kCounterStride;
  for (const Dispatch& dispatch : schedule.dispatches) words += dispatch.tickets;
  return words;
}

std::vector<uint64_t> addresses_of(const gpu::Schedule& schedule, const gpu::Workspace& workspace) {
  const std::array<uint64_t, 4> bases = {workspace.arena->address(), workspace.tables->address(),
                                         workspace.results->address(), 0};
  std::vector<uint64_t> addresses;
  addresses.reserve(schedule.buffers.size());
  for (const gpu::Region& buffer : schedule.buffers)
    addresses.push_back(bases[int(buffer.space)] + buffer.offset);
  return addresses;
}

}  // namespace

int64_t control_bytes(const gpu::Schedule& schedule) {
  return int64_t(sizeof(gpu::Control)) + int64_t(4) * counter_words(schedule);
}

void mark_overlap(gpu::Schedule& schedule) {
  schedule.overlaps = true;
  for (Dispatch& dispatch : schedule.dispatches)
    if (!dispatch.kernel.custom) dispatch.constants({{"OVERLAP", true}});
}

StepCommands::StepCommands(gpu::Driver& driver, const Limits& limits, gpu::Schedule schedule,
                           const gpu::StepShape& shape, const gpu::StepLayout& layout,
                           const gpu::Workspace& workspace, const RecordingOptions& options)
    : commands(driver.record(options.timestamps ? 2 * schedule.stages + 2 : 0)),
      legs(int(schedule.pauses.size()) + 1) {
  const auto stamp = [&](std::string label) {
    if (options.timestamps) commands->stamp(), labels.push_back(std::move(label));
  };
  stamp("");
  const uint64_t control = workspace.control->address();
  const int counters = counter_words(schedule), widest = std::min(limits.workgroups[0], 4 * limits.cores);
  Dispatch begin{"begin", {"begin", {{"THREADS", kThreads}}}};
  begin.set("control", control)
      .set("source", workspace.upload->address())
      .set("result", workspace.tables->address());
  begin.set("fixed_vectors", layout.fixed_bytes / 16).set("counters", counters);
  begin.workgroups[0] =
      int(std::min<int64_t>(std::max<int64_t>(layout.fixed_bytes / 16, counters / 8) / kThreads + 8, widest));
  commands->dispatch(begin, {});
  if (shape.page_copies != 0) {
    Dispatch copy{
        "copy pages", {"copy", {{"THREADS", kThreads}, {"PAGES", true}}}, {widest, shape.page_copies, 1}};
    copy.set("control", control).set("page_pairs", workspace.upload->address() + layout.page_copies);
    commands->dispatch(copy.set("vectors", options.page_bytes / 16), {});
  }

  const std::vector<uint64_t> addresses = addresses_of(schedule, workspace);
  std::vector<int64_t> workgroups(schedule.stages);
  int tickets = schedule.stages * kCounterStride, stage = -1;
  double work = 0;  // in the open list
  // A user's kernel neither waits on counters nor counts itself, so barriers stand on both sides of it.
  std::vector<bool> after_barrier(schedule.stages + 1, !schedule.overlaps);
  after_barrier[0] = true;
  for (const Dispatch& it : schedule.dispatches)
    if (it.kernel.custom) after_barrier[it.stage] = after_barrier[it.stage + 1] = true;
  std::string label = begin.label;
  for (Dispatch& it : schedule.dispatches) {
    if (it.stage != stage) {
      const bool pauses =
          std::ranges::binary_search(schedule.pauses, size_t(&it - schedule.dispatches.data()));
      if (after_barrier[it.stage] && !pauses) commands->barrier();
      stamp(std::exchange(label, it.label));
      if (pauses) commands->pause(), stamp(""), work = 0;
      stage = it.stage;
    } else if (label.find(it.label) == std::string::npos) {
      label += " + " + it.label;
    }
    if (work > 0 && it.work > 0 && work + it.work > schedule.most_work)
      commands->cut(), ++submissions, work = 0;
    work += it.work;
    if (!it.kernel.custom) {
      it.set("control", control).set("stage", stage).set("awaited", stage == 0 ? 0 : workgroups[stage - 1]);
      it.set("max_spins", options.max_spins).set("tickets", tickets);
      if (it.looks_back) it.set("awaited_before", stage < 2 ? 0 : workgroups[stage - 2]);
      workgroups[stage] += it.workgroup_count();
    }
    commands->dispatch(it, addresses);
    tickets += it.tickets;
  }
  stamp(label);
  commands->finish();
}

std::vector<OpTime> StepCommands::stage_times() const {
  std::vector<OpTime> found;
  const std::vector<double> seconds = commands->stamps();
  for (size_t i = 1; i < seconds.size(); ++i)
    if (!labels[i].empty()) found.push_back({labels[i], 1, seconds[i] - seconds[i - 1]});
  return found;
}

}  // namespace plancha::glsl

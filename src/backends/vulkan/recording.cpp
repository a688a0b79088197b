#include "backends/vulkan/recording.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"

namespace plancha::vulkan {
namespace {

using gpu::Dispatch;

constexpr int kCounterStride = 32;  // words: each stage's counter has a cache line to itself
constexpr int kThreads = 128;

int counter_words(const gpu::Schedule& schedule) {
  int words = schedule.stages * kCounterStride;
  for (const Dispatch& dispatch : schedule.dispatches) words += dispatch.tickets;
  return words;
}

std::vector<uint64_t> addresses_of(const gpu::Schedule& schedule, const Workspace& workspace) {
  const std::array<uint64_t, 4> bases = {workspace.arena->address(), workspace.tables->address(),
                                         workspace.results->address(), 0};
  std::vector<uint64_t> addresses;
  addresses.reserve(schedule.buffers.size());
  for (const gpu::Buffer& buffer : schedule.buffers)
    addresses.push_back(bases[int(buffer.space)] + buffer.offset);
  return addresses;
}

}  // namespace

int64_t control_bytes(const gpu::Schedule& schedule) {
  return int64_t(sizeof(gpu::Control)) + int64_t(4) * counter_words(schedule);
}

void mark_overlap(gpu::Schedule& schedule) {
  for (Dispatch& dispatch : schedule.dispatches)
    if (!dispatch.kernel.custom) dispatch.constants({{"OVERLAP", true}});
}

Recording::Recording(Gpu& gpu, Pipelines& pipelines, gpu::Schedule schedule, const gpu::StepShape& shape,
                     const gpu::StepLayout& layout, Workspace workspace, const RecordingOptions& options)
    : gpu_(gpu),
      workspace_(std::move(workspace)),
      commands_(gpu),
      queries_(gpu.device(), vk().DestroyQueryPool) {
  VkCommandBuffer list = commands_.begin();
  if (options.timestamps) {
    const auto count = uint32_t(schedule.stages + 2);
    queries_.create(vk().CreateQueryPool,
                    VkQueryPoolCreateInfo{VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO, nullptr, 0,
                                          VK_QUERY_TYPE_TIMESTAMP, count},
                    "creating timestamps");
    vk().CmdResetQueryPool(list, queries_.get(), 0, count);
    stamp("");
  }
  const uint64_t control = workspace_.control->address();
  const int counters = counter_words(schedule),
            widest = std::min(gpu.capabilities().workgroups[0], 4 * gpu.capabilities().cores);
  Dispatch begin{"begin", {"begin", {{"THREADS", kThreads}}}};
  begin.set("control", control)
      .set("source", workspace_.upload->address())
      .set("result", workspace_.tables->address());
  begin.set("fixed_vectors", layout.fixed_bytes / 16).set("counters", counters);
  begin.workgroups[0] =
      int(std::min<int64_t>(std::max<int64_t>(layout.fixed_bytes / 16, counters / 8) / kThreads + 8, widest));
  pipelines.record(list, begin, {});
  if (shape.page_copies != 0) {
    Dispatch copy{
        "copy pages", {"copy", {{"THREADS", kThreads}, {"PAGES", true}}}, {widest, shape.page_copies, 1}};
    copy.set("control", control).set("page_pairs", workspace_.upload->address() + layout.page_copies);
    pipelines.record(list, copy.set("vectors", options.page_bytes / 16), {});
  }

  const std::vector<uint64_t> addresses = addresses_of(schedule, workspace_);
  std::vector<int64_t> workgroups(schedule.stages);
  int tickets = schedule.stages * kCounterStride, stage = -1;
  double work = 0;  // in the open list
  // A user's kernel neither waits on counters nor counts itself, so barriers stand on both sides of it.
  std::vector<bool> after_barrier(schedule.stages + 1, !options.overlap);
  after_barrier[0] = true;
  for (const Dispatch& it : schedule.dispatches)
    if (it.kernel.custom) after_barrier[it.stage] = after_barrier[it.stage + 1] = true;
  std::string label = begin.label;
  for (Dispatch& it : schedule.dispatches) {
    if (it.stage != stage) {
      if (after_barrier[it.stage]) commands_.barrier();
      stamp(std::exchange(label, it.label));
      stage = it.stage;
    } else if (label.find(it.label) == std::string::npos) {
      label += " + " + it.label;
    }
    if (work > 0 && it.work > 0 && work + it.work > options.most_work) list = commands_.begin(), work = 0;
    work += it.work;
    if (!it.kernel.custom) {
      it.set("control", control).set("stage", stage).set("awaited", stage == 0 ? 0 : workgroups[stage - 1]);
      it.set("max_spins", options.max_spins).set("tickets", tickets);
      workgroups[stage] += it.workgroup_count();
    }
    pipelines.record(list, it, addresses);
    tickets += it.tickets;
  }
  commands_.barrier(true);
  stamp(label);
  commands_.finish();
}

void Recording::stamp(std::string label) {
  if (!queries_.get()) return;
  vk().CmdWriteTimestamp(commands_.lists().back(), VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, queries_.get(),
                         uint32_t(labels_.size()));
  labels_.push_back(std::move(label));
}

std::vector<OpTime> Recording::times() const {
  std::vector<OpTime> found;
  if (labels_.empty()) return found;
  std::vector<uint64_t> ticks(labels_.size());
  check(vk().GetQueryPoolResults(gpu_.device(), queries_.get(), 0, uint32_t(ticks.size()), 8 * ticks.size(),
                                 ticks.data(), 8, VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
        "reading timestamps");
  for (size_t i = 1; i < ticks.size(); ++i)
    found.push_back({labels_[i], 1, double(ticks[i] - ticks[i - 1]) * gpu_.capabilities().timestamp_seconds});
  return found;
}

}  // namespace plancha::vulkan

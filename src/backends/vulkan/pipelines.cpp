#include "backends/vulkan/pipelines.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "backends/gpu/glsl/cache_file.h"
#include "base/error.h"
#include "base/log.h"
#include "base/os.h"

namespace plancha::vulkan {
namespace {

using glsl::Shader;

constexpr uint32_t kArgumentBytes = 128;         // what every device allows
constexpr size_t kLargestCacheFile = 256 << 20;  // past this it starts afresh, as drivers never drop entries

template <class Map>
const auto& named(const Map& map, std::string_view name, std::string_view kernel) {
  const auto found = map.find(name);
  if (found == map.end()) fail(ErrorKind::kDevice, "kernel {} has no {}", kernel, name);
  return found->second;
}

}  // namespace

Pipelines::Pipelines(const Gpu& gpu)
    : gpu_(gpu),
      layout_(gpu.device(), vk().DestroyPipelineLayout),
      cache_(gpu.device(), vk().DestroyPipelineCache) {
  const VkPushConstantRange range{VK_SHADER_STAGE_COMPUTE_BIT, 0, kArgumentBytes};
  layout_.create(vk().CreatePipelineLayout,
                 VkPipelineLayoutCreateInfo{.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                            .pushConstantRangeCount = 1,
                                            .pPushConstantRanges = &range},
                 "creating a pipeline layout");
  const std::string cached = read_cache_file(gpu.capabilities(), "pipelines");
  cached_bytes_ = cached.size() < kLargestCacheFile ? cached.size() : 0;
  cache_.create(vk().CreatePipelineCache,
                VkPipelineCacheCreateInfo{VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO, nullptr, 0,
                                          cached_bytes_, cached.data()},
                "reading the pipeline cache");
  for (const auto& [name, code] : glsl::embedded_shaders()) shaders_.emplace(name, Shader(code));
}

Pipelines::~Pipelines() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  for (std::thread& worker : workers_) worker.join();
  for (const auto& [kernel, entry] : entries_) vk().DestroyPipeline(gpu_.device(), entry.pipeline, nullptr);

  size_t bytes = 0;
  if (vk().GetPipelineCacheData(gpu_.device(), cache_.get(), &bytes, nullptr) != VK_SUCCESS ||
      bytes <= cached_bytes_)
    return;
  std::string data(bytes, '\0');
  if (vk().GetPipelineCacheData(gpu_.device(), cache_.get(), &bytes, data.data()) == VK_SUCCESS)
    write_cache_file(gpu_.capabilities(), "pipelines", data);
}

void Pipelines::prepare(const gpu::Schedule& schedule, bool urgent) {
  const std::lock_guard lock(mutex_);
  std::vector<Entries::iterator> wanted;
  for (const gpu::Dispatch& dispatch : schedule.dispatches) {
    const auto [entry, is_new] = entries_.try_emplace(dispatch.kernel);
    if (is_new || (urgent && !entry->second.started && std::count(wanted.begin(), wanted.end(), entry) == 0))
      wanted.push_back(entry);
  }
  if (wanted.empty()) return;
  queue_.insert(urgent ? queue_.begin() : queue_.end(), wanted.begin(), wanted.end());
  while (int(workers_.size()) < std::min(usable_cores() * 3 / 4 + 1, int(queue_.size())))
    workers_.emplace_back([this] { work(); });
  changed_.notify_all();
}

void Pipelines::record(VkCommandBuffer list, const gpu::Dispatch& dispatch,
                       std::span<const uint64_t> addresses) {
  std::array<std::byte, kArgumentBytes> arguments{};
  uint32_t end = 0;
  for (const gpu::Dispatch::Argument& it : dispatch.arguments) {
    if (it.name.empty()) continue;
    const std::string_view name = dispatch.kernel.name;
    const auto [offset, bytes] = dispatch.kernel.custom ? Shader::Argument{end, it.buffer < 0 ? 4U : 8U}
                                                        : named(shaders_.at(name).arguments, it.name, name);
    end = offset + bytes;
    const uint64_t value = it.value + (it.buffer < 0 ? 0 : addresses[it.buffer]);
    std::memcpy(&arguments.at(offset), &value, bytes);
  }
  const auto [x, y, z] = dispatch.workgroups;
  const auto& limit = gpu_.capabilities().workgroups;
  if (x > limit[0] || y > limit[1] || z > limit[2])
    fail(ErrorKind::kUnsupported, "{} needs {} x {} x {} workgroups, past the GPU's limit", dispatch.label, x,
         y, z);
  vk().CmdBindPipeline(list, VK_PIPELINE_BIND_POINT_COMPUTE, get(dispatch.kernel));
  vk().CmdPushConstants(list, layout_.get(), VK_SHADER_STAGE_COMPUTE_BIT, 0, kArgumentBytes,
                        arguments.data());
  vk().CmdDispatch(list, x, y, z);
}

VkPipeline Pipelines::get(const gpu::Kernel& kernel) {
  std::unique_lock lock(mutex_);
  const auto entry = entries_.try_emplace(kernel).first;
  changed_.wait(lock, [&] { return entry->second.done || !entry->second.started; });
  if (!entry->second.done) build(entry, lock);
  return entry->second.pipeline;
}

// After a failure the entry is as new, so whoever needs the kernel tries again and gets the error.
void Pipelines::build(Entries::iterator entry, std::unique_lock<std::mutex>& lock) {
  entry->second.started = true;
  lock.unlock();
  std::exception_ptr failure;
  VkPipeline pipeline = VK_NULL_HANDLE;
  try {
    pipeline = compile(entry->first);
  } catch (...) {
    failure = std::current_exception();
  }
  lock.lock();
  entry->second = {!failure, !failure, pipeline};
  changed_.notify_all();
  if (failure) std::rethrow_exception(failure);
}

void Pipelines::work() {
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, [&] { return closing_ || !queue_.empty(); }), !closing_) {
    const auto entry = queue_.front();
    queue_.pop_front();
    try {
      if (!entry->second.started) build(entry, lock);
    } catch (const std::exception& error) {
      log_debug("{}", error.what());
    }
  }
}

VkPipeline Pipelines::compile(const gpu::Kernel& kernel) const {
  const auto start = std::chrono::steady_clock::now();
  const Shader* shader = kernel.custom ? nullptr : &shaders_.at(kernel.name);
  const std::span<const uint32_t> code = shader ? shader->code : *kernel.custom;
  const Capabilities& device = gpu_.capabilities();
  std::vector<uint32_t> values = {uint32_t(device.subgroup)};
  std::vector<VkSpecializationMapEntry> places;
  if (shader) places.push_back({named(shader->constants, "SUBGROUP", kernel.name), 0, 4});
  std::string description;
  for (const auto& [name, value] : kernel.constants) {
    places.push_back({named(shader->constants, name, kernel.name), uint32_t(4 * values.size()), 4});
    values.push_back(value);
    if (value != 0 && is_verbose()) description += formatted(" {}={}", name, value);
  }
  const VkSpecializationInfo constants{uint32_t(places.size()), places.data(), 4 * values.size(),
                                       values.data()};

  Owned<VkShaderModule> module(gpu_.device(), vk().DestroyShaderModule);
  module.create(vk().CreateShaderModule,
                VkShaderModuleCreateInfo{VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, nullptr, 0,
                                         code.size_bytes(), code.data()},
                "compiling a kernel");
  VkComputePipelineCreateInfo info{.sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                                   .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                                             .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                                             .module = module.get(),
                                             .pName = "main",
                                             .pSpecializationInfo = &constants},
                                   .layout = layout_.get()};
  VkPipelineShaderStageRequiredSubgroupSizeCreateInfo size{
      VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO, nullptr,
      uint32_t(device.subgroup)};
  if (shader && device.pins_subgroup) {
    chain(info.stage, size);
    info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
  }
  VkPipeline pipeline = VK_NULL_HANDLE;
  check(vk().CreateComputePipelines(gpu_.device(), cache_.get(), 1, &info, nullptr, &pipeline),
        "compiling a kernel");
  log_debug("compiled {}{} in {:.3f} s", kernel.name, description,
            std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  return pipeline;
}

}  // namespace plancha::vulkan

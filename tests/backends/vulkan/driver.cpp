#include "backends/vulkan/driver.h"

#include <algorithm>
#include <cstring>
#include <thread>
#include <utility>

#include "backends/gpu/glsl/shader.h"

namespace plancha::test {
namespace {

using vulkan::Api;

Driver* active = nullptr;
Api real, inner;  // the driver itself, and the same with its objects kept and its calls noted

template <auto kFunction>
std::string_view name_of;

template <class Handle>
VkResult make_once(const std::string& key, Handle* handle, const auto& make) {
  static std::mutex mutex;
  static std::map<std::string, Handle> made;
  const std::lock_guard lock(mutex);
  const VkResult result = made[key] ? VK_SUCCESS : make(&made[key]);
  *handle = made[key];
  return result;
}

std::string bytes_of(const void* data, size_t size) { return {static_cast<const char*>(data), size}; }

void keep_objects(Api& api) {
  api.CreateDevice = [](auto physical, auto* info, auto*, VkDevice* device) {
    return make_once("", device, [&](auto* it) { return real.CreateDevice(physical, info, nullptr, it); });
  };
  api.CreatePipelineLayout = [](auto device, auto* info, auto*, VkPipelineLayout* layout) {
    return make_once("", layout,
                     [&](auto* it) { return real.CreatePipelineLayout(device, info, nullptr, it); });
  };
  api.CreateShaderModule = [](auto device, auto* info, auto*, VkShaderModule* module) {
    return make_once(std::to_string(uintptr_t(info->pCode)), module,
                     [&](auto* it) { return real.CreateShaderModule(device, info, nullptr, it); });
  };
  api.CreateComputePipelines = [](auto device, auto cache, uint32_t, auto* info, auto*,
                                  VkPipeline* pipeline) {
    const VkSpecializationInfo& constants = *info->stage.pSpecializationInfo;
    return make_once(
        std::to_string(uintptr_t(info->stage.module)) + bytes_of(constants.pData, constants.dataSize) +
            bytes_of(constants.pMapEntries, constants.mapEntryCount * sizeof(VkSpecializationMapEntry)),
        pipeline, [&](auto* it) { return real.CreateComputePipelines(device, cache, 1, info, nullptr, it); });
  };
  api.DestroyDevice = [](auto...) {};
  api.DestroyPipelineLayout = [](auto...) {};
  api.DestroyShaderModule = [](auto...) {};
  api.DestroyPipeline = [](auto...) {};
}

}  // namespace

template <class Act>
auto Driver::locked(const Act& act) {
  const std::lock_guard lock(active->mutex_);
  return act(active->record_);
}

template <auto kFunction, class Result, class... Arguments>
Result Driver::watched(Arguments... arguments) {
  const std::string_view name = name_of<kFunction>;
  if constexpr (std::is_same_v<Result, VkResult>) {
    if (const VkResult fault = active->fault_of(name)) return fault;
    locked([&](Record& it) { it.objects += name.starts_with("Create") || name == "AllocateMemory"; });
  } else if (name.starts_with("Destroy") || name == "FreeMemory") {
    const bool is_null = (int(arguments == Arguments()) + ...) > 1;  // the allocator always is
    locked([&](Record& it) { it.objects -= !is_null; });
  }
  return (inner.*kFunction)(arguments...);
}

Driver::Driver() {
  active = this;
  real = inner = real_;
  keep_objects(inner);
  inner.AllocateMemory = [](auto device, auto* info, auto... rest) {
    locked([bytes = int64_t(info->allocationSize)](Record& it) {
      it.allocated += bytes, it.largest_allocation = std::max(it.largest_allocation, bytes);
    });
    return real.AllocateMemory(device, info, rest...);
  };
  inner.CreatePipelineCache = [](auto device, auto* info, auto... rest) {
    locked([&](Record& it) { it.cached_pipeline_bytes = info->initialDataSize; });
    return real.CreatePipelineCache(device, info, rest...);
  };
  inner.CmdBindPipeline = [](auto list, auto point, VkPipeline pipeline) {
    locked([&](Record& it) { it.pipelines.insert(pipeline); });
    real.CmdBindPipeline(list, point, pipeline);
  };
  inner.CmdDispatch = [](auto list, uint32_t x, uint32_t y, uint32_t z) {
    locked([&](Record& it) { it.most_workgroups = std::max({it.most_workgroups, x, y, z}); });
    real.CmdDispatch(list, x, y, z);
  };
  inner.CmdPushConstants = [](auto list, auto layout, auto stages, uint32_t offset, uint32_t size,
                              const void* values) {
    static const uint32_t awaited =
        glsl::Shader(glsl::embedded_shaders().at("copy")).arguments.at("awaited").offset / 4;
    std::vector<uint32_t> words(size / 4);
    std::memcpy(words.data(), values, size);
    if (words[awaited] != 0 && active->fault_of("CmdPushConstants") != VK_SUCCESS) ++words[awaited];
    real.CmdPushConstants(list, layout, stages, offset, size, words.data());
  };
  inner.QueueSubmit = [](auto queue, uint32_t count, auto* submits, VkFence fence) {
    locked([&](Record& it) {
      ++it.unfenced;
      if (!fence) return;
      it.submissions.push_back(std::exchange(it.unfenced, 0));
      it.most_in_flight = std::max(it.most_in_flight, ++it.in_flight);
    });
    return real.QueueSubmit(queue, count, submits, fence);
  };
  inner.WaitForFences = [](auto... arguments) {
    std::this_thread::sleep_for(active->delay);
    locked([](Record& it) { --it.in_flight; });
    return real.WaitForFences(arguments...);
  };

  Api& api = vulkan::vk();
#define WATCH(name) name_of<&Api::name> = #name, api.name = watched<&Api::name>;
  PLANCHA_VULKAN_FUNCTIONS(WATCH)
  // Polling would make the count of calls a matter of timing.
  api.GetFenceStatus = [](VkDevice device, VkFence fence) {
    return vulkan::vk().WaitForFences(device, 1, &fence, VK_TRUE, UINT64_MAX);
  };
}

Driver::~Driver() { vulkan::vk() = real_; }

VkResult Driver::fault_of(std::string_view function) {
  const std::lock_guard lock(mutex_);
  const bool is_lost = result_ == VK_ERROR_DEVICE_LOST && successes_ < 0;
  if (is_lost && (function == "QueueSubmit" || function == "WaitForFences")) return result_;
  return function == failing_ && --successes_ < 0 ? result_ : VK_SUCCESS;
}

void Driver::fail(std::string function, int successes, VkResult result) {
  const std::lock_guard lock(mutex_);
  failing_ = std::move(function), successes_ = successes, result_ = result;
}

bool Driver::heal() {
  const std::lock_guard lock(mutex_);
  failing_.clear();
  return std::exchange(successes_, 0) < 0;
}

Driver::Record Driver::take() {
  return locked([](Record& it) { return std::exchange(it, {.objects = it.objects}); });
}

}  // namespace plancha::test

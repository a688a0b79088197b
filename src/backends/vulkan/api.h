#pragma once

#include <vulkan/vulkan_core.h>

#include <string>
#include <vector>

// The Vulkan loader, opened at run time so that Plancha also starts on machines that have none.
namespace plancha::vulkan {

// clang-format off
#define PLANCHA_VULKAN_FUNCTIONS(X) \
  X(EnumeratePhysicalDevices) X(EnumerateDeviceExtensionProperties) X(GetPhysicalDeviceProperties2) \
  X(GetPhysicalDeviceFeatures2) X(GetPhysicalDeviceMemoryProperties2) X(GetPhysicalDeviceQueueFamilyProperties) \
  X(CreateDevice) X(DestroyDevice) X(GetDeviceQueue) X(QueueSubmit) X(QueueWaitIdle) \
  X(CreateBuffer) X(DestroyBuffer) X(GetBufferMemoryRequirements) X(GetBufferDeviceAddress) \
  X(AllocateMemory) X(FreeMemory) X(BindBufferMemory) X(MapMemory) X(GetMemoryHostPointerPropertiesEXT) \
  X(CreateShaderModule) X(DestroyShaderModule) X(CreatePipelineLayout) X(DestroyPipelineLayout) \
  X(CreateComputePipelines) X(DestroyPipeline) X(CreatePipelineCache) X(DestroyPipelineCache) \
  X(GetPipelineCacheData) X(CreateCommandPool) X(DestroyCommandPool) X(AllocateCommandBuffers) \
  X(ResetCommandPool) X(BeginCommandBuffer) X(EndCommandBuffer) \
  X(CreateFence) X(DestroyFence) X(ResetFences) X(WaitForFences) X(GetFenceStatus) \
  X(CreateQueryPool) X(DestroyQueryPool) X(GetQueryPoolResults) X(CmdResetQueryPool) X(CmdWriteTimestamp) \
  X(CmdBindPipeline) X(CmdPushConstants) X(CmdDispatch) X(CmdPipelineBarrier) X(CmdCopyBuffer) X(CmdUpdateBuffer)
// clang-format on

struct Api {
  VkInstance instance = VK_NULL_HANDLE;  // null if Vulkan is not to be had
  std::string problem;                   // why not
  PFN_vkGetInstanceProcAddr GetInstanceProcAddr = nullptr;
#define PLANCHA_DECLARE(name) PFN_vk##name name = nullptr;
  PLANCHA_VULKAN_FUNCTIONS(PLANCHA_DECLARE)
#undef PLANCHA_DECLARE
};

/// One for the process. Tests replace its functions to stand in for other drivers and their faults.
Api& vk();

/// Throws an Error that says what was being done, unless `result` is a success.
void check(VkResult result, const char* action);

/// Vulkan's two calls, for the count and then the elements. `call` takes their two pointers.
template <class Element, class Call>
std::vector<Element> enumerate(const Call& call, const Element& blank = {}) {
  uint32_t count = 0;
  call(&count, static_cast<Element*>(nullptr));
  std::vector<Element> elements(count, blank);
  if (count != 0) call(&count, elements.data());
  elements.resize(count);
  return elements;
}

/// Puts `link` into the pNext chain of `head`.
template <class Head, class Link>
void chain(Head& head, Link& link) {
  link.pNext = const_cast<void*>(static_cast<const void*>(head.pNext));
  head.pNext = &link;
}

}  // namespace plancha::vulkan

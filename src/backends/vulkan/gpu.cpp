#include "backends/vulkan/gpu.h"

#include <algorithm>
#include <chrono>

#include "base/error.h"
#include "base/os.h"

namespace plancha::vulkan {
namespace {

// A family without graphics runs beside the desktop's drawing instead of holding it up.
uint32_t compute_family(VkPhysicalDevice physical) {
  const auto families = enumerate<VkQueueFamilyProperties>(
      [&](auto... into) { vk().GetPhysicalDeviceQueueFamilyProperties(physical, into...); });
  for (const VkQueueFlags unwanted : {VkQueueFlags(VK_QUEUE_GRAPHICS_BIT), VkQueueFlags(0)})
    for (uint32_t i = 0; i < families.size(); ++i)
      if ((families[i].queueFlags & VK_QUEUE_COMPUTE_BIT) && !(families[i].queueFlags & unwanted)) return i;
  fail(ErrorKind::kDevice, "the GPU has no compute queue");
}

// Device memory comes from the largest heap, never a small window that the host can see.
uint32_t memory_type(VkPhysicalDevice physical, uint32_t allowed, Buffer::Place place) {
  VkPhysicalDeviceMemoryProperties2 properties{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2};
  vk().GetPhysicalDeviceMemoryProperties2(physical, &properties);
  const VkPhysicalDeviceMemoryProperties& memory = properties.memoryProperties;
  const bool host = place == Buffer::Place::kHost;
  const VkMemoryPropertyFlags needed =
      host ? VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
           : VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
  const auto merit = [&](uint32_t type) {
    const VkMemoryPropertyFlags flags = memory.memoryTypes[type].propertyFlags;
    return std::tuple((allowed >> type & 1) && (flags & needed) == needed,
                      host && (flags & VK_MEMORY_PROPERTY_HOST_CACHED_BIT),
                      memory.memoryHeaps[memory.memoryTypes[type].heapIndex].size);
  };
  uint32_t best = 0;
  for (uint32_t type = 1; type < memory.memoryTypeCount; ++type)
    if (merit(type) > merit(best)) best = type;
  return best;
}

}  // namespace

Gpu::Gpu(Capabilities capabilities)
    : capabilities_(std::move(capabilities)), queue_family_(compute_family(capabilities_.physical)) {
  const float priority = 1;
  const VkDeviceQueueCreateInfo queue{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                      .queueFamilyIndex = queue_family_,
                                      .queueCount = 1,
                                      .pQueuePriorities = &priority};
  VkDeviceCreateInfo info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                          .queueCreateInfoCount = 1,
                          .pQueueCreateInfos = &queue,
                          .enabledExtensionCount = uint32_t(capabilities_.extensions.size()),
                          .ppEnabledExtensionNames = capabilities_.extensions.data()};
  VkPhysicalDeviceVulkan11Features v11{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES,
                                       .storageBuffer16BitAccess = VK_TRUE};
  VkPhysicalDeviceVulkan12Features v12{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
                                       .shaderFloat16 = capabilities_.has_float16,
                                       .bufferDeviceAddress = VK_TRUE,
                                       .vulkanMemoryModel = VK_TRUE};
  VkPhysicalDeviceSubgroupSizeControlFeatures sizes{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES, nullptr, VK_TRUE, VK_TRUE};
  VkPhysicalDeviceShaderIntegerDotProductFeatures dot{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES, nullptr, VK_TRUE};
  chain(info, v11);
  chain(info, v12);
  if (capabilities_.pins_subgroup) chain(info, sizes);
  if (capabilities_.has_dot) chain(info, dot);
#if PLANCHA_MATRIX_KERNELS
  VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR, nullptr, VK_TRUE};
  if (capabilities_.has_matrices) chain(info, matrices);
#endif
  check(vk().CreateDevice(capabilities_.physical, &info, nullptr, &device_), "opening the GPU");
  vk().GetDeviceQueue(device_, queue_family_, 0, &queue_);
}

Gpu::~Gpu() { vk().DestroyDevice(device_, nullptr); }

int64_t Gpu::free_memory() const {
  int64_t bytes = capabilities_.memory - allocated_;
  if (capabilities_.kind == DeviceKind::kSoftwareGpu) return std::min(bytes, available_memory());
  if (!capabilities_.has_budget) return bytes;
  VkPhysicalDeviceMemoryBudgetPropertiesEXT budget{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
  VkPhysicalDeviceMemoryProperties2 memory{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2, &budget};
  vk().GetPhysicalDeviceMemoryProperties2(capabilities_.physical, &memory);
  const uint32_t heap =
      memory.memoryProperties.memoryTypes[memory_type(capabilities_.physical, ~0U, Buffer::Place::kDevice)]
          .heapIndex;
  return std::clamp<int64_t>(int64_t(budget.heapBudget[heap] - budget.heapUsage[heap]), 0,
                             std::max<int64_t>(bytes, 0));
}

void Gpu::submit(std::span<const VkCommandBuffer> lists, VkFence fence) {
  const std::lock_guard lock(queue_mutex_);
  for (const VkCommandBuffer& list : lists) {
    const VkSubmitInfo info{
        .sType = VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &list};
    const VkResult result =
        vk().QueueSubmit(queue_, 1, &info, &list == &lists.back() ? fence : VK_NULL_HANDLE);
    if (result != VK_SUCCESS) vk().QueueWaitIdle(queue_);  // the caller frees the lists that did go
    check(result, "submitting work");
  }
}

void Gpu::drain() {
  const std::lock_guard lock(queue_mutex_);
  vk().QueueWaitIdle(queue_);
}

Buffer::Buffer(Gpu& gpu, int64_t bytes, Place place)
    : gpu_(gpu),
      memory_(gpu.device(), vk().FreeMemory),
      buffer_(gpu.device(), vk().DestroyBuffer),
      bytes_(bytes) {
  // Past its budget a driver may move memory to the host instead of failing, and run ten times slower.
  if (const int64_t free = place == Place::kDevice ? gpu.free_memory() : bytes; bytes > free)
    fail(ErrorKind::kOutOfMemory, "out of GPU memory: {} MiB more are needed and {} MiB are free",
         (bytes >> 20) + 1, free >> 20);
  if (bytes > gpu.capabilities().largest_allocation)
    fail(ErrorKind::kOutOfMemory, "a buffer of {} bytes is past the GPU's limit of {}", bytes,
         gpu.capabilities().largest_allocation);
  buffer_.create(vk().CreateBuffer,
                 VkBufferCreateInfo{
                     .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                     .size = VkDeviceSize(bytes),
                     .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT |
                              VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT},
                 "creating a buffer");
  VkMemoryRequirements needs{};
  vk().GetBufferMemoryRequirements(gpu.device(), handle(), &needs);
  const VkMemoryAllocateFlagsInfo flags{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO, nullptr,
                                        VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  memory_.create(vk().AllocateMemory,
                 VkMemoryAllocateInfo{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, needs.size,
                                      memory_type(gpu.capabilities().physical, needs.memoryTypeBits, place)},
                 "allocating a buffer");
  check(vk().BindBufferMemory(gpu.device(), handle(), memory_.get(), 0), "binding a buffer");
  const VkBufferDeviceAddressInfo info{VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, nullptr, handle()};
  address_ = vk().GetBufferDeviceAddress(gpu.device(), &info);
  if (place == Place::kHost)
    check(
        vk().MapMemory(gpu.device(), memory_.get(), 0, VK_WHOLE_SIZE, 0, reinterpret_cast<void**>(&mapped_)),
        "mapping a buffer");
  else
    gpu.allocated_ += bytes;
}

Buffer::~Buffer() {
  if (!mapped_) gpu_.allocated_ -= bytes_;
}

Fence::Fence(Gpu& gpu) : gpu_(gpu), fence_(gpu.device(), vk().DestroyFence) {
  fence_.create(vk().CreateFence, VkFenceCreateInfo{VK_STRUCTURE_TYPE_FENCE_CREATE_INFO}, "creating a fence");
}

void Fence::wait(double spin_seconds) {
  VkFence fence = handle();
  const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(spin_seconds);
  VkResult result = VK_NOT_READY;
  while (result == VK_NOT_READY && std::chrono::steady_clock::now() < end)
    result = vk().GetFenceStatus(gpu_.device(), fence);
  if (result == VK_NOT_READY) result = vk().WaitForFences(gpu_.device(), 1, &fence, VK_TRUE, UINT64_MAX);
  if (result != VK_SUCCESS) gpu_.drain();  // the caller frees what the work uses
  check(result, "waiting for work");
  check(vk().ResetFences(gpu_.device(), 1, &fence), "resetting a fence");
}

CommandLists::CommandLists(const Gpu& gpu) : device_(gpu.device()), pool_(device_, vk().DestroyCommandPool) {
  pool_.create(vk().CreateCommandPool,
               VkCommandPoolCreateInfo{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                       .queueFamilyIndex = gpu.queue_family()},
               "creating a command pool");
}

VkCommandBuffer CommandLists::begin() {
  if (!lists_.empty()) check(vk().EndCommandBuffer(lists_.back()), "recording commands");
  const VkCommandBufferAllocateInfo info{VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, nullptr, pool_.get(),
                                         VK_COMMAND_BUFFER_LEVEL_PRIMARY, 1};
  check(vk().AllocateCommandBuffers(device_, &info, &lists_.emplace_back()), "recording commands");
  return open_last();
}

VkCommandBuffer CommandLists::begin_again() {
  if (lists_.empty()) return begin();
  check(vk().ResetCommandPool(device_, pool_.get(), 0), "recording commands");
  return open_last();
}

VkCommandBuffer CommandLists::open_last() {
  const VkCommandBufferBeginInfo begin{VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
  check(vk().BeginCommandBuffer(lists_.back(), &begin), "recording commands");
  barrier();
  return lists_.back();
}

std::span<const VkCommandBuffer> CommandLists::finish() {
  check(vk().EndCommandBuffer(lists_.back()), "recording commands");
  return lists_;
}

void CommandLists::barrier(bool everything) {
  const VkPipelineStageFlags stages =
      VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | (everything ? VK_PIPELINE_STAGE_TRANSFER_BIT : 0);
  const VkAccessFlags writes = VK_ACCESS_SHADER_WRITE_BIT | (everything ? VK_ACCESS_TRANSFER_WRITE_BIT : 0);
  const VkMemoryBarrier memory{
      VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, writes,
      writes | VK_ACCESS_SHADER_READ_BIT | (everything ? VK_ACCESS_HOST_READ_BIT : 0)};
  vk().CmdPipelineBarrier(lists_.back(), stages, stages | (everything ? VK_PIPELINE_STAGE_HOST_BIT : 0), 0, 1,
                          &memory, 0, nullptr, 0, nullptr);
}

}  // namespace plancha::vulkan

#include "backends/vulkan/gpu.h"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <set>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/os.h"

namespace plancha::vulkan {
namespace {

// A family without graphics runs beside the desktop's drawing instead of holding it up. One that can only
// copy has hardware of its own, and runs beside the kernels.
std::array<uint32_t, 2> families_of(VkPhysicalDevice physical) {
  const auto families = enumerate<VkQueueFamilyProperties>(
      [&](auto... into) { vk().GetPhysicalDeviceQueueFamilyProperties(physical, into...); });
  const auto find = [&](VkQueueFlags wanted, VkQueueFlags unwanted) -> std::optional<uint32_t> {
    for (uint32_t i = 0; i < families.size(); ++i)
      if ((families[i].queueFlags & wanted) && !(families[i].queueFlags & unwanted)) return i;
    return std::nullopt;
  };
  const auto compute = find(VK_QUEUE_COMPUTE_BIT, VK_QUEUE_GRAPHICS_BIT).or_else([&] {
    return find(VK_QUEUE_COMPUTE_BIT, 0);
  });
  if (!compute) fail(ErrorKind::kDevice, "the GPU has no compute queue");
  constexpr VkQueueFlags kOthers = ~VkQueueFlags(VK_QUEUE_TRANSFER_BIT | VK_QUEUE_SPARSE_BINDING_BIT);
  return {*compute, find(VK_QUEUE_TRANSFER_BIT, kOthers).value_or(*compute)};
}

// The first of the allowed types with the greatest merit.
uint32_t best_type(const VkPhysicalDeviceMemoryProperties& memory, uint32_t allowed, const auto& merit) {
  const auto rank = [&](uint32_t type) {
    return std::pair(allowed >> type & 1, merit(memory.memoryTypes[type]));
  };
  uint32_t best = 0;
  for (uint32_t type = 1; type < memory.memoryTypeCount; ++type)
    if (rank(type) > rank(best)) best = type;
  return best;
}

uint32_t host_type(const VkPhysicalDeviceMemoryProperties& memory, uint32_t allowed) {
  constexpr VkMemoryPropertyFlags kNeeded =
      VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  return best_type(memory, allowed, [&](const VkMemoryType& type) {
    return std::tuple((type.propertyFlags & kNeeded) == kNeeded,
                      type.propertyFlags & VK_MEMORY_PROPERTY_HOST_CACHED_BIT,
                      memory.memoryHeaps[type.heapIndex].size);
  });
}

}  // namespace

Gpu::Gpu(Capabilities capabilities)
    : capabilities_(std::move(capabilities)), families_(families_of(capabilities_.physical)) {
  const float priority = 1;
  std::vector<VkDeviceQueueCreateInfo> queues;
  for (const uint32_t family : std::set(families_.begin(), families_.end()))
    queues.push_back({VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, nullptr, 0, family, 1, &priority});
  VkDeviceCreateInfo info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                          .queueCreateInfoCount = uint32_t(queues.size()),
                          .pQueueCreateInfos = queues.data(),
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
  for (size_t i = 0; i < queues_.size(); ++i) vk().GetDeviceQueue(device_, families_[i], 0, &queues_[i]);
}

Gpu::~Gpu() { vk().DestroyDevice(device_, nullptr); }

Gpu::ByHeap Gpu::room() const {
  const bool has_budget = capabilities_.has_budget && capabilities_.kind != DeviceKind::kSoftwareGpu;
  VkPhysicalDeviceMemoryBudgetPropertiesEXT budget{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
  const auto memory = memory_of(capabilities_.physical, has_budget ? &budget : nullptr);
  ByHeap room{};
  for (const uint32_t heap : capabilities_.heaps) {
    const int64_t rest = int64_t(memory.memoryHeaps[heap].size) - allocated_[heap];
    const int64_t allowed = has_budget ? int64_t(budget.heapBudget[heap] - budget.heapUsage[heap]) : rest;
    room[heap] = std::max<int64_t>(std::min(rest, allowed), 0);
  }
  return room;
}

int64_t Gpu::free_memory() const {
  const ByHeap heaps = room();
  int64_t bytes = capabilities_.memory;
  for (const auto& allocated : allocated_) bytes -= allocated;
  bytes = std::clamp<int64_t>(bytes, 0, std::accumulate(heaps.begin(), heaps.end(), int64_t(0)));
  return capabilities_.kind == DeviceKind::kSoftwareGpu ? std::min(bytes, available_memory()) : bytes;
}

void Gpu::submit(std::span<const VkCommandBuffer> lists, VkFence fence, Engine engine) {
  const std::lock_guard lock(queue_mutex_);
  VkQueue queue = queues_[int(engine)];
  for (const VkCommandBuffer& list : lists) {
    const VkSubmitInfo info{
        .sType = VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &list};
    const VkResult result =
        vk().QueueSubmit(queue, 1, &info, &list == &lists.back() ? fence : VK_NULL_HANDLE);
    if (result != VK_SUCCESS) vk().QueueWaitIdle(queue);  // the caller frees the lists that did go
    check(result, "submitting work");
  }
}

void Gpu::drain() {
  const std::lock_guard lock(queue_mutex_);
  for (VkQueue queue : queues_) vk().QueueWaitIdle(queue);
}

Buffer::Buffer(Gpu& gpu, int64_t bytes, Place place)
    : gpu_(gpu),
      memory_(gpu.device(), vk().FreeMemory),
      buffer_(gpu.device(), vk().DestroyBuffer),
      bytes_(bytes) {
  // Past its budget a driver may move memory to the host instead of failing, and run ten times slower.
  if (const int64_t free = place == Place::kHost ? bytes : gpu.free_memory(); bytes > free)
    fail(ErrorKind::kOutOfMemory, "out of GPU memory: {} MiB more are needed and {} MiB are free",
         (bytes >> 20) + 1, free >> 20);
  if (bytes > gpu.capabilities().largest_allocation)
    fail(ErrorKind::kOutOfMemory, "a buffer of {} bytes is past the GPU's limit of {}", bytes,
         gpu.capabilities().largest_allocation);
  const bool is_shared = place == Place::kArrivals && gpu.families_[0] != gpu.families_[1];
  buffer_.create(vk().CreateBuffer,
                 VkBufferCreateInfo{
                     .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                     .size = VkDeviceSize(bytes),
                     .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT |
                              VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT,
                     .sharingMode = is_shared ? VK_SHARING_MODE_CONCURRENT : VK_SHARING_MODE_EXCLUSIVE,
                     .queueFamilyIndexCount = is_shared ? 2U : 0U,
                     .pQueueFamilyIndices = gpu.families_.data()},
                 "creating a buffer");
  VkMemoryRequirements needs{};
  vk().GetBufferMemoryRequirements(gpu.device(), handle(), &needs);
  const VkPhysicalDeviceMemoryProperties memory = memory_of(gpu.capabilities().physical);
  // An integrated GPU fills its local heap first.
  const auto device_type = [&] {
    return best_type(memory, needs.memoryTypeBits, [&, room = gpu.room()](const VkMemoryType& it) {
      return std::tuple(room[it.heapIndex] >= bytes, it.propertyFlags & VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,
                        memory.memoryHeaps[it.heapIndex].size);
    });
  };
  const uint32_t type = place == Place::kHost ? host_type(memory, needs.memoryTypeBits) : device_type();
  heap_ = memory.memoryTypes[type].heapIndex;
  const VkMemoryAllocateFlagsInfo flags{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO, nullptr,
                                        VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  memory_.create(vk().AllocateMemory,
                 VkMemoryAllocateInfo{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, needs.size, type},
                 "allocating a buffer");
  check(vk().BindBufferMemory(gpu.device(), handle(), memory_.get(), 0), "binding a buffer");
  const VkBufferDeviceAddressInfo info{VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, nullptr, handle()};
  address_ = vk().GetBufferDeviceAddress(gpu.device(), &info);
  if (place == Place::kHost)
    check(
        vk().MapMemory(gpu.device(), memory_.get(), 0, VK_WHOLE_SIZE, 0, reinterpret_cast<void**>(&mapped_)),
        "mapping a buffer");
  else
    gpu.allocated_[heap_] += bytes;
}

Buffer::Buffer(Gpu& gpu, std::span<std::byte> memory)
    : gpu_(gpu),
      memory_(gpu.device(), vk().FreeMemory),
      buffer_(gpu.device(), vk().DestroyBuffer),
      bytes_(std::ssize(memory)),
      mapped_(memory.data()) {
  constexpr auto kHandle = VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT;
  const int64_t alignment = gpu.capabilities().import_alignment;
  if (alignment == 0) fail(ErrorKind::kUnsupported, "the driver lacks VK_EXT_external_memory_host");
  const auto size = VkDeviceSize(round_up(bytes_, alignment));
  const VkExternalMemoryBufferCreateInfo external{VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_BUFFER_CREATE_INFO,
                                                  nullptr, kHandle};
  buffer_.create(vk().CreateBuffer,
                 VkBufferCreateInfo{VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, &external, 0, size,
                                    VK_BUFFER_USAGE_TRANSFER_SRC_BIT},
                 "creating a buffer");
  VkMemoryRequirements needs{};
  vk().GetBufferMemoryRequirements(gpu.device(), handle(), &needs);
  VkMemoryHostPointerPropertiesEXT offered{VK_STRUCTURE_TYPE_MEMORY_HOST_POINTER_PROPERTIES_EXT};
  check(vk().GetMemoryHostPointerPropertiesEXT(gpu.device(), kHandle, mapped_, &offered), "pinning memory");
  const VkImportMemoryHostPointerInfoEXT source{VK_STRUCTURE_TYPE_IMPORT_MEMORY_HOST_POINTER_INFO_EXT,
                                                nullptr, kHandle, mapped_};
  const uint32_t type =
      host_type(memory_of(gpu.capabilities().physical), needs.memoryTypeBits & offered.memoryTypeBits);
  memory_.create(vk().AllocateMemory,
                 VkMemoryAllocateInfo{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &source, size, type},
                 "pinning memory");
  check(vk().BindBufferMemory(gpu.device(), handle(), memory_.get(), 0), "binding a buffer");
}

Buffer::~Buffer() {
  if (!mapped_) gpu_.allocated_[heap_] -= bytes_;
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

CommandLists::CommandLists(const Gpu& gpu, Engine engine)
    : device_(gpu.device()), engine_(engine), pool_(device_, vk().DestroyCommandPool) {
  pool_.create(vk().CreateCommandPool,
               VkCommandPoolCreateInfo{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                       .queueFamilyIndex = gpu.queue_family(engine)},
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
  if (engine_ == Engine::kCompute) barrier();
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

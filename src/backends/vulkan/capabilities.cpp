#include "backends/vulkan/capabilities.h"

#include <algorithm>
#include <bit>
#include <set>

#include "base/strings.h"

namespace plancha::vulkan {
namespace {

constexpr uint32_t kIntel = 0x8086;

// All that a driver says of a device. Its parts point at each other.
struct Report {
  explicit Report(VkPhysicalDevice physical);
  Report(const Report&) = delete;
  Report& operator=(const Report&) = delete;
  bool has(const char* extension) const { return extensions.contains(extension); }

  std::set<std::string> extensions;
  VkPhysicalDeviceProperties2 base{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
  VkPhysicalDeviceVulkan11Properties v11{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES};
  VkPhysicalDeviceVulkan12Properties v12{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES};
  VkPhysicalDeviceMaintenance4Properties buffers{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_4_PROPERTIES};
  VkPhysicalDeviceSubgroupSizeControlProperties sizes{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES};
  VkPhysicalDeviceShaderIntegerDotProductProperties dot{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_PROPERTIES};
  VkPhysicalDeviceShaderSMBuiltinsPropertiesNV nvidia{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV};
  VkPhysicalDeviceShaderCoreProperties2AMD amd{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_2_AMD};
  VkPhysicalDeviceExternalMemoryHostPropertiesEXT imports{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_MEMORY_HOST_PROPERTIES_EXT};
  VkPhysicalDeviceFeatures2 features{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2};
  VkPhysicalDeviceVulkan11Features features11{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES};
  VkPhysicalDeviceVulkan12Features features12{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  VkPhysicalDeviceSubgroupSizeControlFeatures size_features{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES};
};

Report::Report(VkPhysicalDevice physical) {
  vk().GetPhysicalDeviceProperties2(physical, &base);
  if (base.properties.apiVersion < VK_API_VERSION_1_2) return;
  for (const auto& it : enumerate<VkExtensionProperties>(
           [&](auto... into) { vk().EnumerateDeviceExtensionProperties(physical, nullptr, into...); }))
    extensions.insert(it.extensionName);
  chain(base, v11);
  chain(base, v12);
  chain(features, features11);
  chain(features, features12);
  if (has(VK_KHR_MAINTENANCE_4_EXTENSION_NAME)) chain(base, buffers);
  if (has(VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME)) chain(base, sizes), chain(features, size_features);
  if (has(VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME)) chain(base, dot);
  if (has(VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME)) chain(base, nvidia);
  if (has(VK_AMD_SHADER_CORE_PROPERTIES_2_EXTENSION_NAME)) chain(base, amd);
  if (has(VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME)) chain(base, imports);
  vk().GetPhysicalDeviceProperties2(physical, &base);
  vk().GetPhysicalDeviceFeatures2(physical, &features);
}

Quirks quirks_of(const Report& report) {
  const VkDriverId driver = report.v12.driverID;
  const bool by_amd = driver == VK_DRIVER_ID_AMD_PROPRIETARY || driver == VK_DRIVER_ID_AMD_OPEN_SOURCE;
  const bool before_rdna3 = !report.dot.integerDotProduct4x8BitPackedMixedSignednessAccelerated;
  const bool before_xe2 = report.base.properties.vendorID == kIntel && report.sizes.minSubgroupSize < 16;
  return {.slow_matrices = (by_amd && before_rdna3) || before_xe2,
          .small_buffers = by_amd,
          .second_choice = by_amd || driver == VK_DRIVER_ID_MESA_DOZEN,
          .known_fragments = driver == VK_DRIVER_ID_NVIDIA_PROPRIETARY,
          .orderly =
              driver == VK_DRIVER_ID_NVIDIA_PROPRIETARY && report.base.properties.driverVersion >> 22 >= 580};
}

std::string missing_from(const Report& report) {
  constexpr VkSubgroupFeatureFlags kOperations =
      VK_SUBGROUP_FEATURE_BASIC_BIT | VK_SUBGROUP_FEATURE_VOTE_BIT | VK_SUBGROUP_FEATURE_ARITHMETIC_BIT |
      VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
  if (report.base.properties.apiVersion < VK_API_VERSION_1_2) return "Vulkan 1.2";
  if (!report.features12.bufferDeviceAddress) return "buffer device addresses";
  if (!report.features12.vulkanMemoryModel) return "the Vulkan memory model";
  if (!report.features11.storageBuffer16BitAccess) return "16-bit storage";
  if ((report.v11.subgroupSupportedOperations & kOperations) != kOperations || report.v11.subgroupSize < 4)
    return "subgroup arithmetic";
  return "";
}

// The shapes of f16 products with float32 sums.
std::set<std::array<int, 3>> matrix_shapes([[maybe_unused]] VkPhysicalDevice physical,
                                           [[maybe_unused]] const Report& report) {
  std::set<std::array<int, 3>> shapes;
#if PLANCHA_MATRIX_KERNELS
  if (!report.has(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME)) return shapes;
  const auto list = reinterpret_cast<PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR>(
      vk().GetInstanceProcAddr(vk().instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"));
  for (const auto& it :
       enumerate<VkCooperativeMatrixPropertiesKHR>([&](auto... into) { list(physical, into...); },
                                                   {VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR})) {
    const auto fits = [](uint32_t size) { return size == 8 || size == 16; };
    if (it.scope == VK_SCOPE_SUBGROUP_KHR && it.AType == VK_COMPONENT_TYPE_FLOAT16_KHR &&
        it.BType == it.AType && it.CType == VK_COMPONENT_TYPE_FLOAT32_KHR && it.ResultType == it.CType &&
        fits(it.MSize) && fits(it.NSize) && fits(it.KSize))
      shapes.insert({int(it.MSize), int(it.NSize), int(it.KSize)});
  }
#endif
  return shapes;
}

// A card's memory is its largest local heap: the others are the host's, or a small window that the host can
// see. An integrated GPU's are all the same chips. AMD's drivers call only a part of those local: what the
// firmware has set aside, or under RADV two thirds.
std::vector<uint32_t> heaps_of(const VkPhysicalDeviceMemoryProperties& memory, DeviceKind kind) {
  const bool shares = kind == DeviceKind::kIntegratedGpu;
  std::set<uint32_t> heaps;
  for (const VkMemoryType& type : std::span(memory.memoryTypes, memory.memoryTypeCount))
    if (!(type.propertyFlags &
          (VK_MEMORY_PROPERTY_PROTECTED_BIT | VK_MEMORY_PROPERTY_LAZILY_ALLOCATED_BIT)) &&
        (shares || type.propertyFlags & VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT))
      heaps.insert(type.heapIndex);
  if (shares || heaps.empty()) return {heaps.begin(), heaps.end()};
  return {std::ranges::max(heaps, {}, [&](uint32_t heap) { return memory.memoryHeaps[heap].size; })};
}

void read_limits(const Report& report, const Settings& settings, Capabilities& device) {
  const VkPhysicalDeviceLimits& limits = report.base.properties.limits;
  const auto lowered = [&](std::string_view name, uint64_t reported) {
    return std::min(reported, settings.get(name, reported));
  };
  device.pins_subgroup = settings.get("subgroup_control", true) && report.size_features.subgroupSizeControl &&
                         report.size_features.computeFullSubgroups &&
                         (report.sizes.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT);
  device.subgroup =
      int(device.pins_subgroup ? std::clamp(32U, report.sizes.minSubgroupSize, report.sizes.maxSubgroupSize)
                               : report.v11.subgroupSize);
  uint32_t threads =
      std::min({limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0], 1024U});
  if (device.pins_subgroup)
    threads = std::min(threads, report.sizes.maxComputeWorkgroupSubgroups * device.subgroup);
  device.threads = int(std::bit_floor(lowered("threads", threads)));
  device.shared_bytes = int(lowered("shared_bytes", limits.maxComputeSharedMemorySize));
  for (int axis = 0; axis < 3; ++axis)
    device.workgroups[axis] =
        int(lowered("workgroups", std::min(limits.maxComputeWorkGroupCount[axis], 1U << 30)));
  const int guess = device.kind == DeviceKind::kDiscreteGpu     ? 32
                    : device.kind == DeviceKind::kIntegratedGpu ? 12
                                                                : 4;
  const int reported = int(report.nvidia.shaderSMCount + report.amd.activeComputeUnitCount);
  device.cores = settings.get("cores", reported ? reported : guess);
  device.timestamp_seconds = limits.timestampPeriod * 1e-9;

  // Kernels reach a matrix's planes with 32-bit offsets.
  uint64_t largest = std::min<uint64_t>(report.v11.maxMemoryAllocationSize,
                                        device.quirks.small_buffers ? 1U << 30 : 2000U << 20);
  if (report.buffers.maxBufferSize) largest = std::min(largest, report.buffers.maxBufferSize);
  device.largest_allocation = int64_t(lowered("allocation_bytes", largest));
  device.import_alignment = int64_t(report.imports.minImportedHostPointerAlignment);

  const VkPhysicalDeviceMemoryProperties memory = memory_of(device.physical);
  device.heaps = heaps_of(memory, device.kind);
  uint64_t bytes = 0;
  for (const uint32_t heap : device.heaps) bytes += memory.memoryHeaps[heap].size;
  device.memory = int64_t(lowered("memory_bytes", bytes));
}

void choose_tiers(const Report& report, const Settings& settings, Capabilities& device) {
  const auto shapes = matrix_shapes(device.physical, report);
  device.has_budget = report.has(VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
  const bool is_software = report.base.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
  device.has_float16 = settings.get("float16", true) && report.features12.shaderFloat16;
  device.has_dot = settings.get("dot", true) &&
                   report.has(VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME) &&
                   (report.dot.integerDotProduct4x8BitPackedSignedAccelerated || is_software);
  device.has_mixed_dot = settings.get("mixed_dot", true) &&
                         (report.dot.integerDotProduct4x8BitPackedMixedSignednessAccelerated || is_software);
  // The smallest tile takes four subgroups, which load its weights as teams of 32 threads.
  const bool fits_a_tile = device.subgroup >= 8 && device.subgroup <= std::min(device.threads / 4, 64);
  device.has_matrices = settings.get("matrices", true) && !shapes.empty() && !device.quirks.slow_matrices &&
                        device.has_float16 && device.pins_subgroup && fits_a_tile;
  device.emulates_fragments =
      settings.get("emulate_fragments", false) && device.subgroup <= 32 && device.has_float16;
  if (device.has_matrices) device.matrix_shape = *shapes.rbegin();

  device.tiers = {Tier::kPortable};
  if (device.has_dot) device.tiers.push_back(Tier::kInt8);
  if (device.has_matrices) device.tiers.push_back(Tier::kMatrix);
  if (device.emulates_fragments || (device.has_matrices && device.quirks.known_fragments &&
                                    device.subgroup == 32 && shapes.contains({16, 8, 16})))
    device.tiers.push_back(Tier::kFragments);

  if (device.has_budget) device.extensions.push_back(VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
  if (device.import_alignment != 0) device.extensions.push_back(VK_EXT_EXTERNAL_MEMORY_HOST_EXTENSION_NAME);
  if (device.has_dot) device.extensions.push_back(VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME);
  if (device.has_matrices) device.extensions.push_back("VK_KHR_cooperative_matrix");
  if (device.pins_subgroup) device.extensions.push_back(VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME);
  if (report.has("VK_KHR_portability_subset")) device.extensions.push_back("VK_KHR_portability_subset");
}

DeviceKind kind_of(VkPhysicalDeviceType type) {
  if (type == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU) return DeviceKind::kDiscreteGpu;
  return type == VK_PHYSICAL_DEVICE_TYPE_CPU ? DeviceKind::kSoftwareGpu : DeviceKind::kIntegratedGpu;
}

}  // namespace

std::vector<Capabilities> find_devices(const Settings& settings) {
  std::vector<Capabilities> devices;
  if (!vk().instance) return devices;
  std::map<std::string, size_t> by_uuid;
  for (VkPhysicalDevice physical : enumerate<VkPhysicalDevice>(
           [](auto... into) { vk().EnumeratePhysicalDevices(vk().instance, into...); })) {
    if (!physical) continue;  // the listing failed
    const Report report(physical);
    const VkPhysicalDeviceProperties& properties = report.base.properties;
    Capabilities device{
        {.identity = formatted("{:x}-{:x}-{:x}-{}", properties.vendorID, properties.deviceID,
                               properties.driverVersion, join(properties.pipelineCacheUUID, "", "{:02x}")),
         .kind = settings.get("kind", kind_of(properties.deviceType)),
         .quirks = quirks_of(report)},
        physical,
        properties.deviceName,
        formatted("{} {}", report.v12.driverName, report.v12.driverInfo),
        missing_from(report)};
    if (device.missing.empty()) read_limits(report, settings, device), choose_tiers(report, settings, device);

    const auto [known, is_new] = by_uuid.emplace(join(report.v11.deviceUUID, "", "{:02x}"), devices.size());
    const auto drawbacks = [](const Capabilities& it) {
      return std::pair(!it.missing.empty(), it.quirks.second_choice);
    };
    if (is_new || devices[known->second].driver == device.driver || device.kind == DeviceKind::kSoftwareGpu)
      devices.push_back(std::move(device));
    else if (drawbacks(device) < drawbacks(devices[known->second]))
      devices[known->second] = std::move(device);
  }
  return devices;
}

VkPhysicalDeviceMemoryProperties memory_of(VkPhysicalDevice physical, void* chained) {
  VkPhysicalDeviceMemoryProperties2 memory{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2, chained};
  vk().GetPhysicalDeviceMemoryProperties2(physical, &memory);
  return memory.memoryProperties;
}

std::string details_of(const Capabilities& device) {
  std::string text =
      formatted("{}; cores={} subgroup={} threads={} shared_bytes={} workgroups={} allocation_bytes={}",
                device.identity, device.cores, device.subgroup, device.threads, device.shared_bytes,
                join(device.workgroups, "x"), device.largest_allocation);
  if (device.has_matrices) text += formatted(" matrices={}", join(device.matrix_shape, "x"));
  const Quirks& quirks = device.quirks;
  for (const auto& [name, holds] : {std::pair("subgroup_control", device.pins_subgroup),
                                    {"float16", device.has_float16},
                                    {"dot", device.has_dot},
                                    {"mixed_dot", device.has_mixed_dot},
                                    {"budget", device.has_budget},
                                    {"host_import", device.import_alignment != 0},
                                    {"slow_matrices", quirks.slow_matrices},
                                    {"small_buffers", quirks.small_buffers},
                                    {"known_fragments", quirks.known_fragments},
                                    {"orderly", quirks.orderly}})
    if (holds) text += formatted(" {}", name);
  return text;
}

DeviceDescription describe(const Capabilities& device, int index, Tier tier) {
  DeviceDescription description{formatted("vulkan:{}", index), device.name, device.kind, device.driver};
  for (const Tier offered : device.tiers)
    if (offered <= tier) description.tiers.emplace_back(name_of(offered));
  description.memory = device.memory;
  description.step_rows = step_rows(device, tier);
  description.details = details_of(device);
  return description;
}

}  // namespace plancha::vulkan

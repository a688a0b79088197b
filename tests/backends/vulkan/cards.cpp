#include "backends/vulkan/cards.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <iomanip>
#include <sstream>

#include "base/os.h"

namespace plancha::test {
namespace {

using vulkan::vk;

std::vector<Card> listed;

const Card& card_of(VkPhysicalDevice physical) { return *reinterpret_cast<const Card*>(physical); }

template <class Result, class... Arguments>
Result do_nothing(Arguments...) {
  return Result();
}

template <class Element>
VkResult hand_over(const std::vector<Element>& all, uint32_t* count, Element* into) {
  *count = uint32_t(all.size());
  if (into) std::ranges::copy(all, into);
  return VK_SUCCESS;
}

// The link of this type in a chain; a spare one if the caller did not ask for it.
template <class Link>
Link& link(void* head, VkStructureType type) {
  static Link spare;
  auto* it = static_cast<VkBaseOutStructure*>(head);
  while (it && it->sType != type) it = it->pNext;
  return it ? *reinterpret_cast<Link*>(it) : spare;
}
#define LINK(head, name, type) link<VkPhysicalDevice##name>(head, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##type)

VkResult extensions(VkPhysicalDevice physical, const char*, uint32_t* count, VkExtensionProperties* into) {
  const Card& card = card_of(physical);
  std::vector<VkExtensionProperties> all = {{VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME},
                                            {VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME},
                                            {VK_AMD_SHADER_CORE_PROPERTIES_2_EXTENSION_NAME}};
  if (card.matrices[0] != 0) all.push_back({"VK_KHR_cooperative_matrix"});
  if (card.budget) all.push_back({VK_EXT_MEMORY_BUDGET_EXTENSION_NAME});
  return hand_over(all, count, into);
}

void properties(VkPhysicalDevice physical, VkPhysicalDeviceProperties2* out) {
  const Card& card = card_of(physical);
  out->properties = {card.version, card.driver_version, card.vendor};
  out->properties.deviceType =
      std::array{VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU, VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU,
                 VK_PHYSICAL_DEVICE_TYPE_CPU}[card.kind];
  card.name.copy(out->properties.deviceName, card.name.size());
  VkPhysicalDeviceLimits& limits = out->properties.limits;
  limits.maxComputeSharedMemorySize = card.shared_bytes;
  limits.maxComputeWorkGroupInvocations = limits.maxComputeWorkGroupSize[0] = card.threads;
  std::ranges::fill(limits.maxComputeWorkGroupCount, card.workgroups);

  auto& v11 = LINK(out, Vulkan11Properties, VULKAN_1_1_PROPERTIES);
  v11.deviceUUID[0] = card.uuid != 0 ? card.uuid : uint8_t(100 + (&card - listed.data()));
  v11.subgroupSize = card.subgroup;
  v11.subgroupSupportedOperations = ~0U;
  v11.maxMemoryAllocationSize = VkDeviceSize(card.allocation_mib) << 20;
  auto& v12 = LINK(out, Vulkan12Properties, VULKAN_1_2_PROPERTIES);
  v12.driverID = VkDriverId(card.driver);
  v12.driverName[0] = char('A' + card.driver);
  auto& sizes = LINK(out, SubgroupSizeControlProperties, SUBGROUP_SIZE_CONTROL_PROPERTIES);
  sizes.minSubgroupSize = card.least_subgroup;
  sizes.maxSubgroupSize = card.most_subgroup;
  sizes.maxComputeWorkgroupSubgroups = card.subgroups;
  sizes.requiredSubgroupSizeStages = card.pins != 0 ? VK_SHADER_STAGE_COMPUTE_BIT : 0;
  auto& dot = LINK(out, ShaderIntegerDotProductProperties, SHADER_INTEGER_DOT_PRODUCT_PROPERTIES);
  dot.integerDotProduct4x8BitPackedSignedAccelerated = card.dot;
  dot.integerDotProduct4x8BitPackedMixedSignednessAccelerated = card.mixed_dot;
  LINK(out, ShaderCoreProperties2AMD, SHADER_CORE_PROPERTIES_2_AMD).activeComputeUnitCount = card.cores;
}

void features(VkPhysicalDevice physical, VkPhysicalDeviceFeatures2* out) {
  LINK(out, Vulkan11Features, VULKAN_1_1_FEATURES).storageBuffer16BitAccess = VK_TRUE;
  auto& v12 = LINK(out, Vulkan12Features, VULKAN_1_2_FEATURES);
  v12.bufferDeviceAddress = VK_TRUE;
  v12.vulkanMemoryModel = card_of(physical).memory_model;
  v12.shaderFloat16 = card_of(physical).float16;
  auto& sizes = LINK(out, SubgroupSizeControlFeatures, SUBGROUP_SIZE_CONTROL_FEATURES);
  sizes.subgroupSizeControl = sizes.computeFullSubgroups = VK_TRUE;
}

void memory(VkPhysicalDevice physical, VkPhysicalDeviceMemoryProperties2* out) {
  const Card& card = card_of(physical);
  hand_over(card.heaps, &out->memoryProperties.memoryHeapCount, out->memoryProperties.memoryHeaps);
  hand_over(card.types, &out->memoryProperties.memoryTypeCount, out->memoryProperties.memoryTypes);
  LINK(out, MemoryBudgetPropertiesEXT, MEMORY_BUDGET_PROPERTIES_EXT).heapBudget[0] = card.budget.value_or(0);
}

#if PLANCHA_MATRIX_KERNELS
VkResult matrices(VkPhysicalDevice physical, uint32_t* count, VkCooperativeMatrixPropertiesKHR* into) {
  const auto [m, n, k] = card_of(physical).matrices;
  const auto half = VK_COMPONENT_TYPE_FLOAT16_KHR, whole = VK_COMPONENT_TYPE_FLOAT32_KHR;
  return hand_over({{VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR, nullptr, m, n, k, half, half, whole,
                     whole, VK_FALSE, VK_SCOPE_SUBGROUP_KHR}},
                   count, into);
}
#endif

}  // namespace

std::vector<Card> profiles() {
  std::vector<Card> cards;
  std::ifstream file(PROFILES);
  for (std::string text; std::getline(file, text);) {
    if (text.starts_with('#')) continue;
    Card& it = cards.emplace_back();
    std::istringstream line(text);
    char by = 0;
    line >> std::setbase(0) >> it.name >> it.kind >> it.vendor >> std::dec >> it.driver >> it.subgroup >>
        it.least_subgroup >> it.most_subgroup >> it.pins >> it.subgroups >> it.threads >> it.shared_bytes >>
        it.workgroups >> it.allocation_mib >> it.float16 >> it.dot >> it.mixed_dot >> it.matrices[0] >> by >>
        it.matrices[1] >> by >> it.matrices[2] >> it.cores >> it.tier;
  }
  return cards;
}

Card profile(std::string_view name) {
  const std::vector<Card> all = profiles();
  return all.at(std::ranges::find(all, name, &Card::name) - all.begin());
}

PretendedCards::PretendedCards(std::vector<Card> cards) {
  listed = std::move(cards);
  vulkan::Api& api = vk();
#define SILENCE(name) api.name = do_nothing;
  PLANCHA_VULKAN_FUNCTIONS(SILENCE)
  api.instance = reinterpret_cast<VkInstance>(this);
  api.EnumeratePhysicalDevices = [](VkInstance, uint32_t* count, VkPhysicalDevice* into) {
    *count = uint32_t(listed.size());
    for (uint32_t i = 0; into && i < *count; ++i) into[i] = reinterpret_cast<VkPhysicalDevice>(&listed[i]);
    return VK_SUCCESS;
  };
  api.GetPhysicalDeviceQueueFamilyProperties = [](VkPhysicalDevice, uint32_t* count,
                                                  VkQueueFamilyProperties* into) {
    hand_over({{VK_QUEUE_COMPUTE_BIT, 1}}, count, into);
  };
  api.GetBufferMemoryRequirements = [](VkDevice, VkBuffer, VkMemoryRequirements* needs) {
    needs->memoryTypeBits = ~0U;
  };
  api.EnumerateDeviceExtensionProperties = extensions;
  api.GetPhysicalDeviceProperties2 = properties;
  api.GetPhysicalDeviceFeatures2 = features;
  api.GetPhysicalDeviceMemoryProperties2 = memory;
#if PLANCHA_MATRIX_KERNELS
  api.GetInstanceProcAddr = [](VkInstance, const char*) {
    return reinterpret_cast<PFN_vkVoidFunction>(matrices);
  };
#endif
}

PretendedCards::~PretendedCards() { vk() = real_; }

Variable::Variable(const char* name, const std::string& value) : name_(name), before_(environment(name)) {
  setenv(name, value.c_str(), 1);
}

Variable::~Variable() { before_ ? setenv(name_, before_->c_str(), 1) : unsetenv(name_); }

}  // namespace plancha::test

#pragma once

#include <array>
#include <optional>

#include "backends/vulkan/api.h"

namespace plancha::test {

/// What a driver reports of a GPU. The first fields are the columns of profiles.txt.
struct Card {
  std::string name;
  uint32_t kind, vendor, driver, subgroup, least_subgroup, most_subgroup, pins, subgroups, threads,
      shared_bytes, workgroups, allocation_mib, float16, dot, mixed_dot;
  std::array<uint32_t, 3> matrices;
  uint32_t cores;
  std::string tier;

  uint8_t uuid = 0;  // 0 for one of its own
  uint32_t version = VK_API_VERSION_1_3, driver_version = 0;
  bool memory_model = true;
  std::vector<VkMemoryHeap> heaps = {{8ULL << 30, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT}};
  std::vector<VkMemoryType> types = {{VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0}};
  std::optional<VkDeviceSize> budget;
};

std::vector<Card> profiles();
Card profile(std::string_view name);

/// While it exists, Vulkan lists these cards and every other call does nothing. It needs no driver.
class PretendedCards {
 public:
  explicit PretendedCards(std::vector<Card> cards);
  ~PretendedCards();
  PretendedCards(const PretendedCards&) = delete;
  PretendedCards& operator=(const PretendedCards&) = delete;

 private:
  vulkan::Api real_ = vulkan::vk();
};

/// Sets an environment variable for as long as it exists.
class Variable {
 public:
  Variable(const char* name, const std::string& value);
  ~Variable();
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;

 private:
  const char* name_;
  std::optional<std::string> before_;
};

}  // namespace plancha::test

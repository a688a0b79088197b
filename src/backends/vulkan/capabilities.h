#pragma once

#include "backends/gpu/glsl/limits.h"
#include "backends/gpu/glsl/settings.h"
#include "backends/vulkan/api.h"

namespace plancha::vulkan {

using glsl::Quirks, glsl::Settings, glsl::Tier;

/// From PLANCHA_VULKAN.
inline Settings environment_settings() { return Settings::from_environment("PLANCHA_VULKAN"); }

/// A physical device, as far as it matters here, within any limits forced by the settings.
struct Capabilities : glsl::Limits {
  VkPhysicalDevice physical = VK_NULL_HANDLE;
  std::string name, driver;
  std::string missing;  // what it lacks to run the portable tier, if anything
  std::vector<Tier> tiers;
  std::vector<const char*> extensions;  // to enable
  bool pins_subgroup = false, has_budget = false, has_float16 = false, has_matrices = false;
  std::vector<uint32_t> heaps;  // that make up its memory
  int64_t memory = 0, largest_allocation = 0;
  int64_t import_alignment = 0;  // of host memory that it can pin; 0 if it cannot
  double timestamp_seconds = 0;
};

/// In the loader's order, without the lesser of two drivers for one GPU.
std::vector<Capabilities> find_devices(const Settings& settings);

VkPhysicalDeviceMemoryProperties memory_of(VkPhysicalDevice physical, void* chained = nullptr);

/// One line for a bug report.
std::string details_of(const Capabilities& device);

DeviceDescription describe(const Capabilities& device, int index, Tier tier);

}  // namespace plancha::vulkan

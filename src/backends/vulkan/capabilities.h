#pragma once

#include <array>

#include "backends/device.h"
#include "backends/vulkan/api.h"
#include "backends/vulkan/settings.h"

namespace plancha::vulkan {

/// Sets of kernels, each adding to the ones before.
enum class Tier {
  kPortable,
  kInt8,       // 8-bit dot products
  kMatrix,     // cooperative matrices of any size, through shared memory
  kFragments,  // cooperative matrices filled in registers
};
std::string_view name_of(Tier tier);

/// What is known of a driver beyond what it reports.
struct Quirks {
  bool slow_matrices = false;    // offered, but no faster than plain arithmetic
  bool small_buffers = false;    // fails near 2 GiB, whatever limit it reports
  bool second_choice = false;    // another driver for the same GPU is better
  bool known_fragments = false;  // lays out 16 x 8 x 16 matrices as kernels/fragments.glsl says
  bool orderly = false;  // tested to start dispatches in order and keep them running, as overlap needs
};

/// A physical device, as far as it matters here, within any limits forced by the settings.
struct Capabilities {
  VkPhysicalDevice physical = VK_NULL_HANDLE;
  std::string name, driver;
  std::string identity;  // of the GPU and its driver's version, for naming cache files
  std::string missing;   // what it lacks to run the portable tier, if anything
  DeviceKind kind = DeviceKind::kSoftwareGpu;
  Quirks quirks;
  std::vector<Tier> tiers;
  std::vector<const char*> extensions;  // to enable
  bool pins_subgroup = false, has_budget = false, has_float16 = false, has_dot = false, has_matrices = false;
  bool has_mixed_dot = false, emulates_fragments = false;

  int cores = 0, subgroup = 0, threads = 0, shared_bytes = 0;
  std::array<int, 3> workgroups{};
  std::array<int, 3> matrix_shape{};  // M, N, K
  int64_t memory = 0, largest_allocation = 0;
  double timestamp_seconds = 0;
};

/// In the loader's order, without the lesser of two drivers for one GPU.
std::vector<Capabilities> find_devices(const Settings& settings);

int step_rows(const Capabilities& device, Tier tier);

/// One line for a bug report.
std::string details_of(const Capabilities& device);

DeviceDescription describe(const Capabilities& device, int index, Tier tier);

}  // namespace plancha::vulkan

#include "backends/devices.h"

#include <algorithm>
#include <charconv>

#include "backends/cpu/cpu.h"
#include "backends/self_check.h"
#include "backends/vulkan/vulkan.h"
#include "base/error.h"
#include "base/os.h"

namespace plancha {
namespace {

constexpr std::string_view kNumbered = "vulkan:";

int index_in(const vulkan::Survey& survey, std::string_view number, std::string_view asked) {
  size_t index = 0;
  const auto [end, error] = std::from_chars(number.data(), number.data() + number.size(), index);
  if (error != std::errc() || end != number.data() + number.size() || index >= survey.devices.size()) {
    const size_t count = survey.devices.size();
    fail(ErrorKind::kNotFound, "no device {}: {}", asked,
         count == 0 ? survey.problem : fmt::format("Vulkan's devices are numbered 0 to {}", count - 1));
  }
  return int(index);
}

// The one that the environment names, else the best kind with the most memory. If none, `survey` says why.
std::optional<int> preferred(vulkan::Survey& survey) {
  if (const auto named = environment("VK_GPU_INDEX"))
    return index_in(survey, *named, "VK_GPU_INDEX=" + *named);
  const auto best = std::min_element(survey.devices.begin(), survey.devices.end(), [](auto& a, auto& b) {
    return std::pair(a.kind, -a.memory) < std::pair(b.kind, -b.memory);
  });
  if (best == survey.devices.end()) return std::nullopt;
  if (best->kind != DeviceKind::kSoftwareGpu || environment("ALLOW_CPU_VULKAN") == "1")
    return int(best - survey.devices.begin());
  if (survey.problem.empty()) survey.problem = "Vulkan has only a software driver";
  return std::nullopt;
}

}  // namespace

std::vector<DeviceDescription> list_devices() {
  std::vector<DeviceDescription> devices = vulkan::survey().devices;
  devices.push_back(cpu::describe());
  return devices;
}

std::vector<CheckResult> check_device(const DeviceDescription& device) {
  if (device.id.starts_with(kNumbered))
    return vulkan::check_tiers(std::stoi(device.id.substr(kNumbered.size())), self_check);
  std::vector<CheckResult> results;
  for (const std::string& tier : device.tiers)
    results.push_back({tier, self_check(*open_device(device.id, {.tier = tier}).device)});
  return results;
}

OpenedDevice open_device(std::string_view name, const DeviceOptions& options) {
  if (name == "cpu") return {cpu::open(options)};
  if (name.starts_with(kNumbered))
    return {
        vulkan::open(index_in(vulkan::survey(), name.substr(kNumbered.size()), name), options, self_check)};
  if (name == "cuda" || name.starts_with("cuda:"))
    fail(ErrorKind::kNotFound, "no device {}: Plancha reaches NVIDIA's GPUs through vulkan", name);
  if (name != "auto" && name != "vulkan")
    fail(ErrorKind::kNotFound, "no device '{}': name auto, cpu, vulkan or vulkan:N", name);

  vulkan::Survey survey = vulkan::survey();
  try {
    if (const auto index = preferred(survey)) return {vulkan::open(*index, options, self_check)};
  } catch (const Error& error) {
    if (name != "auto" || (error.kind() != ErrorKind::kDevice && error.kind() != ErrorKind::kOutOfMemory))
      throw;
    survey.problem = error.what();
  }
  if (name == "vulkan") fail(ErrorKind::kNotFound, "no device vulkan: {}", survey.problem);
  return {cpu::open(options), survey.problem};
}

}  // namespace plancha

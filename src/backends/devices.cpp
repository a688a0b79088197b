#include "backends/devices.h"

#include <algorithm>
#include <charconv>

#include "backends/cpu/cpu.h"
#include "backends/cuda/module.h"
#include "backends/self_check.h"
#include "backends/vulkan/vulkan.h"
#include "base/error.h"
#include "base/log.h"
#include "base/os.h"
#include "plan/custom.h"

namespace plancha {
namespace {

constexpr std::string_view kNumbered = "vulkan:", kNumberedCuda = "cuda:";

int index_in(const auto& survey, std::string_view number, std::string_view asked) {
  size_t index = 0;
  const auto [end, error] = std::from_chars(number.data(), number.data() + number.size(), index);
  if (error != std::errc() || end != number.data() + number.size() || index >= survey.devices.size()) {
    const size_t count = survey.devices.size();
    fail(ErrorKind::kNotFound, "no device {}: {}", asked,
         count == 0 ? survey.problem : formatted("the last is {}", survey.devices.back().id));
  }
  return int(index);
}

auto best_of(const std::vector<DeviceDescription>& devices) {
  return std::min_element(devices.begin(), devices.end(), [](auto& a, auto& b) {
    return std::pair(a.kind, -a.memory) < std::pair(b.kind, -b.memory);
  });
}

std::unique_ptr<Device> open_cuda(std::string_view name, const DeviceOptions& options) {
  const cuda::Survey survey = cuda::survey();
  if (name.starts_with(kNumberedCuda))
    return cuda::open(index_in(survey, name.substr(kNumberedCuda.size()), name), options);
  if (survey.devices.empty()) fail(ErrorKind::kNotFound, "no device cuda: {}", survey.problem);
  return cuda::open(int(best_of(survey.devices) - survey.devices.begin()), options);
}

// Null, and the reason logged, unless a card opens and agrees with the CPU.
std::unique_ptr<Device> working_cuda(const DeviceOptions& options) {
  try {
    std::unique_ptr<Device> device = open_cuda("cuda", options);
    const std::string problem = self_check(*device);
    if (problem.empty()) return device;
    log_info("not using {}: {}", device->description().id, problem);
  } catch (const Error& error) {
    const bool is_expected =
        error.kind() == ErrorKind::kNotFound || error.kind() == ErrorKind::kInvalidArgument;
    if (!is_expected || is_verbose()) log_info("not using CUDA: {}", error.what());
  }
  return nullptr;
}

// The one that the environment names, else the best kind with the most memory. If none, `survey` says why.
std::optional<int> preferred(vulkan::Survey& survey) {
  if (const auto named = environment("VK_GPU_INDEX"))
    return index_in(survey, *named, "VK_GPU_INDEX=" + *named);
  const auto best = best_of(survey.devices);
  if (best == survey.devices.end()) return std::nullopt;
  if (best->kind != DeviceKind::kSoftwareGpu || environment("ALLOW_CPU_VULKAN") == "1")
    return int(best - survey.devices.begin());
  if (survey.problem.empty()) survey.problem = "Vulkan has only a software driver";
  return std::nullopt;
}

}  // namespace

DeviceOptions suited_to(const Program& program, DeviceOptions options) {
  for (const CustomKernel* kernel : kernels_of(program)) {
    options.cuda &= !kernel->cuda.empty();
    options.vulkan &= !kernel->glsl.empty() || !kernel->spirv.empty();
  }
  return options;
}

std::vector<DeviceDescription> list_devices() {
  std::vector<DeviceDescription> devices = cuda::survey().devices;
  for (DeviceDescription& it : vulkan::survey().devices) devices.push_back(std::move(it));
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
  if (name == "cuda" || name.starts_with(kNumberedCuda)) return {open_cuda(name, options)};
  if (name != "auto" && name != "vulkan")
    fail(ErrorKind::kNotFound, "no device '{}': name auto, cpu, vulkan[:N] or cuda[:N]", name);

  if (name == "auto" && options.cuda && !environment("VK_GPU_INDEX"))
    if (auto device = working_cuda(options)) return {std::move(device)};
  if (name == "auto" && !options.vulkan)
    return {cpu::open(options), "a custom kernel has no code for Vulkan"};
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

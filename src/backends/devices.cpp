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

// Of the kernels that only some models need.
std::string check_rarer(Device& device, bool scans, bool experts) {
  const std::string problem = scans ? check_scans(device) : "";
  return problem.empty() && experts ? check_experts(device) : problem;
}

std::string check_everything(Device& device) {
  const std::string problem = self_check(device);
  return problem.empty() ? check_rarer(device, true, true) : problem;
}

// In the order that "auto" tries them. The CPU comes after them all.
constexpr BackEnd kBackEnds[] = {
    {.name = "cuda",
     .title = "CUDA",
     .survey = cuda::survey,
     .open = cuda::open,
     .has_code = [](const CustomKernel& kernel) { return !kernel.cuda.empty(); },
     .check_at_opening = check_long_attention},
    {.name = "vulkan",
     .title = "Vulkan",
     .survey = vulkan::survey,
     .open = [](int index, const DeviceOptions& options) { return vulkan::open(index, options, self_check); },
     .has_code = [](const CustomKernel& kernel) { return !kernel.glsl.empty() || !kernel.spirv.empty(); },
     .check_tiers = [](int index) { return vulkan::check_tiers(index, check_everything); },
     .index_variable = "VK_GPU_INDEX"},
};

// Null if there is none.
const BackEnd* back_end_of(std::string_view id) {
  const BackEnd* found = std::ranges::find(kBackEnds, id.substr(0, id.find(':')), &BackEnd::name);
  return found == std::end(kBackEnds) ? nullptr : found;
}

std::optional<std::string> named_index(const BackEnd& back_end) {
  return back_end.index_variable ? environment(back_end.index_variable) : std::nullopt;
}

int index_in(const Survey& survey, std::string_view number, std::string_view asked) {
  size_t index = 0;
  const auto [end, error] = std::from_chars(number.data(), number.data() + number.size(), index);
  if (error != std::errc() || end != number.data() + number.size() || index >= survey.devices.size())
    fail(ErrorKind::kNotFound, "no device {}: {}", asked,
         survey.devices.empty() ? survey.problem : formatted("the last is {}", survey.devices.back().id));
  return int(index);
}

std::unique_ptr<Device> open_index(const BackEnd& back_end, int index, const DeviceOptions& options) {
  std::unique_ptr<Device> device = back_end.open(index, options);
  const DeviceDescription& about = device->description();
  std::string problem = back_end.check_at_opening ? back_end.check_at_opening(*device) : "";
  if (problem.empty() && about.kind != DeviceKind::kSoftwareGpu)
    problem = check_rarer(*device, options.scans, options.experts);
  if (!problem.empty()) fail(ErrorKind::kDevice, "{} fails its self-check: {}", about.id, problem);
  return device;
}

// The one that the environment names, else the best kind with the most memory; or why there is none.
OpenedDevice open_preferred(const BackEnd& back_end, const DeviceOptions& options) {
  const Survey survey = back_end.survey();
  if (const auto named = named_index(back_end))
    return {open_index(
        back_end, index_in(survey, *named, formatted("{}={}", back_end.index_variable, *named)), options)};
  const auto best =
      std::ranges::min_element(survey.devices, {}, [](auto& it) { return std::pair(it.kind, -it.memory); });
  if (best != survey.devices.end() &&
      (best->kind != DeviceKind::kSoftwareGpu || environment("ALLOW_CPU_VULKAN") == "1"))
    return {open_index(back_end, int(best - survey.devices.begin()), options)};
  return {nullptr, survey.problem.empty() ? formatted("{} has only a software driver", back_end.title)
                                          : survey.problem};
}

// A device that opens and agrees with the CPU, or why there is none.
OpenedDevice open_working(const BackEnd& back_end, const DeviceOptions& options) {
  if (!std::ranges::all_of(options.kernels,
                           [&](const CustomKernel* kernel) { return back_end.has_code(*kernel); }))
    return {nullptr, formatted("a custom kernel has no code for {}", back_end.title)};
  const bool is_last = &back_end == std::end(kBackEnds) - 1;
  try {
    OpenedDevice opened = open_preferred(back_end, options);
    const std::string problem = opened.device && !back_end.check_tiers ? self_check(*opened.device) : "";
    if (problem.empty()) return opened;
    fail(ErrorKind::kDevice, "{} fails its self-check: {}", opened.device->description().id, problem);
  } catch (const Error& error) {
    // What one back end refuses, such as a tier, the next may take.
    const bool is_fault = error.kind() == ErrorKind::kDevice || error.kind() == ErrorKind::kOutOfMemory;
    if (!is_fault && (is_last || named_index(back_end))) throw;
    if (!is_last && (is_fault || is_verbose())) log_info("not using {}: {}", back_end.title, error.what());
    return {nullptr, error.what()};
  }
}

OpenedDevice open_auto(const DeviceOptions& options) {
  const bool is_named = std::ranges::any_of(kBackEnds, [](auto& it) { return named_index(it).has_value(); });
  OpenedDevice opened;
  for (const BackEnd& back_end : kBackEnds)
    if (!opened.device && (!is_named || named_index(back_end))) opened = open_working(back_end, options);
  if (!opened.device) opened.device = cpu::open(options);
  return opened;
}

}  // namespace

DeviceOptions suited_to(const Program& program, DeviceOptions options) {
  options.kernels = kernels_of(program);
  options.scans = !program.state_layers.empty();
  options.experts = std::ranges::any_of(program.plans, [](const Plan& plan) {
    return std::ranges::any_of(plan.ops, [](const Op& op) { return std::holds_alternative<Route>(op); });
  });
  return options;
}

std::vector<DeviceDescription> list_devices() {
  std::vector<DeviceDescription> devices;
  for (const BackEnd& back_end : kBackEnds)
    std::ranges::move(back_end.survey().devices, std::back_inserter(devices));
  devices.push_back(cpu::describe());
  return devices;
}

std::vector<CheckResult> check_device(const DeviceDescription& device) {
  if (const BackEnd* back_end = back_end_of(device.id); back_end && back_end->check_tiers)
    return back_end->check_tiers(std::stoi(device.id.substr(back_end->name.size() + 1)));
  std::vector<CheckResult> results;
  for (const std::string& tier : device.tiers)
    results.push_back({tier, check_everything(*open_device(device.id, {.tier = tier}).device)});
  return results;
}

OpenedDevice open_device(std::string_view name, const DeviceOptions& options) {
  if (name == "auto") return open_auto(options);
  if (name == "cpu") return {cpu::open(options)};
  const BackEnd* back_end = back_end_of(name);
  if (!back_end) {
    std::string names = "auto, cpu";
    for (const BackEnd& it : kBackEnds) names += formatted(", {}[:N]", it.name);
    fail(ErrorKind::kNotFound, "no device '{}': name one of {}", name, names);
  }
  if (name != back_end->name)
    return {open_index(*back_end, index_in(back_end->survey(), name.substr(back_end->name.size() + 1), name),
                       options)};
  OpenedDevice opened = open_preferred(*back_end, options);
  if (!opened.device) fail(ErrorKind::kNotFound, "no device {}: {}", name, opened.reason);
  return opened;
}

}  // namespace plancha

#include "base/error.h"
#include "base/os.h"
#include "base/strings.h"
#include "cli/commands.h"
#include "cli/console.h"

namespace plancha::cli {
namespace {

Json json_of(const DeviceInfo& device) {
  return {{"id", device.id},         {"name", device.name},   {"kind", device.kind},
          {"driver", device.driver}, {"tiers", device.tiers}, {"memory_bytes", device.memory}};
}

void print(const DeviceInfo& device) {
  print_line("{:10}{} ({}, {})", device.id, device.name, device.kind, human_bytes(double(device.memory)));
  if (!device.driver.empty()) print_line("{:10}driver: {}", "", device.driver);
  print_line("{:10}tiers: {}", "", join(device.tiers, ", "));
}

void check_devices(bool as_json) {
  const Diagnosis diagnosis = diagnose();
  Json json = {
      {"version", version()}, {"environment", Json::object()}, {"vulkan_problem", diagnosis.vulkan_problem}};
  if (!as_json) print_line("plancha {}", version());
  for (const char* name : {"PLANCHA_VULKAN", "VK_GPU_INDEX", "ALLOW_CPU_VULKAN"}) {
    const auto value = environment(name);
    if (value) json["environment"][name] = *value;
    if (value && !as_json) print_line("{}={}", name, *value);
  }
  if (!as_json && !diagnosis.vulkan_problem.empty()) print_line("Vulkan: {}", diagnosis.vulkan_problem);

  int failures = 0;
  for (const auto& [device, details, checks] : diagnosis.devices) {
    Json& entry = json["devices"].emplace_back(json_of(device));
    entry["details"] = details;
    if (!as_json) print(device);
    if (!as_json && !details.empty()) print_line("{:10}details: {}", "", details);
    for (const auto& [name, problem] : checks) {
      failures += problem.empty() ? 0 : 1;
      entry["checks"].push_back({{"name", name}, {"passed", problem.empty()}, {"problem", problem}});
      if (!as_json)
        print_line("{:10}check {}: {}", "", name, problem.empty() ? "passed" : "FAILED: " + problem);
    }
  }
  if (as_json) write_result(json_line(json));
  if (failures != 0) fail(ErrorKind::kDevice, "{} of the checks failed", failures);
}

}  // namespace

void run_devices(const Arguments& arguments) {
  if (arguments.check) return check_devices(arguments.json);
  Json list = Json::array();
  for (const DeviceInfo& device : devices()) arguments.json ? list.push_back(json_of(device)) : print(device);
  if (arguments.json) write_result(json_line(list));
}

}  // namespace plancha::cli

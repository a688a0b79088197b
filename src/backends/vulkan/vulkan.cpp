#include "backends/vulkan/vulkan.h"

#include <algorithm>

#include "backends/gpu/glsl/cache_file.h"
#include "backends/gpu/glsl/runner.h"
#include "backends/vulkan/driver.h"
#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"

namespace plancha::vulkan {
namespace {

using glsl::Context;

const Gpu& gpu_of(const Context& context) { return static_cast<const VulkanDriver&>(*context.driver).gpu(); }

class VulkanDevice : public gpu::GpuDevice {
 public:
  VulkanDevice(std::shared_ptr<Context> context, int index, Tier tier)
      : context_(std::move(context)),
        tier_(tier),
        description_(describe(gpu_of(*context_).capabilities(), index, tier)) {}

  const DeviceDescription& description() const override { return description_; }
  int64_t free_memory() const override { return gpu_of(*context_).free_memory(); }
  std::unique_ptr<Runner> load_beside(const Program& program, Precision precision,
                                      std::shared_ptr<gpu::Host> host) override {
    return std::make_unique<glsl::GlslRunner>(context_, tier_, program, precision, std::move(host));
  }
  std::function<double()> bandwidth_probe() override {
    return glsl::bandwidth_probe(context_, free_memory());
  }

 private:
  std::shared_ptr<Context> context_;
  Tier tier_;
  DeviceDescription description_;
};

std::vector<Capabilities> usable_devices(const Settings& settings, std::string& problem) {
  std::vector<Capabilities> devices = find_devices(settings);
  problem = !vk().instance ? vk().problem : devices.empty() ? "Vulkan lists no device" : "";
  std::erase_if(devices, [&](const Capabilities& it) {
    if (!it.missing.empty()) problem = formatted("{} lacks {}", it.name, it.missing);
    return !it.missing.empty();
  });
  return devices;
}

std::shared_ptr<Context> open_context(int index) {
  const Settings settings = environment_settings();
  std::string problem;
  std::vector<Capabilities> devices = usable_devices(settings, problem);
  if (index >= std::ssize(devices)) fail(ErrorKind::kDevice, "vulkan:{} is no longer listed", index);
  return std::make_shared<Context>(devices[index], settings, std::make_shared<VulkanDriver>(devices[index]));
}

bool wants_overlap(const Context& context) {
  return context.settings.get("overlap", context.limits.quirks.orderly);
}

std::string check_name(Tier tier, bool overlap) {
  return formatted("{}{}", name_of(tier), overlap ? ", overlapped" : "");
}

// Runs self-checks, and keeps what they find on this GPU and driver: a line each, with a name and the
// settings, a colon and any problem.
class Checker {
 public:
  Checker(int index, const Check& check)
      : index_(index),
        check_(check),
        context_(open_context(index)),
        verdicts_(read_cache_file(gpu_of(*context_).capabilities(), "checks")) {}

  /// Another after a check that may have lost the device.
  const std::shared_ptr<Context>& context() const { return context_; }

  std::string recall_or_run(Tier tier, bool overlap) {
    const std::string key = key_of(tier, overlap);
    const size_t line = verdicts_.rfind(key);
    if (line == std::string::npos) return run(tier, overlap);
    const size_t start = line + key.size();
    return verdicts_.substr(start, verdicts_.find('\n', start) - start);
  }

  // An error or an expired wait may be another program's doing, so neither is kept.
  std::string run(Tier tier, bool overlap) {
    std::string problem;
    try {
      VulkanDevice device(context_, index_, tier);
      context_->overlap = overlap;
      problem = check_(device);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kDevice) throw;
      context_.reset();
      context_ = open_context(index_);
      return error.what();
    }
    if (problem.empty() && overlap != context_->overlap) return "a wait expired";
    verdicts_ += key_of(tier, overlap) + problem;
    write_cache_file(gpu_of(*context_).capabilities(), "checks", verdicts_);
    return problem;
  }

 private:
  std::string key_of(Tier tier, bool overlap) const {
    return formatted("\n{} {}:", check_name(tier, overlap), context_->settings.text());
  }

  int index_;
  const Check& check_;
  std::shared_ptr<Context> context_;
  std::string verdicts_;
};

}  // namespace

Survey survey() {
  Survey found;
  for (const Capabilities& device : usable_devices(environment_settings(), found.problem)) {
    found.devices.push_back(describe(device, int(found.devices.size()), device.tiers.back()));
  }
  return found;
}

std::unique_ptr<Device> open(int index, const DeviceOptions& options, const Check& check) {
  Checker checker(index, check);
  const Capabilities device = gpu_of(*checker.context()).capabilities();
  auto tier = std::find_if(device.tiers.rbegin(), device.tiers.rend(),
                           [&](Tier it) { return options.tier.empty() || name_of(it) == options.tier; });
  if (tier == device.tiers.rend())
    fail(ErrorKind::kInvalidArgument, "{} has no tier '{}'; it has {}", device.name, options.tier,
         join(describe(device, index, device.tiers.back()).tiers, ", "));

  // A software driver would take many seconds over the check, and is chosen only on purpose.
  const bool checks = checker.context()->settings.get("self_check", device.kind != DeviceKind::kSoftwareGpu);
  const auto problem_of = [&](bool overlap) { return checks ? checker.recall_or_run(*tier, overlap) : ""; };
  // The overlapped check runs the same kernels, so where it passes the plain one is spared.
  const bool wanted = wants_overlap(*checker.context());
  const Tier best = *tier;
  const std::string overlap_problem = wanted ? problem_of(true) : "";
  const bool overlap = wanted && overlap_problem.empty();
  for (std::string problem; !overlap && !(problem = problem_of(false)).empty(); ++tier) {
    if (!options.tier.empty() || tier + 1 == device.tiers.rend())
      fail(ErrorKind::kDevice, "{} fails its self-check in tier {}: {}", device.name, name_of(*tier),
           problem);
    log_info("not using tier {} of {}: {}", name_of(*tier), device.name, problem);
  }
  if (wanted && !overlap && *tier == best)
    log_info("not overlapping kernels on {}: {}", device.name, overlap_problem);
  checker.context()->overlap = overlap;
  checker.context()->compiles_ahead = true;
  return std::make_unique<VulkanDevice>(checker.context(), index, *tier);
}

std::vector<CheckResult> check_tiers(int index, const Check& check) {
  Checker checker(index, check);
  const std::vector<Tier> tiers = gpu_of(*checker.context()).capabilities().tiers;
  std::vector<CheckResult> results;
  for (const Tier tier : tiers)
    for (const bool overlap : {false, true})
      if (!overlap || wants_overlap(*checker.context()))
        results.push_back({check_name(tier, overlap), checker.run(tier, overlap)});
  return results;
}

}  // namespace plancha::vulkan

#include "backends/vulkan/vulkan.h"

#include <fmt/format.h>

#include <algorithm>

#include "backends/vulkan/cache_file.h"
#include "backends/vulkan/runner.h"
#include "base/error.h"
#include "base/log.h"

namespace plancha::vulkan {
namespace {

class VulkanDevice : public Device {
 public:
  VulkanDevice(std::shared_ptr<Context> context, int index, Tier tier)
      : context_(std::move(context)),
        tier_(tier),
        description_(describe(context_->gpu.capabilities(), index, tier)) {}

  const DeviceDescription& description() const override { return description_; }
  int64_t free_memory() const override { return context_->gpu.free_memory(); }
  std::unique_ptr<Runner> load(const Program& program, Precision precision) override {
    return std::make_unique<VulkanRunner>(context_, tier_, program, precision);
  }

  double measure_bandwidth() override {
    constexpr int kPasses = 8, kThreads = 128;
    Gpu& gpu = context_->gpu;
    const int64_t wanted = description_.kind == DeviceKind::kDiscreteGpu ? 2000 << 20 : 128 << 20;
    const int workgroups = std::min(16 * gpu.capabilities().cores, gpu.capabilities().workgroups[0]);
    const int64_t unit = int64_t(64) * kThreads * workgroups;
    const int64_t room = std::min({wanted, free_memory() / 2, gpu.capabilities().largest_allocation});
    const Buffer buffer(gpu, std::max(room / unit * unit, unit), Buffer::Place::kDevice);
    gpu::Dispatch stream{"stream", {"stream", {{"THREADS", kThreads}}}, {workgroups, 1, 1}};
    stream.set("source", buffer.address()).set("vectors", buffer.bytes() / 16);

    double fastest = 0;
    for (int trial = 0; trial < 3; ++trial) {
      Commands commands(gpu);
      VkCommandBuffer list = commands.begin();
      for (int pass = 0; pass < kPasses; ++pass)
        context_->pipelines.record(list, stream, {}), commands.barrier();
      const auto start = std::chrono::steady_clock::now();
      run_now(gpu, commands);
      const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
      fastest = std::max(fastest, double(buffer.bytes()) * kPasses / time.count());
    }
    return fastest;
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
    if (!it.missing.empty()) problem = fmt::format("{} lacks {}", it.name, it.missing);
    return !it.missing.empty();
  });
  return devices;
}

std::shared_ptr<Context> open_context(int index) {
  const Settings settings = Settings::from_environment();
  std::string problem;
  return std::make_shared<Context>(usable_devices(settings, problem).at(index), settings);
}

bool wants_overlap(const Context& context) {
  return context.settings.get("overlap", context.gpu.capabilities().quirks.orderly);
}

std::string check_name(Tier tier, bool overlap) {
  return fmt::format("{}{}", name_of(tier), overlap ? ", overlapped" : "");
}

std::string run_check(const std::shared_ptr<Context>& context, int index, Tier tier, bool overlap,
                      const Check& check) {
  VulkanDevice device(context, index, tier);
  context->overlap = overlap;
  const std::string problem = check(device);
  return problem.empty() && overlap != context->overlap ? "a wait expired" : problem;
}

// What self-checks have found on this GPU and driver: a line each, with a name, a colon and any problem.
class Verdicts {
 public:
  explicit Verdicts(const Capabilities& device) : device_(device), text_(read_cache_file(device, "checks")) {}

  std::optional<std::string> find(const std::string& name) const {
    const size_t line = text_.rfind("\n" + name + ":");
    if (line == std::string::npos) return std::nullopt;
    const size_t start = line + name.size() + 2;
    return text_.substr(start, text_.find('\n', start) - start);
  }

  void add(const std::string& name, const std::string& problem) {
    if (find(name) == problem) return;
    text_ += fmt::format("\n{}:{}", name, problem);
    write_cache_file(device_, "checks", text_);
  }

 private:
  const Capabilities& device_;
  std::string text_;
};

}  // namespace

Survey survey() {
  Survey found;
  for (const Capabilities& device : usable_devices(Settings::from_environment(), found.problem))
    found.devices.push_back(describe(device, int(found.devices.size()), device.tiers.back()));
  return found;
}

std::unique_ptr<Device> open(int index, const DeviceOptions& options, const Check& check) {
  const std::shared_ptr<Context> context = open_context(index);
  const Capabilities& device = context->gpu.capabilities();
  auto tier = std::find_if(device.tiers.rbegin(), device.tiers.rend(),
                           [&](Tier it) { return options.tier.empty() || name_of(it) == options.tier; });
  if (tier == device.tiers.rend())
    fail(ErrorKind::kInvalidArgument, "{} has no tier '{}'; it has {}", device.name, options.tier,
         fmt::join(describe(device, index, device.tiers.back()).tiers, ", "));

  // A software driver would take many seconds over the check, and is chosen only on purpose.
  const bool checks = context->settings.get("self_check", device.kind != DeviceKind::kSoftwareGpu);
  Verdicts verdicts(device);
  const auto problem_of = [&](bool overlap) {
    const std::string name = check_name(*tier, overlap);
    if (checks && !verdicts.find(name)) verdicts.add(name, run_check(context, index, *tier, overlap, check));
    return checks ? *verdicts.find(name) : "";
  };
  for (std::string problem; !(problem = problem_of(false)).empty(); ++tier) {
    if (!options.tier.empty() || tier + 1 == device.tiers.rend())
      fail(ErrorKind::kDevice, "{} fails its self-check in tier {}: {}", device.name, name_of(*tier),
           problem);
    log_info("not using tier {} of {}: {}", name_of(*tier), device.name, problem);
  }
  context->overlap = wants_overlap(*context) && problem_of(true).empty();
  context->compiles_ahead = true;
  return std::make_unique<VulkanDevice>(context, index, *tier);
}

std::vector<CheckResult> check_tiers(int index, const Check& check) {
  const std::shared_ptr<Context> context = open_context(index);
  Verdicts verdicts(context->gpu.capabilities());
  std::vector<CheckResult> results;
  for (const Tier tier : context->gpu.capabilities().tiers) {
    for (const bool overlap : {false, true}) {
      if (overlap && !wants_overlap(*context)) continue;
      results.push_back({check_name(tier, overlap), run_check(context, index, tier, overlap, check)});
      verdicts.add(results.back().name, results.back().problem);
    }
  }
  return results;
}

}  // namespace plancha::vulkan

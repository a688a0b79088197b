#include "backends/vulkan/vulkan.h"

#include <fmt/format.h>

#include <algorithm>

#include "backends/vulkan/runner.h"
#include "base/error.h"

namespace plancha::vulkan {
namespace {

class VulkanDevice : public Device {
 public:
  VulkanDevice(std::shared_ptr<Context> context, int index, Mode mode)
      : context_(std::move(context)),
        mode_(mode),
        description_(describe(context_->gpu.capabilities(), index, mode.tier)) {}

  const DeviceDescription& description() const override { return description_; }
  int64_t free_memory() const override { return context_->gpu.free_memory(); }
  std::unique_ptr<Runner> load(const Program& program, Precision precision) override {
    return std::make_unique<VulkanRunner>(context_, mode_, program, precision);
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
  Mode mode_;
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

}  // namespace

Survey survey() {
  Survey found;
  for (const Capabilities& device : usable_devices(Settings::from_environment(), found.problem))
    found.devices.push_back(describe(device, int(found.devices.size()), device.tiers.back()));
  return found;
}

std::unique_ptr<Device> open(int index, const DeviceOptions& options) {
  const Settings settings = Settings::from_environment();
  std::string problem;
  const Capabilities device = usable_devices(settings, problem).at(index);
  const auto named = std::find_if(device.tiers.begin(), device.tiers.end(),
                                  [&](Tier it) { return name_of(it) == options.tier; });
  if (!options.tier.empty() && named == device.tiers.end())
    fail(ErrorKind::kInvalidArgument, "{} has no tier '{}'; it has {}", device.name, options.tier,
         fmt::join(describe(device, index, device.tiers.back()).tiers, ", "));
  const Mode mode{options.tier.empty() ? device.tiers.back() : *named,
                  settings.get("overlap", device.quirks.orderly)};
  return std::make_unique<VulkanDevice>(std::make_shared<Context>(device, settings), index, mode);
}

}  // namespace plancha::vulkan

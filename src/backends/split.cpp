#include "backends/split.h"

#include <algorithm>
#include <limits>

#include "backends/split_runner.h"
#include "base/strings.h"

namespace plancha {
namespace {

class SplitDevice : public Device {
 public:
  explicit SplitDevice(std::vector<DeviceShare> shares) : shares_(std::move(shares)) {
    description_ = {.kind = DeviceKind::kDiscreteGpu, .step_rows = std::numeric_limits<int>::max()};
    for (const auto& [device, layers] : shares_) {
      const DeviceDescription& part = device->description();
      description_.id += formatted("{}{}", layers_ > 0 ? "," : "", part.id);
      description_.name +=
          formatted("{}{} layer{} on {}", layers_ > 0 ? ", " : "", layers, layers == 1 ? "" : "s", part.name);
      description_.kind = std::max(description_.kind, part.kind);
      description_.step_rows = std::min(description_.step_rows, part.step_rows);
      layers_ += layers;
    }
  }

  const DeviceDescription& description() const override { return description_; }

  // What can be spread over the layers before one device is full.
  int64_t free_memory() const override {
    int64_t bytes = std::numeric_limits<int64_t>::max();
    for (const auto& [device, layers] : shares_)
      bytes = std::min(bytes, device->free_memory() / layers * layers_);
    return bytes;
  }

  std::function<double()> bandwidth_probe() override {
    std::vector<std::pair<std::function<double()>, int>> probes;
    probes.reserve(shares_.size());
    for (const auto& [device, layers] : shares_) probes.emplace_back(device->bandwidth_probe(), layers);
    return [probes, total = layers_] {
      double seconds = 0;
      for (const auto& [probe, layers] : probes) seconds += layers / probe();
      return total / seconds;
    };
  }

  std::unique_ptr<Runner> load(const Program& program, Precision precision) override {
    return load_split(program, precision, shares_);
  }

 private:
  std::vector<DeviceShare> shares_;
  DeviceDescription description_;
  int layers_ = 0;
};

}  // namespace

std::unique_ptr<Device> split_device(std::vector<DeviceShare> shares) {
  return shares.size() == 1 ? std::move(shares.front().device)
                            : std::make_unique<SplitDevice>(std::move(shares));
}

}  // namespace plancha

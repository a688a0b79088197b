#include "backends/offloading_device.h"

#include <algorithm>
#include <set>

#include "backends/cpu/cpu.h"
#include "backends/host_weights.h"
#include "base/os.h"

namespace plancha {
namespace {

// What one row reads.
double bytes_read(const Program& program, std::span<const Movable> all) {
  double bytes = 0;
  for (const Movable& it : all)
    for (const Weight weight : it.weights) bytes += it.share_read() * double(program.weights[weight].bytes());
  return bytes;
}

bool samples(const Plan& plan) {
  return !plan.ops.empty() && std::holds_alternative<Sample>(plan.ops.back());
}

class OffloadingDevice : public Device {
 public:
  OffloadingDevice(std::unique_ptr<Device> gpu, const Program& program, const Offload& offload, int threads)
      : gpu_(std::move(gpu)),
        cpu_(cpu::open({.threads = threads})),
        description_(gpu_->description()),
        threads_(threads > 0 ? threads : usable_cores()),
        streams_(offload.streams),
        step_bytes_(offload.step_bytes),
        host_share_(bytes_read(program, offload.moved) /
                    std::max(bytes_read(program, movables(program)), 1.0)) {
    for (const Movable& it : offload.moved) moved_.insert(program.weights[it.weights[0]].source.get());
    // The engine makes an encoder's steps longer than it is told.
    description_.step_rows =
        offload.step_rows / (std::ranges::any_of(program.plans, samples) ? 1 : encoder_rows_factor(0));
  }

  const DeviceDescription& description() const override { return description_; }
  int64_t free_memory() const override { return std::max<int64_t>(gpu_->free_memory() - step_bytes_, 0); }

  std::function<double()> bandwidth_probe() override {
    return [gpu = gpu_->bandwidth_probe(), cpu = cpu_->bandwidth_probe(), share = host_share_] {
      return 1 / (share / cpu() + (1 - share) / gpu());
    };
  }

  std::unique_ptr<Runner> load(const Program& program, Precision precision) override {
    Program placed = program;
    std::vector<Movable> matrices;
    for (const Movable& it : movables(program)) {
      if (!moved_.contains(program.weights[it.weights[0]].source.get())) continue;
      if (it.kind != Movable::Kind::kTable) {
        matrices.push_back(it);
        continue;
      }
      for (Plan& plan : placed.plans)
        for (Op& op : plan.ops)
          if (auto* embed = std::get_if<Embed>(&op); embed && embed->tokens == it.weights[0])
            embed->on_host = true;
    }
    return static_cast<gpu::GpuDevice&>(*gpu_).load_beside(
        placed, precision,
        matrices.empty() ? nullptr : hold_on_host(program, precision, matrices, streams_, threads_));
  }

 private:
  std::unique_ptr<Device> gpu_, cpu_;
  DeviceDescription description_;
  int threads_;
  bool streams_;
  int64_t step_bytes_;
  double host_share_;                 // of the bytes that a row reads
  std::set<const RowSource*> moved_;  // which name a weight however its program is cut
};

}  // namespace

bool can_offload(const Device& device) { return dynamic_cast<const gpu::GpuDevice*>(&device) != nullptr; }

std::unique_ptr<Device> offloading_device(std::unique_ptr<Device> gpu, const Program& program,
                                          const Offload& offload, int threads) {
  return std::make_unique<OffloadingDevice>(std::move(gpu), program, offload, threads);
}

}  // namespace plancha

#include "backends/cuda/module.h"

#include <chrono>

#include "backends/cuda/runner.h"
#include "base/error.h"

namespace plancha::cuda {
namespace {

constexpr int kOldestCapability = 75;
constexpr size_t kRoomyBytes = size_t(20) << 30;  // a card that can spare longer steps their activations
constexpr std::string_view kTier = "tensor";

class CudaDevice : public gpu::GpuDevice {
 public:
  CudaDevice(const Card& card, DeviceDescription description)
      : card_(card), description_(std::move(description)) {}

  const DeviceDescription& description() const override { return description_; }

  int64_t free_memory() const override {
    use(card_);
    size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total), "asking for free memory");
    return int64_t(free);
  }

  std::function<double()> bandwidth_probe() override {
    constexpr int kPasses = 16;
    const auto buffer =
        std::make_shared<Buffer>(std::min<int64_t>(2000 << 20, free_memory() / 2), Buffer::Place::kDevice);
    return [card = card_, buffer] {
      use(card);
      const OwnedStream owned = make_stream();
      Stream stream{owned.get(), card};
      const auto start = std::chrono::steady_clock::now();
      for (int pass = 0; pass < kPasses; ++pass)
        launch(stream, StreamKernel{pointer<uint4>(buffer->address()), int(buffer->bytes() / 16)});
      check(cudaStreamSynchronize(stream.handle), "measuring bandwidth");
      const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
      return double(buffer->bytes()) * kPasses / time.count();
    };
  }

  std::unique_ptr<Runner> load_beside(const Program& program, Precision precision,
                                      std::shared_ptr<gpu::Host> host) override {
    use(card_);
    return std::make_unique<CudaRunner>(card_, program, precision, std::move(host));
  }

 private:
  Card card_;
  DeviceDescription description_;
};

std::string version_text(int version) { return formatted("{}.{}", version / 1000, version % 1000 / 10); }

// `cards` gets one for each device of the survey.
Survey find_cards(std::vector<Card>& cards) {
  Survey found;
  int driver = 0, count = 0;
  cudaDriverGetVersion(&driver);
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess)
    return {.problem = status == cudaErrorInsufficientDriver
                           ? formatted("NVIDIA's driver is too old: it has CUDA {}, and this build needs {}",
                                       version_text(driver), CUDART_VERSION / 1000)
                           : cudaGetErrorString(status)};
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp about{};
    if (const cudaError_t status = cudaGetDeviceProperties(&about, index); status != cudaSuccess) {
      found.problem = cudaGetErrorString(status);
    } else if (about.major * 10 + about.minor < kOldestCapability) {
      found.problem =
          formatted("{} has compute capability {}.{}, under 7.5", about.name, about.major, about.minor);
    } else {
      constexpr int kStaticSharedBytes = 2048;
      cards.push_back({index, about.major * 10 + about.minor, about.multiProcessorCount,
                       int(about.sharedMemPerBlockOptin) - kStaticSharedBytes,
                       int(about.sharedMemPerMultiprocessor)});
      found.devices.push_back(
          {.id = formatted("cuda:{}", found.devices.size()),
           .name = about.name,
           .kind = about.integrated ? DeviceKind::kIntegratedGpu : DeviceKind::kDiscreteGpu,
           .driver = "CUDA " + version_text(driver),
           .tiers = {std::string(kTier)},
           .memory = int64_t(about.totalGlobalMem),
           .step_rows = about.totalGlobalMem >= kRoomyBytes ? 4096 : 2048});
    }
  }
  return found;
}

Survey survey_cards() {
  std::vector<Card> cards;
  return find_cards(cards);
}

std::unique_ptr<Device> open_card(int index, const DeviceOptions& options) {
  std::vector<Card> cards;
  const DeviceDescription description = find_cards(cards).devices.at(index);
  if (!options.tier.empty() && options.tier != kTier)
    fail(ErrorKind::kInvalidArgument, "{} has no tier '{}'; it has {}", description.id, options.tier, kTier);
  Card& card = cards[index];
  use(card);
  // It is the code that runs, not the card, that must know how to wait for the kernel before it.
  card.overlaps = kernel_architecture() >= 90;
  card.teams = has_teams();
  return std::make_unique<CudaDevice>(card, description);
}

}  // namespace

extern "C" const Module* plancha_cuda() {
  static const Module module{survey_cards, open_card};
  return &module;
}

}  // namespace plancha::cuda

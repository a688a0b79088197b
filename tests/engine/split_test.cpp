#include "backends/split.h"

#include "engine/fixtures.h"

namespace plancha::test {
namespace {

using testing::ElementsAre;
using testing::Pair;

std::vector<DeviceShare> share(const Program& program, const std::vector<Rig*>& gpus,
                               std::optional<int> gpu_layers) {
  std::vector<std::unique_ptr<Device>> devices;
  for (Rig* gpu : gpus) devices.push_back(pretended_gpu(*gpu));
  return share_layers(program, Precision::kFloat32, std::move(devices), gpu_layers, {.threads = 1});
}

TEST(Split, PutsAsManyLayersOnTheGpuAsFit) {
  const Program program = models::build_network(tiny_llama(), {}).program;
  int64_t bytes = 0;
  for (const Tensor& weight : program.weights) bytes += weight.bytes();
  Rig large, small{.free_memory = bytes}, tiny{.free_memory = bytes / 10};
  const auto layout = [&](const std::vector<Rig*>& gpus, std::optional<int> gpu_layers = {}) {
    std::vector<std::pair<std::string, int>> layers;
    for (const DeviceShare& it : share(program, gpus, gpu_layers))
      layers.emplace_back(it.device->description().id, it.layers);
    return layers;
  };
  EXPECT_THAT(layout({&large}), ElementsAre(Pair("gpu", 2)));
  EXPECT_THAT(layout({&small}), ElementsAre(Pair("cpu", 1), Pair("gpu", 1)));
  EXPECT_THAT(layout({&tiny}), ElementsAre(Pair("cpu", 2)));
  EXPECT_THAT(layout({&small, &small}), ElementsAre(Pair("gpu", 1), Pair("gpu", 1)));
  EXPECT_THAT(layout({&tiny, &large}), ElementsAre(Pair("gpu", 2)));
  EXPECT_THAT(layout({&large}, 0), ElementsAre(Pair("cpu", 2)));
  EXPECT_THAT(layout({&large}, 1), ElementsAre(Pair("cpu", 1), Pair("gpu", 1)));
  EXPECT_THAT(layout({&tiny}, 99), ElementsAre(Pair("gpu", 2)));
}

TEST(Split, GeneratesWhatOneDeviceDoes) {
  for (const Checkpoint& model : {tiny_llama(), tiny_t5()}) {
    Rig gpu;
    models::Network network = models::build_network(model, {});
    auto device = split_device(share(network.program, {&gpu}, 1));
    engine::Engine engine(std::move(network), {}, std::move(device), {.scheduler = {Precision::kFloat32}});
    const GenerateOptions options{.max_new_tokens = 40, .temperature = 0.8, .seed = 3};
    // The second prompt forks from the first within a page, which each device must copy.
    for (const Tokens& prompt : {random_tokens(50, 1), random_tokens(41, 1)})
      EXPECT_EQ(generate(engine, {prompt}, options)[0].tokens, generate_alone(model, prompt, options));
  }
}

}  // namespace
}  // namespace plancha::test

#include "backends/footprint.h"
#include "backends/held.h"
#include "backends/placement.h"
#include "backends/split_program.h"
#include "engine/stepper.h"

namespace plancha::test {
namespace {

using testing::ElementsAre;
using testing::Pair;

std::vector<DeviceShare> share(const Program& program, const std::vector<Rig*>& gpus,
                               std::optional<int> gpu_layers) {
  std::vector<std::unique_ptr<Device>> devices;
  for (Rig* gpu : gpus) devices.push_back(pretended_gpu(*gpu));
  return share_layers(
      program, {.precision = Precision::kFloat32, .context = 400, .gpu_layers = gpu_layers, .threads = 1},
      std::move(devices));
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
  for (const Checkpoint& model : {tiny_llama(), tiny_mixed(9, 3), tiny_t5()}) {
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

// As in Gemma 4: layer 3 of 5 reads the keys of layer 1, and every layer reads a value from before the first.
models::Network entangled() {
  models::Network network = models::build_network(tiny_mixed(9, 4), {});
  Plan& plan = network.program.plans.front();
  const Value embedding = *writes(plan.ops.front());
  for (Op& op : plan.ops) {
    if (auto* it = std::get_if<Attention>(&op); it && it->cache_layer == 3) it->cache_layer = 1;
    const auto* linear = std::get_if<Linear>(&op);
    if (linear && linear->residual &&
        network.program.weights[linear->segments[0].matrix].name.contains("o_proj"))
      std::get<Linear>(op).residual = embedding;
  }
  return network;
}

TEST(Split, KeepsALayerWithTheOneWhoseKeysItReads) {
  EXPECT_THAT(cut_points(entangled().program), ElementsAre(0, 1, 4, 5));
  EXPECT_THAT(cut_points(models::build_network(tiny_t5(), {}).program), ElementsAre(0, 1, 2));
  const auto reply = [](std::vector<DeviceShare> shares) {
    Stepper stepper(entangled(), split_device(std::move(shares)));
    const auto& call = stepper.add({random_tokens(50, 1)}, {.max_new_tokens = 40});
    stepper.finish(call);
    EXPECT_EQ(call.error, "");
    return call.replies[0].tokens;
  };
  Rig gpu;
  const Tokens expected = reply(share(entangled().program, {&gpu}, {}));
  for (const auto& [asked, given] : {std::pair(1, 1), {2, 1}, {3, 1}, {4, 4}}) {
    auto shares = share(entangled().program, {&gpu}, asked);
    EXPECT_EQ(shares.back().layers, given);
    EXPECT_EQ(reply(std::move(shares)), expected);
  }
  // A draft is cut by the shares of another model.
  std::vector<DeviceShare> halves = share(models::build_network(tiny_llama(), {}).program, {&gpu, &gpu}, {});
  EXPECT_EQ(reply(std::move(halves)), expected);
}

TEST(Split, CountsNeitherATableOnTheHostNorKeysPastAWindow) {
  Program program = models::build_network(tiny_mixed(9, 2), {}).program;
  const int64_t before = weight_bytes(program, Precision::kFloat32, {0, 3});
  auto& embed = std::get<Embed>(program.plans[0].ops[0]);
  embed.on_host = true;
  EXPECT_EQ(weight_bytes(program, Precision::kFloat32, {0, 3}),
            before - held(program.weights[embed.tokens], Precision::kFloat32).bytes);
  EXPECT_EQ(cache_bytes(program, Precision::kAuto, 100, {0, 3}),
            (100 + 2 * 9) * cache_bytes(program, Precision::kAuto, 1, {0, 1}));
}

}  // namespace
}  // namespace plancha::test

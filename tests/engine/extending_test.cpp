#include "backends/cpu/cpu.h"
#include "backends/reference.h"
#include "engine/fixtures.h"
#include "models/decoder.h"

// The C++ examples of docs/extending.md.
namespace plancha::models {
namespace {

#include "back_end.inc"
#include "decoder.inc"
#include "family.inc"

void expect_a_llama(Network network, std::unique_ptr<Device> device) {
  engine::Engine engine(std::move(network), {}, std::move(device), {.scheduler = {Precision::kFloat32}});
  const GenerateOptions options{.max_new_tokens = 20, .temperature = 0.8, .seed = 3};
  const Tokens prompt = test::random_tokens(30, 1);
  EXPECT_EQ(test::generate(engine, {prompt}, options)[0].tokens,
            test::generate_alone(test::tiny_llama(), prompt, options));
}

TEST(Extending, AKernel) {
#include "kernel.inc"
  EXPECT_THAT(sum.values, testing::ElementsAre(11, 22));
}

void expect_a_llama(void (*write)(Blueprint&)) {
  const Checkpoint checkpoint = test::tiny_llama(R"(, "sliding_window": 100)");
  const BuildOptions options;
  Blueprint blueprint{checkpoint.config, options, Builder(checkpoint.name, checkpoint.tensors, {})};
  blueprint.network.task = Task::kCausalLM;
  write(blueprint);
  blueprint.network.program = blueprint.builder.finish();
  expect_a_llama(std::move(blueprint.network), cpu::open({.threads = 1}));
}

TEST(Extending, AFamilyOfOptions) { expect_a_llama(windowed().write); }

TEST(Extending, AFamilyOfOps) { expect_a_llama(plain_llama); }

TEST(Extending, ABackEnd) {
  expect_a_llama(build_network(test::tiny_llama(), {}), std::make_unique<MyDevice>());
}

}  // namespace
}  // namespace plancha::models

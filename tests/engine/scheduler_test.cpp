#include <future>
#include <random>

#include "engine/fixtures.h"

namespace plancha::test {
namespace {

using engine::Clock;
using namespace std::chrono_literals;

Checkpoint model_named(std::string_view name) {
  if (name == "t5") return tiny_t5();
  if (name == "mixed") return tiny_mixed(9, 2);
  if (name == "long") return tiny_long_rope();
  if (name == "window") return tiny_llama(R"(, "sliding_window": 9)", "mistral");
  if (name == "dynamic")
    return tiny_llama(R"(, "max_position_embeddings": 60, "rope_scaling": {"type": "dynamic", "factor": 4})");
  return tiny_llama();
}

// The model, whether steps run ahead, and how tokens are guessed.
class Crowd : public testing::TestWithParam<std::tuple<std::string_view, bool, std::string_view>> {};

// Clients with shared prefixes and mixed options crowd a small cache, and a fifth of them leave early.
TEST_P(Crowd, EachReplyEqualsItsSoloRun) {
  const auto [name, run_ahead, guesses] = GetParam();
  const Checkpoint model = model_named(name);
  Rig gpu;
  Settings setup{.gpu = run_ahead ? &gpu : nullptr,
                 .pages = name == "window"  ? 7
                          : name == "mixed" ? 24
                                            : 12,
                 .prompt_lookup = guesses == "lookup"};
  if (guesses == "draft") setup.draft = name == "t5" ? tiny_t5() : tiny_llama(R"(, "rope_theta": 3000)");
  const auto engine = start(model, setup);

  const auto client = [&](int seed) {
    std::mt19937 random(seed);
    for (int round = 0; round < 5; ++round) {
      const Tokens prompt = joined(random_tokens(int(random() % 70), int(random() % 2)),
                                   random_tokens(1 + int(random() % 9), int(random())));
      GenerateOptions options{.max_new_tokens = 1 + int(random() % 100), .seed = random()};
      if (random() % 2 == 0) options.temperature = 0.7F;
      if (random() % 4 == 0) options.repetition_penalty = 1.3F;
      if (random() % 3 == 0) options.eos_token_ids = {int32_t(random() % kVocabulary)};
      const engine::Ticket ticket = engine->submit(jobs_for(*engine, {prompt, prompt}, options));
      if (random() % 5 == 0) {
        ticket.take(Clock::now() + std::chrono::microseconds(random() % 2000));
        continue;
      }
      const Tokens alone = generate_alone(model, prompt, options);
      for (const Generated& reply : finish(ticket, 2))
        EXPECT_EQ(reply.tokens, alone) << seed << ", round " << round;
    }
  };
  std::vector<std::future<void>> clients;
  for (int seed = 0; seed < 6; ++seed) clients.push_back(std::async(std::launch::async, client, seed));
  for (auto& done : clients) done.get();

  const Metrics metrics = settled(*engine);
  EXPECT_EQ(metrics.pages_in_use, 0);
  EXPECT_EQ(metrics.running + metrics.waiting, 0);
  EXPECT_LE(metrics.pages_allocated, setup.pages);
}

INSTANTIATE_TEST_SUITE_P(Scheduler, Crowd,
                         testing::Combine(testing::Values("llama", "window", "mixed", "dynamic", "long",
                                                          "t5"),
                                          testing::Bool(), testing::Values("none", "lookup", "draft")));

TEST(Scheduler, RunsAheadUnlessTheHostIsNeeded) {
  Rig gpu;
  const auto engine = start(tiny_llama(), {.gpu = &gpu});
  generate(*engine, {{1, 2, 3}}, {.max_new_tokens = 20, .repetition_penalty = 1.2});
  EXPECT_EQ(gpu.unseen_tokens, 0);
  generate(*engine, {{1, 2, 3}}, {.max_new_tokens = 20});
  EXPECT_EQ(gpu.unseen_tokens, 19);
  EXPECT_EQ(settled(*engine).steps, 40);
}

TEST(Scheduler, SequencesThatOutgrowTheCacheArePreemptedAndResume) {
  const Checkpoint model = tiny_llama();
  Rig gpu{.most_pages = 8};
  const auto engine = start(model, {.gpu = &gpu});
  const std::vector<Tokens> prompts = {random_tokens(5, 1), random_tokens(9, 2), random_tokens(20, 3)};
  const GenerateOptions options{.max_new_tokens = 150, .temperature = 1, .seed = 5};
  const auto replies = generate(*engine, prompts, options);
  for (size_t i = 0; i < prompts.size(); ++i)
    EXPECT_EQ(replies[i].tokens, generate_alone(model, prompts[i], options));
  EXPECT_GT(settled(*engine).preemptions, 0);
  EXPECT_THAT([&] { generate(*engine, {random_tokens(300, 4)}, options); },
              fails_with(ErrorKind::kOutOfMemory, "no memory left"));
  EXPECT_EQ(settled(*engine).pages_in_use, 0);
}

TEST(Scheduler, ATurnReusesTheOneBefore) {
  const Checkpoint model = tiny_llama();
  const auto engine = start(model);
  const GenerateOptions options{.max_new_tokens = 10};
  const Tokens first = random_tokens(50, 1);
  const Tokens second =
      joined(joined(first, generate(*engine, {first}, options)[0].tokens), random_tokens(7, 2));
  const Generated reply = generate(*engine, {second}, options)[0];
  EXPECT_EQ(reply.cached, 59);  // the last token of a reply is never fed back
  EXPECT_EQ(reply.tokens, generate_alone(model, second, options));
}

TEST(Scheduler, AnEncodedTextIsReusedOnlyWhole) {
  const auto engine = start(tiny_t5());
  const Tokens text = random_tokens(40, 1);
  EXPECT_EQ(generate(*engine, {text}, {.max_new_tokens = 3})[0].cached, 0);
  EXPECT_EQ(generate(*engine, {text}, {.max_new_tokens = 3})[0].cached, 40);
  EXPECT_EQ(generate(*engine, {joined(text, {1})}, {.max_new_tokens = 3})[0].cached, 0);
}

TEST(Scheduler, ALongPromptDoesNotStallAStream) {
  std::vector<std::vector<int>> steps;
  Rig gpu{.on_submit = [&](const Batch& batch) {
    steps.emplace_back();
    for (const Span& span : batch.spans) steps.back().push_back(span.length);
  }};
  const auto engine = start(tiny_llama(), {.gpu = &gpu});
  generate(*engine, {random_tokens(4, 1), random_tokens(200, 2)}, {.max_new_tokens = 30});
  settled(*engine);
  EXPECT_THAT(steps[0], testing::ElementsAre(4, 20));
  for (int step = 1; step < 8; ++step) EXPECT_THAT(steps[step], testing::ElementsAre(1, 23));
}

TEST(Scheduler, AWindowFreesOldPages) {
  const Checkpoint model = model_named("window");
  const GenerateOptions options{.max_new_tokens = 150};
  const Tokens prompt = random_tokens(200, 1);
  EXPECT_EQ(generate(*start(model, {.pages = 3}), {prompt}, options)[0].tokens,
            generate_alone(model, prompt, options));
}

TEST(Scheduler, APromptPastTheCacheIsRefusedWithBothLengths) {
  const auto engine = start(tiny_llama(), {.pages = 2});
  EXPECT_THAT([&] { generate(*engine, {random_tokens(70, 1)}, {}); },
              fails_with(ErrorKind::kInvalidArgument, "has 70 tokens, but the context holds 64"));
  EXPECT_EQ(generate(*engine, {random_tokens(60, 1)}, {})[0].tokens.size(), 4U);
}

TEST(Engine, AFullQueueRefusesMoreAndACancelledJobLeavesIt) {
  std::promise<void> gate;
  Rig gpu{.on_submit = [opened = gate.get_future().share()](const Batch&) { opened.wait(); }};
  const auto engine = start(tiny_llama(), {.gpu = &gpu, .max_sequences = 1, .max_queue = 1});
  const GenerateOptions options{.max_new_tokens = 5};
  const engine::Ticket running = engine->submit(jobs_for(*engine, {{1}}, options));
  const engine::Ticket waiting = engine->submit(jobs_for(*engine, {{2}}, options));
  EXPECT_THAT([&] { jobs_for(*engine, {{3}}, options); }, fails_with(ErrorKind::kBusy, "queue is full"));
  waiting.cancel();
  gate.set_value();
  finish(running, 1);
  EXPECT_EQ(settled(*engine).generated_tokens, 5);
}

TEST(Engine, ALostDeviceFailsItsRequestsAndIsLoadedAgain) {
  const Checkpoint model = tiny_llama();
  const GenerateOptions options{.max_new_tokens = 5};
  const Tokens prompt = random_tokens(40, 1), expected = generate_alone(model, prompt, options);
  for (int step = 0; step < 6; ++step) {
    Rig gpu;
    const auto engine = start(model, {.gpu = &gpu});
    gpu.submits_until_lost = step;
    gpu.loads_to_fail = 1000;
    EXPECT_THAT([&] { generate(*engine, {prompt}, options); }, fails_with(ErrorKind::kDevice, "was lost"));
    EXPECT_FALSE(engine->metrics().healthy);
    EXPECT_THAT([&] { generate(*engine, {prompt}, options); }, fails_with(ErrorKind::kDevice, "still away"));
    gpu.loads_to_fail = 0;
    EXPECT_EQ(generate(*engine, {prompt}, options)[0].tokens, expected);
    EXPECT_TRUE(engine->metrics().healthy);
    EXPECT_EQ(engine->metrics().reloads, 1);
  }
}

TEST(Engine, LogitsThatAreNotFiniteFailOnlyTheirRequest) {
  Checkpoint model = tiny_llama();
  Tensor& table = model.tensors.at("model.embed_tokens.weight");
  std::vector<float> values = table.to_floats();
  values[0] = std::numeric_limits<float>::quiet_NaN();
  table = make_tensor(table.name, table.shape, values);
  const auto engine = start(model);
  const GenerateOptions options{.max_new_tokens = 40, .logit_bias = {{0, engine::kBanned}}};
  const engine::Ticket sound = engine->submit(jobs_for(*engine, {{5}}, options));
  EXPECT_THAT(([&] { generate(*engine, {{5, 0}}, options); }), fails_with(ErrorKind::kDevice, "not finite"));
  EXPECT_EQ(finish(sound, 1)[0].tokens, generate_alone(model, {5}, options));
  EXPECT_TRUE(settled(*engine).healthy);
}

}  // namespace
}  // namespace plancha::test

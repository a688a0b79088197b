// One request neither starves nor fails another.
#include <sys/wait.h>
#include <unistd.h>

#include <future>

#include "engine/stepper.h"
#include "text/support.h"

namespace plancha::test {
namespace {

using engine::Job;
using testing::Each;
using testing::HasSubstr;

const GenerateOptions kTwoTokens{.max_new_tokens = 2};

std::vector<Tokens> prompts(int count, int length) {
  std::vector<Tokens> all;
  for (int seed = 0; seed < count; ++seed) all.push_back(random_tokens(length, 100 + seed));
  return all;
}

// With a step at a time, as on the CPU, and with one queued ahead.
class Sharing : public testing::TestWithParam<DeviceKind> {
 protected:
  Checkpoint model_ = tiny_llama(R"(, "max_position_embeddings": 5000)");
  std::vector<int> rows_;  // of each step
  Rig rig_{.kind = GetParam(), .on_submit = [this](const Batch& batch) { rows_.push_back(batch.rows()); }};

  Stepper make(int max_sequences = 256, models::BuildOptions options = {}) {
    return {models::build_network(model_, std::move(options)),
            pretended_gpu(rig_),
            {.precision = Precision::kFloat32, .max_sequences = max_sequences, .prompt_lookup = false}};
  }

  void expect_solo_replies(const Stepper::Call& call, const std::vector<Tokens>& texts,
                           const GenerateOptions& options) {
    for (size_t i = 0; i < texts.size(); ++i)
      EXPECT_EQ(call.replies[i].tokens, generate_alone(model_, texts[i], options)) << call.error;
  }

  // A step for each token, and one that is queued before the last is seen.
  void expect_two_tokens_at_once(Stepper& stepper) {
    const Stepper::Call& call = stepper.add({{7, 8, 9}}, kTwoTokens);
    EXPECT_LE(stepper.finish(call), (model_.config.get<std::string>("model_type") == "t5" ? 3 : 1) * 3);
    expect_solo_replies(call, {{7, 8, 9}}, kTwoTokens);
  }
};

TEST_P(Sharing, ALonePromptGetsFullSteps) {
  Stepper stepper = make();
  EXPECT_EQ(stepper.finish(stepper.add(prompts(1, 240), {.max_new_tokens = 1})), 10);
  EXPECT_THAT(rows_, Each(24));
}

TEST_P(Sharing, TwoTokensPassLongPrompts) {
  Stepper stepper = make();
  const auto& first = stepper.add({random_tokens(4000, 1)}, kTwoTokens);
  stepper.add({random_tokens(4000, 2)}, kTwoTokens);
  stepper.advance(3);
  expect_two_tokens_at_once(stepper);
  // One that is too long for its share of a step gets every other step.
  EXPECT_LE(stepper.finish(stepper.add(prompts(1, 96), {.max_new_tokens = 1})), 2 * 4 + 1);
  EXPECT_FALSE(first.over());
}

TEST_P(Sharing, NewcomersDoNotStarveALongPrompt) {
  Stepper stepper = make();
  const auto& patient = stepper.add(prompts(1, 240), {.max_new_tokens = 1});
  for (int step = 0; step < 2 * 10 + 1; ++step) {
    for (const int seed : {2 * step, 2 * step + 1})
      stepper.add({random_tokens(20, seed)}, {.max_new_tokens = 1});
    stepper.advance();
  }
  EXPECT_TRUE(patient.over());
}

TEST_P(Sharing, RequestsThatComeTogetherComputeACommonPrefixOnce) {
  Stepper stepper = make();
  std::vector<Tokens> texts;
  std::vector<const Stepper::Call*> calls;
  for (int length = 400; length > 396; --length)
    calls.push_back(&stepper.add({texts.emplace_back(random_tokens(length, 1))}, kTwoTokens));
  int cached = 0;
  for (size_t i = 0; i < calls.size(); ++i) {
    stepper.finish(*calls[i]);
    expect_solo_replies(*calls[i], {texts[i]}, kTwoTokens);
    cached += calls[i]->replies[0].cached;
  }
  EXPECT_GT(cached, 2 * 400);
  EXPECT_EQ(stepper.metrics().cached_tokens, cached);
}

TEST_P(Sharing, ABatchGivesUpPlacesAndCache) {
  const GenerateOptions options{.max_new_tokens = 60};
  for (const auto& [places, pages] : {std::pair(4, 1000), {256, 12}}) {
    rig_.most_pages = pages;
    Stepper stepper = make(places);
    const auto& batch = stepper.add(prompts(12, 30), options);
    stepper.advance(30);
    EXPECT_GT(stepper.metrics().waiting, 0);
    const int64_t preemptions = stepper.metrics().preemptions;
    const auto& pair = stepper.add(prompts(2, 5), {.max_new_tokens = 10});
    EXPECT_LE(stepper.finish(pair), 12);
    EXPECT_GT(stepper.metrics().preemptions, preemptions);
    stepper.finish(batch);
    expect_solo_replies(batch, prompts(12, 30), options);
  }
}

TEST_P(Sharing, APromptThatWaitsForTheCacheIsPassedButNotForEver) {
  rig_.most_pages = 10;
  Stepper stepper = make();
  stepper.finish(stepper.add(prompts(1, 400), kTwoTokens));  // from which it learns the cache's size
  const auto& holder = stepper.add({random_tokens(100, 1)}, {.max_new_tokens = 25});
  const auto& large = stepper.add({random_tokens(240, 2)}, kTwoTokens);
  stepper.advance(8);
  expect_two_tokens_at_once(stepper);
  const auto& passer = stepper.add({random_tokens(70, 3)}, {.max_new_tokens = 150});
  stepper.finish(holder);
  EXPECT_LE(stepper.finish(large), 10 + 3);
  EXPECT_EQ(large.error, "");
  EXPECT_FALSE(passer.over());
}

TEST_P(Sharing, TwoTokensPassABatchOfSourcesOrEmbeddings) {
  model_ = tiny_t5();
  for (const bool embeds : {false, true}) {
    Stepper stepper = make();
    std::vector<Job> jobs = stepper.jobs(prompts(512, 20), kTwoTokens);
    if (embeds)
      for (Job& job : jobs) job = {.source = job.source, .readout = {{0}}};
    const auto& batch = stepper.add(std::move(jobs));
    stepper.advance(3);
    expect_two_tokens_at_once(stepper);
    stepper.finish(batch);
    EXPECT_EQ(batch.finished, 512U);
  }
}

TEST_P(Sharing, AGrammarThatThrowsFailsOnlyItsRequest) {
  Stepper stepper = make();
  const GenerateOptions options{.max_new_tokens = 20};
  const auto& sound = stepper.add(prompts(2, 10), options);
  // Tokens are bytes, and this model has none for letters.
  std::vector<Job> jobs = stepper.jobs({{1, 2}}, options);
  jobs[0].grammar.emplace(text::compile_schema(R"({"const": "12a"})"),
                          text::index_tokens(text::tokenizer_of(text::byte_vocabulary()), kVocabulary),
                          Tokens{0});
  const auto& stuck = stepper.add(std::move(jobs));
  stepper.finish(sound);
  EXPECT_THAT(stuck.replies[0].tokens, testing::Contains('2'));
  EXPECT_NE(stuck.error, "");
  expect_solo_replies(sound, prompts(2, 10), options);
}

// As when a device has no memory for a step, or a user's kernel throws at some input.
TEST_P(Sharing, AStepThatIsRefusedFailsOnlyItsCause) {
  constexpr int32_t kPoison = kVocabulary - 1;
  const GenerateOptions options{.max_new_tokens = 40, .logit_bias = {{kPoison, engine::kBanned}}};
  std::vector<Tokens> texts = prompts(3, 40);
  for (Tokens& text : texts) std::ranges::replace(text, kPoison, 0);
  rig_.refuses = [&](const Batch& batch) { return std::ranges::count(batch.tokens, kPoison) > 0; };
  for (const Checkpoint& model : {tiny_llama(), tiny_t5()}) {
    model_ = model;
    for (int delay = 0; delay < 8; ++delay) {
      Stepper stepper = make();
      const auto &one = stepper.add({texts[0], texts[1]}, options), &other = stepper.add({texts[2]}, options);
      stepper.advance(delay);
      const auto& poisoned = stepper.add({{1, kPoison, 2}}, options);
      for (const auto* call : {&poisoned, &one, &other}) stepper.finish(*call);
      EXPECT_THAT(poisoned.error, HasSubstr("refused"));
      expect_solo_replies(one, {texts[0], texts[1]}, options);
      expect_solo_replies(other, {texts[2]}, options);
      EXPECT_EQ(stepper.metrics().pages_in_use, 0);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Scheduler, Sharing, testing::Values(DeviceKind::kCpu, DeviceKind::kSoftwareGpu),
                         [](const auto& it) { return it.param == DeviceKind::kCpu ? "cpu" : "gpu"; });

TEST(Pace, HoldsTheCpusStepsToAnAmountOfWork) {
  // The tiny model's matrices, taken to have this many numbers in all.
  const auto pace = [](int64_t numbers, DeviceKind kind) {
    models::Network network = models::build_network(tiny_llama(), {});
    for (Tensor& weight : network.program.weights) weight.shape = {numbers / 14};
    return engine::Pace(network, {.kind = kind, .step_rows = kind == DeviceKind::kCpu ? 512 : 2048});
  };
  EXPECT_EQ(pace(1e8, DeviceKind::kCpu).rows(0, true, true), 512);
  EXPECT_EQ(pace(1e9, DeviceKind::kCpu).rows(0, false, false), 192);
  EXPECT_EQ(pace(1e9, DeviceKind::kCpu).rows(0, true, false), 64);
  EXPECT_EQ(pace(7e9, DeviceKind::kCpu).rows(0, false, false), 96);
  EXPECT_EQ(pace(7e9, DeviceKind::kCpu).rows(0, true, true), 32);
  EXPECT_EQ(pace(1e8, DeviceKind::kCpu).rows(1 << 24, false, false), 32);
  EXPECT_EQ(pace(7e9, DeviceKind::kDiscreteGpu).rows(1 << 24, true, false), 2048);
  EXPECT_EQ(pace(7e9, DeviceKind::kDiscreteGpu).rows(0, true, true), 512);
}

TEST(Engine, ADraftReadsALongPromptAStepAtATime) {
  std::vector<int> rows;
  Rig gpu{.on_submit = [&](const Batch& batch) { rows.push_back(batch.rows()); }};
  const auto engine = start(tiny_llama(), {.gpu = &gpu, .draft = tiny_llama()});
  generate(*engine, {random_tokens(240, 1)}, {.max_new_tokens = 40});
  EXPECT_GT(settled(*engine).accepted_tokens, 0);
  // After the model's ten steps of prompt, the draft's alternate with its tokens.
  for (int step = 10; step < 28; ++step) EXPECT_EQ(rows[step], step % 2 == 0 ? 24 : 1) << step;
}

TEST(Engine, TheQueueCountsCallsAndNotTheirJobs) {
  std::promise<void> gate;
  Rig gpu{.on_submit = [opened = gate.get_future().share()](const Batch&) { opened.wait(); }};
  const auto engine = start(tiny_llama(), {.gpu = &gpu, .max_sequences = 1, .max_queue = 1});
  const engine::Ticket batch = engine->submit(jobs_for(*engine, prompts(512, 3), kTwoTokens));
  const engine::Ticket more = engine->submit(jobs_for(*engine, prompts(512, 3), kTwoTokens), &batch);
  EXPECT_NO_THROW(engine->check_queue());
  gate.set_value();
}

TEST(Engine, ATicketInAForkedChildThrows) {
  std::promise<void> gate;
  Rig gpu{.on_submit = [opened = gate.get_future().share()](const Batch&) { opened.wait(); }};
  const auto engine = start(tiny_llama(), {.gpu = &gpu});
  const engine::Ticket ticket = engine->submit(jobs_for(*engine, {{1}}, kTwoTokens));
  const pid_t child = fork();
  if (child == 0) {
    const auto throws = fails_with(ErrorKind::kUnsupported, "forked");
    const bool right = testing::Value([&] { ticket.take({}); }, throws) &&
                       testing::Value([&] { ticket.wait([] { _exit(2); }); }, throws);
    ticket.cancel();
    _exit(right ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  gate.set_value();
  EXPECT_EQ(finish(ticket, 1)[0].tokens.size(), 2U);
}

}  // namespace
}  // namespace plancha::test

// Models whose layers keep different tokens, or whose keys depend on the text's length.
#include <random>

#include "backends/footprint.h"
#include "engine/ledger.h"
#include "engine/lockstep.h"
#include "engine/stepper.h"

namespace plancha::test {
namespace {

constexpr int kContext = 32768;

// By the rows in a step.
class FiveWindowsToOne : public testing::TestWithParam<int> {
 protected:
  Stepper stepper_{models::build_network(tiny_mixed(1024, 5, 2 * kContext), {}), ledger({GetParam()})};

  // Returns the prompt and its reply.
  Tokens turn(const Tokens& prompt, int new_tokens, testing::Matcher<int> cached) {
    const auto& call = stepper_.add({prompt}, {.max_new_tokens = new_tokens});
    stepper_.finish(call);
    EXPECT_EQ(call.replies[0].tokens, cold_reply(prompt, new_tokens));
    EXPECT_THAT(call.replies[0].cached, cached);
    return joined(prompt, call.replies[0].tokens);
  }

  void expect_under_a_quarter() {
    Program all_full = models::build_network(tiny_mixed(1024, 5), {}).program;
    for (CacheLayer& layer : all_full.cache_layers) layer.window = 0;
    const int64_t full = cache_bytes(all_full, Precision::kFloat32, kContext, {0, 6});
    const int64_t held = stepper_.metrics().pages_allocated * stepper_.metrics().page_bytes;
    RecordProperty("percent", std::to_string(100.0 * double(held) / double(full)));
    EXPECT_LT(held, full / 4);
  }
};

TEST_P(FiveWindowsToOne, ALongTextHoldsAQuarterAndNextTurnsReadOnlyWhatIsNew) {
  Tokens text = turn(random_tokens(kContext - 300, 1), 100, 0);
  text = turn(joined(text, random_tokens(50, 2)), 50, kContext - 201);
  // A template rewrites the reply's last tokens.
  const int kept = int(text.size()) - 70;
  text = turn(joined(without_last(text, 70), Tokens(120, (text[kept] + 1) % kVocabulary)), 50, kept);
  EXPECT_EQ(std::ssize(text), kContext);
  expect_under_a_quarter();
}

TEST_P(FiveWindowsToOne, ManyTurnsLeaveNoOldWindowsBehind) {
  Tokens text;
  for (int round = 0; round < 16; ++round)
    text = turn(joined(text, random_tokens(2048 - 20, round)), 20, std::max(int(text.size()) - 1, 0));
  expect_under_a_quarter();
}

TEST_P(FiveWindowsToOne, ATurnMayDropALongReply) {
  const Tokens prompt = random_tokens(kContext - 1500, 1);
  turn(prompt, 1500, 0);
  turn(joined(without_last(prompt, 3), random_tokens(40, 2)), 5, testing::Ge(kContext - 1503));
  expect_under_a_quarter();
}

TEST_P(FiveWindowsToOne, TheWindowsAfterASystemPromptAreKeptOnceTheyHaveBeenMissed) {
  const Tokens system = random_tokens(3200, 1);
  for (int user = 0; user < 4; ++user)
    turn(joined(system, Tokens(9000, user)), 2, user < 2 ? testing::Matcher<int>(testing::_) : 3200);
}

TEST_P(FiveWindowsToOne, ATextPastTheIdleLimitOutlastsOtherRequests) {
  // Its full layer alone has more pages than the default keeps idle in all groups.
  Stepper stepper(models::build_network(tiny_mixed(1024, 1, 2 * kContext), {}), ledger({GetParam()}));
  const Tokens text = random_tokens(kContext + 8000, 1);
  for (const Tokens& prompt : {text, random_tokens(3000, 2)})
    stepper.finish(stepper.add({prompt}, {.max_new_tokens = 1}));
  const auto& next = stepper.add({joined(text, {1, 2})}, {.max_new_tokens = 1});
  stepper.finish(next);
  EXPECT_EQ(next.replies[0].cached, std::ssize(text));
}

INSTANTIATE_TEST_SUITE_P(Windows, FiveWindowsToOne, testing::Values(512, 4096));

// Conversations that fork, rewind, guess and leave early crowd a cache that is far too small for them.
TEST(Windows, EveryReplyIsThatOfAColdRun) {
  for (uint32_t seed = 0; seed < 40; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](size_t limit) { return int(random() % limit); };
    const models::Network network = models::build_network(tiny_mixed(2 + below(100), 1 + below(3), 2000), {});
    const int64_t page = ledger({})->load(network.program, {})->page_bytes();
    Stepper stepper(network, ledger({8 + below(150)}),
                    {.cache_bytes = (32 + below(100)) * page,
                     .max_sequences = 2 + below(8),
                     .whole_pages = seed % 2 == 0});
    std::vector<Tokens> texts = {{}};
    std::vector<std::pair<const Stepper::Call*, Tokens>> calls;
    for (int round = 0; round < 60; ++round) {
      Tokens prompt = texts[texts.size() - 1 - below(std::min<size_t>(texts.size(), 4))];
      prompt = without_last(prompt, below(2) == 0 ? 0 : below(prompt.size() + 1));
      prompt.resize(std::min<size_t>(prompt.size(), stepper.context() - 200));
      prompt = joined(prompt, random_tokens(1 + below(99), below(1000)));
      const int count = 1 + below(99);
      const auto& call = stepper.add(std::vector(1 + below(3), prompt), {.max_new_tokens = count});
      texts.push_back(joined(prompt, cold_reply(prompt, count)));
      stepper.advance(below(60));
      if (below(6) == 0) {
        call.request->cancel();
      } else {
        calls.emplace_back(&call, cold_reply(prompt, count));
      }
    }
    for (const auto& [call, expected] : calls) {
      stepper.finish(*call);
      for (const Generated& reply : call->replies) ASSERT_EQ(reply.tokens, expected) << seed << call->error;
    }
    stepper.advance(200);
    EXPECT_EQ(stepper.metrics().pages_in_use, 0);
    EXPECT_GT(stepper.metrics().cached_tokens, 0);
  }
}

TEST(Windows, TheContextIsWhatTheFullLayersHaveRoomFor) {
  // Each of two window groups needs 3 pages.
  EXPECT_EQ(start(tiny_mixed(40, 2), {.pages = 6})->context(), 2 * kPageTokens);
  const auto engine = start(tiny_mixed(40, 2), {.pages = 16});
  EXPECT_EQ(engine->context(), 10 * kPageTokens);
  const Tokens prompt = random_tokens(250, 1);
  EXPECT_EQ(generate(*engine, {prompt}, {})[0].tokens,
            generate_alone(tiny_mixed(40, 2), prompt, {.max_new_tokens = 70}));
}

TEST(Windows, BeamsTakeARowEachAndEqualThoseOfOneGroup) {
  const Checkpoint model = tiny_mixed(9, 2);
  std::vector<std::vector<Tokens>> results;
  for (const bool grouped : {true, false}) {
    int rows = 0;
    Rig gpu{.on_submit = [&](const Batch& batch) { rows += batch.rows(); }};
    models::Network network = models::build_network(model, {});
    if (!grouped)
      for (CacheLayer& layer : network.program.cache_layers) layer.group = 0;
    engine::Engine engine(std::move(network), {}, pretended_gpu(gpu), {.scheduler = {Precision::kFloat32}});
    engine::BeamSearch search(
        engine, jobs_for(engine, {random_tokens(200, 1)}, {.max_new_tokens = 80, .num_beams = 3, .n = 3}),
        {});
    while (!search.done()) search.step([] {});
    results.emplace_back();
    for (const Completion& completion : search.results()) results.back().push_back(completion.tokens);
    EXPECT_EQ(rows, 200 + 3 * 79);
  }
  EXPECT_EQ(results[0], results[1]);
}

// With each token from a pass over all before it, by a new engine.
Tokens generate_without_cache(const Checkpoint& model, Tokens text, GenerateOptions options) {
  const auto length = std::ssize(text);
  for (int left = *std::exchange(options.max_new_tokens, 1); left > 0; --left)
    text.push_back(generate_alone(model, text, options)[0]);
  return {text.begin() + length, text.end()};
}

TEST(LongRope, ASequenceIsComputedAgainAtTheSwitchAndEachKindOfPrefixIsReused) {
  const Checkpoint model = tiny_long_rope();
  const GenerateOptions options{.max_new_tokens = 30};
  const Tokens prompt = random_tokens(45, 1), reply = generate_without_cache(model, prompt, options);
  for (const bool drafts : {false, true}) {
    Rig gpu;
    const auto engine = start(model, {.gpu = &gpu, .draft = drafts ? std::optional(model) : std::nullopt});
    EXPECT_EQ(generate(*engine, {prompt}, options)[0].tokens, reply);
    const Tokens text = joined(prompt, reply);
    for (const int length : {50, 60, 61, 75}) {
      const Tokens next(text.begin(), text.begin() + length);
      const Generated again = generate(*engine, {next}, {.max_new_tokens = 3})[0];
      EXPECT_EQ(again.cached, length - 1);
      EXPECT_EQ(again.tokens, generate_without_cache(model, next, {.max_new_tokens = 3}));
    }
  }
}

TEST(DynamicRope, AStretchedPromptIsReusedOnlyAtItsOwnLength) {
  const Checkpoint model =
      tiny_llama(R"(, "max_position_embeddings": 60, "rope_scaling": {"type": "dynamic", "factor": 4})");
  const auto engine = start(model);
  const GenerateOptions options{.max_new_tokens = 20};
  for (const auto& [length, cached] : {std::pair(100, 0), {100, 99}, {101, 0}, {50, 0}, {55, 50}, {70, 0}}) {
    const Generated reply = generate(*engine, {random_tokens(length, 1)}, options)[0];
    EXPECT_EQ(reply.cached, cached) << length;
    EXPECT_EQ(reply.tokens, generate_alone(model, random_tokens(length, 1), options));
  }
}

}  // namespace
}  // namespace plancha::test

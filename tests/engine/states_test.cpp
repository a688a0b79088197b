// Recurrent models: their states, snapshots and prediction layers.
#include <random>

#include "engine/ledger.h"
#include "engine/lockstep.h"
#include "engine/stepper.h"

namespace plancha::test {
namespace {

constexpr int kHybridContext = 40000;

enum class Guesser { kNone, kDraft, kPrediction };

// Conversations that fork, rewind, guess, fail and leave early crowd a cache that is far too small for them.
TEST(States, EveryReplyIsThatOfAColdRun) {
  Metrics all;
  for (uint32_t seed = 0; seed < 60; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](size_t limit) { return int(random() % limit); };
    const auto guesser = Guesser(seed % 3);
    models::Network network = pretended_hybrid(700, guesser == Guesser::kPrediction);
    if (seed % 5 == 0 && guesser != Guesser::kPrediction) {
      network.program.cache_layers.back().window = 2 + below(100);
      assign_cache_groups(network.program.cache_layers);
    }
    const int64_t page = ledger({})->load(network.program, {})->page_bytes();
    Stepper stepper(network,
                    ledger({.step_rows = 8 + below(150),
                            .kind = seed % 4 < 2 ? DeviceKind::kCpu : DeviceKind::kDiscreteGpu,
                            .refuses = [&](const Batch&) { return below(150) == 0; }}),
                    {.cache_bytes = (26 + below(100)) * page,
                     .max_sequences = 2 + below(6),
                     .whole_pages = seed % 2 == 0},
                    guesser == Guesser::kDraft ? std::optional(network) : std::nullopt);
    std::vector<Tokens> texts = {{}};
    std::vector<std::pair<const Stepper::Call*, Tokens>> calls;
    for (int round = 0; round < 40; ++round) {
      Tokens prompt = texts[texts.size() - 1 - below(std::min<size_t>(texts.size(), 4))];
      prompt = without_last(prompt, below(2) == 0 ? 0 : below(prompt.size() + 1));
      prompt.resize(std::min<size_t>(prompt.size(), stepper.context() - 150));
      prompt = joined(prompt, random_tokens(below(99) + (prompt.empty() ? 1 : 0), below(1000)));
      Tokens reply = cold_reply(prompt, 1 + below(50));
      GenerateOptions options{.max_new_tokens = int(reply.size())};
      // An end token comes as a surprise, with a step queued behind it.
      if (below(2) == 0) {
        options = {.max_new_tokens = 50, .eos_token_ids = Tokens{reply.back()}};
        reply.erase(std::ranges::find(reply, reply.back()) + 1, reply.end());
      }
      auto jobs = stepper.jobs(std::vector(1 + below(3), prompt), options);
      for (engine::Job& job : jobs) {
        job.lineage = jobs.front().lineage;
        job.marks = {below(prompt.size()), int(prompt.size()) - below(8)};
      }
      const auto& call = stepper.add(std::move(jobs));
      texts.push_back(joined(prompt, reply));
      stepper.advance(below(60));
      if (below(6) == 0) {
        call.request->cancel();
      } else {
        calls.emplace_back(&call, reply);
      }
    }
    for (const auto& [call, expected] : calls) {
      stepper.finish(*call);
      // A request fails if a step of its own is refused, and what it had been sent is still right.
      ASSERT_THAT(call->error, testing::AnyOf("", "the step was refused")) << seed;
      for (const Generated& reply : call->replies)
        ASSERT_EQ(reply.tokens, call->error.empty()
                                    ? expected
                                    : without_last(expected, int(expected.size() - reply.tokens.size())))
            << seed;
    }
    stepper.advance(200);
    EXPECT_EQ(stepper.metrics().pages_in_use, 0) << seed;
    for (const auto count : {&Metrics::cached_tokens, &Metrics::prompt_tokens, &Metrics::preemptions,
                             &Metrics::drafted_tokens, &Metrics::accepted_tokens})
      all.*count += stepper.metrics().*count;
  }
  EXPECT_GT(all.cached_tokens, all.prompt_tokens / 4);
  EXPECT_GT(all.preemptions, 100);
  EXPECT_GT(all.accepted_tokens, 1000);
  EXPECT_GT(all.drafted_tokens, all.accepted_tokens + 1000);
}

// By whether only whole pages are reused.
class Snapshots : public testing::TestWithParam<bool> {
 protected:
  int rows_ = 0;  // that have been computed
  const LedgerOptions counting_{.refuses = [this](const Batch& batch) {
    rows_ += batch.plan == 0 ? batch.rows() : 0;
    return false;
  }};
  const engine::SchedulerOptions options_{.prompt_lookup = false, .whole_pages = GetParam()};
  Stepper stepper_{pretended_hybrid(kHybridContext), ledger(counting_), options_};

  int reusable(int64_t tokens) const { return int(GetParam() ? tokens - tokens % kPageTokens : tokens); }

  // Returns the tokens that were found in the cache.
  int ask(const Tokens& prompt, int new_tokens, const std::vector<int>& marks = {}, const char* salt = "") {
    auto jobs = stepper_.jobs({prompt}, {.max_new_tokens = new_tokens});
    jobs[0].marks = marks;
    jobs[0].cache_salt = salt;
    rows_ = 0;
    const auto& call = stepper_.add(std::move(jobs));
    stepper_.finish(call);
    EXPECT_EQ(call.replies[0].tokens, cold_reply(prompt, new_tokens));
    EXPECT_EQ(rows_, std::ssize(prompt) - call.replies[0].cached + new_tokens - 1);
    return call.replies[0].cached;
  }
};

TEST_P(Snapshots, ServeTheSamePromptTheNextTurnAndATurnThatDropsTheReply) {
  const Tokens prompt = random_tokens(1000, 1), text = joined(prompt, cold_reply(prompt, 100));
  EXPECT_EQ(ask(prompt, 100), 0);
  EXPECT_EQ(ask(joined(text, {1, 2, 3}), 5), reusable(1099));
  EXPECT_EQ(ask(prompt, 10), reusable(999));
  EXPECT_EQ(ask(joined(without_last(prompt, 4), Tokens(50, (prompt[996] + 1) % kVocabulary)), 5),
            reusable(996));
  EXPECT_EQ(ask(prompt, 10, {}, "salt"), 0);
}

TEST_P(Snapshots, AtMarksOutlastALongRunOfTurns) {
  const Tokens system = random_tokens(4000, 1), question = joined(system, random_tokens(200, 2));
  Tokens text = question;
  for (int round = 0; round < 400; ++round) {
    const int reused = ask(text, 4, {4000, 4200, int(text.size())});
    EXPECT_EQ(reused, round == 0 ? 0 : reusable(std::ssize(text) - 21));
    text = joined(joined(text, cold_reply(text, 4)), random_tokens(20, round));
  }
  EXPECT_EQ(ask(joined(question, Tokens(50, 0)), 1), reusable(4200));
  EXPECT_EQ(ask(joined(system, Tokens(50, 0)), 1), reusable(4000));
  // Older ones have made way.
  EXPECT_LT(stepper_.metrics().pages_allocated, 3 * std::ssize(text) / kPageTokens);
}

TEST_P(Snapshots, AreTakenThroughALongPromptAndWhereTextsWereSeenToPart) {
  const Tokens text = random_tokens(10000, 1);
  ask(text, 1);
  for (const int user : {0, 1})
    EXPECT_EQ(ask(joined(without_last(text, 3600), Tokens(99, user)), 1), user == 0 ? 4096 : 6400);
}

TEST_P(Snapshots, LetSeveralRepliesReadTheirPromptOnce) {
  auto jobs = stepper_.jobs(std::vector(4, random_tokens(2040, 1)), {.max_new_tokens = 5});
  for (engine::Job& job : jobs) job.lineage = jobs[0].lineage;
  stepper_.finish(stepper_.add(std::move(jobs)));
  EXPECT_LT(rows_, 2040 + 200);
}

TEST_P(Snapshots, GiveBeamsARowEach) {
  engine::Engine engine(pretended_hybrid(400), {}, ledger(counting_), {.scheduler = options_});
  const engine::Job prompt = jobs_for(engine, {random_tokens(200, 1)}, {})[0];
  std::vector<Tokens> beams = {{}};
  std::mt19937 random(1);
  for (int step = 0; step < 80; ++step) {
    std::vector<engine::Job> jobs;
    for (const Tokens& beam : beams) {
      engine::Job& job = jobs.emplace_back(engine::continued(prompt, beam));
      job.length_limit = int(job.tokens.size()) + 1;
    }
    finish(engine.submit(std::move(jobs)), beams.size());
    std::vector<Tokens> next;
    for (int32_t token = 0; token < 3; ++token)
      next.push_back(joined(beams[random() % beams.size()], {token}));
    beams = next;
  }
  EXPECT_EQ(rows_, 200 + 3 * 79);
}

TEST_P(Snapshots, LetADraftGoBackWithoutReadingAgain) {
  Stepper stepper(pretended_hybrid(2000), ledger(counting_), options_, pretended_hybrid(2000));
  const Tokens prompt = random_tokens(1000, 1);
  const auto& call = stepper.add({prompt}, {.max_new_tokens = 600});
  EXPECT_LT(stepper.finish(call), 300);
  EXPECT_EQ(call.replies[0].tokens, cold_reply(prompt, 600));
  // Each model reads the text and the guesses.
  EXPECT_LT(rows_, 2 * (1600 + stepper.metrics().drafted_tokens));
}

INSTANTIATE_TEST_SUITE_P(States, Snapshots, testing::Bool(),
                         [](const auto& it) { return it.param ? "whole_pages" : "tokens"; });

TEST(States, WholePagesHideHowMuchOfAGuessIsRight) {
  for (int length = 95; length < 103; ++length) {
    for (int right = 90; right < length + 8; ++right) {
      Stepper stepper(pretended_hybrid(400), ledger({}), {.whole_pages = true});
      const Tokens secret = random_tokens(length, 1);
      stepper.finish(stepper.add({secret}, {.max_new_tokens = 9}));
      Tokens guess = joined(joined(secret, cold_reply(secret, 9)), Tokens(10, 0));
      guess[right] = (guess[right] + 1) % kVocabulary;
      const auto& call = stepper.add({guess}, {.max_new_tokens = 1});
      stepper.finish(call);
      EXPECT_EQ(call.replies[0].cached, right >= 96 ? 96 : length <= 96 ? 64 : 0) << length << " " << right;
    }
  }
}

TEST(States, TheContextLeavesRoomForTwo) {
  const models::Network network = pretended_hybrid(2000);
  const int64_t page = ledger({})->load(network.program, {})->page_bytes();
  EXPECT_THAT([&] { Stepper(network, ledger({}), {.cache_bytes = 6 * page}); },
              fails_with(ErrorKind::kOutOfMemory, "the cache has"));
  Stepper stepper(network, ledger({}), {.cache_bytes = 16 * page});
  EXPECT_EQ(stepper.context(), 10 * kPageTokens);
  const auto& call = stepper.add({random_tokens(250, 1)}, {});
  stepper.finish(call);
  EXPECT_EQ(call.replies[0].tokens, cold_reply(random_tokens(250, 1), 70));
}

// A refused step must not cost the others their states, or they would never get past the cause.
TEST(States, AStepThatIsRefusedFailsOnlyItsCause) {
  for (const DeviceKind kind : {DeviceKind::kCpu, DeviceKind::kDiscreteGpu}) {
    const auto too_far = [](const Span& span) { return span.start + span.length > 500; };
    Stepper stepper(
        pretended_hybrid(2000),
        ledger({24, kind, 4, [&](const Batch& it) { return std::ranges::any_of(it.spans, too_far); }}));
    const auto& good = stepper.add({random_tokens(100, 1)}, {.max_new_tokens = 300});
    const auto& bad = stepper.add({random_tokens(600, 2)}, {});
    EXPECT_LT(stepper.finish(good), 320);
    EXPECT_EQ(good.replies[0].tokens, cold_reply(random_tokens(100, 1), 300));
    EXPECT_EQ(bad.error, "the step was refused");
  }
}

TEST(Prediction, GivesFourTokensAStepWhenItIsRightAndReadsEachTokenOnce) {
  int read = 0;
  const auto count = [&](const Batch& batch) { return read += batch.plan > 0 ? batch.rows() : 0, false; };
  Stepper stepper(pretended_hybrid(2000, true),
                  ledger({.step_rows = 300, .misses = 1 << 30, .refuses = count}), {.prompt_lookup = false});
  const Tokens prompt = random_tokens(1000, 1);
  const auto& call = stepper.add({prompt}, {.max_new_tokens = 401});
  EXPECT_EQ(stepper.finish(call), 4 + 100);
  EXPECT_EQ(call.replies[0].tokens, cold_reply(prompt, 401));
  EXPECT_EQ(read, 1397 + 2 * 100);
}

TEST(Prediction, RestsWhileItDoesNotPay) {
  Stepper stepper(pretended_hybrid(2000, true), ledger({.misses = 1}), {.prompt_lookup = false});
  const auto& call = stepper.add({{1, 2, 3}}, {.max_new_tokens = 1500});
  stepper.finish(call);
  EXPECT_EQ(call.replies[0].tokens, cold_reply({1, 2, 3}, 1500));
  EXPECT_THAT(stepper.metrics().drafted_tokens / 3, testing::AllOf(testing::Gt(20), testing::Lt(1500 / 25)));
}

}  // namespace
}  // namespace plancha::test

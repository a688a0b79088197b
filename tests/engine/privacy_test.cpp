// What one client can learn of another's prompt from the cache.
#include "engine/fixtures.h"
#include "engine/lockstep.h"

namespace plancha::test {
namespace {

// Counts the rows that are computed, which is what a client could time.
class Privacy : public testing::Test {
 protected:
  int rows_ = 0;
  Rig gpu_{.on_submit = [this](const Batch& batch) { rows_ += batch.rows(); }};

  // The cached tokens that a prompt is told of, and the rows that it takes.
  std::pair<int, int> probe(engine::Engine& engine, const Tokens& prompt, const std::string& salt = "",
                            int new_tokens = 1) {
    rows_ = 0;
    auto jobs = jobs_for(engine, {prompt}, {.max_new_tokens = new_tokens});
    jobs[0].cache_salt = salt;
    const int cached = finish(engine.submit(std::move(jobs)), 1)[0].cached;
    settled(engine);
    return {cached, rows_};
  }
};

TEST_F(Privacy, SaltsShareNothing) {
  const Tokens prompt = random_tokens(70, 1);
  for (const Checkpoint& model : {tiny_llama(), tiny_t5()}) {
    const auto engine = start(model, {.gpu = &gpu_, .draft = model});
    const auto cold = probe(*engine, prompt, "a", 10);
    EXPECT_EQ(cold.first, 0);
    for (const std::string& salt : {std::string(), std::string("b"), std::string("a\0", 2)})
      EXPECT_EQ(probe(*engine, prompt, salt, 10), cold);
    EXPECT_GE(probe(*engine, prompt, "a", 10).first, 69);
  }
}

TEST_F(Privacy, WholePagesHideHowMuchOfAGuessIsRight) {
  const auto engine = start(tiny_llama(), {.gpu = &gpu_, .whole_pages = true});
  const Tokens secret = random_tokens(90, 1);
  probe(*engine, secret);
  for (const int right : {1, 31, 32, 33, 63, 64, 65, 89}) {
    Tokens guess = secret;
    guess[right] = (guess[right] + 1) % kVocabulary;
    const int whole = right / kPageTokens * kPageTokens;
    EXPECT_EQ(probe(*engine, guess), std::pair(whole, 90 - whole));
  }
}

TEST_F(Privacy, WholePagesCostAJobsOwnContinuationNothing) {
  std::vector<int> rows;
  for (const bool whole_pages : {false, true}) {
    const auto engine = start(tiny_llama(), {.gpu = &gpu_, .whole_pages = whole_pages});
    rows_ = 0;
    const auto prompts = [&](int seed, int beams) {
      return jobs_for(*engine, {random_tokens(40, seed)}, {.max_new_tokens = 70, .num_beams = beams});
    };
    engine::generate_in_lockstep(*engine, prompts(1, 1), {}, [] {});
    for (engine::BeamSearch search(*engine, prompts(2, 3), {}); !search.done();) search.step([] {});
    rows.push_back(rows_);
  }
  EXPECT_THAT(rows, testing::Each(40 + 69 + 40 + 3 * 69));
}

}  // namespace
}  // namespace plancha::test

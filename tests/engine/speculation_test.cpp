#include <cmath>

#include "engine/fixtures.h"
#include "engine/prompt_lookup.h"

namespace plancha::test {
namespace {

TEST(PromptLookup, ContinuesAQuotation) {
  Tokens text = random_tokens(100, 1);
  const Tokens rest(text.begin() + 45, text.begin() + 50), quoted(text.begin() + 30, text.begin() + 45);
  text.insert(text.end(), quoted.begin(), quoted.end());
  engine::PromptLookup lookup;
  lookup.observe(text);
  EXPECT_EQ(lookup.guess(text, 5), rest);
}

TEST(PromptLookup, BacksOffWhereRepeatsMeanNothing) {
  // With four kinds of token, matches are everywhere, and a guess is right one time in four.
  Tokens text = random_tokens(3000, 1);
  for (int32_t& token : text) token %= 4;
  engine::PromptLookup lookup;
  int offers = 0;
  for (size_t length = 1000; length <= text.size(); ++length) {
    lookup.observe(std::span(text).first(length));
    offers += lookup.promising() ? 1 : 0;
  }
  EXPECT_LT(offers, 2000 / 20);
}

class Speculation : public testing::TestWithParam<bool> {
 protected:
  Checkpoint model_ = tiny_llama();
  Rig gpu_;

  std::unique_ptr<engine::Engine> start_guessing() {
    // The draft is the model with other frequencies, so it is often right and often wrong.
    const auto draft = GetParam() ? std::optional(tiny_llama(R"(, "rope_theta": 100)")) : std::nullopt;
    return start(model_, {.gpu = &gpu_, .prompt_lookup = true, .draft = draft});
  }
};

// Two tokens are favoured, so that the text repeats itself.
const std::map<int32_t, float> kFewTokens = {{3, 8.0F}, {4, 8.0F}};

TEST_P(Speculation, GivesTheSameTokensInFewerSteps) {
  for (const float temperature : {0.0F, 0.3F}) {
    const GenerateOptions options{
        .max_new_tokens = 300, .temperature = temperature, .seed = 1, .logit_bias = kFewTokens};
    const auto engine = start_guessing();
    const Tokens prompt = random_tokens(10, 1);
    EXPECT_EQ(generate(*engine, {prompt}, options)[0].tokens, generate_alone(model_, prompt, options));
    const Metrics metrics = settled(*engine);
    EXPECT_GT(metrics.accepted_tokens, 10);
    EXPECT_GT(metrics.drafted_tokens, metrics.accepted_tokens);
    EXPECT_EQ(metrics.steps, 300 - metrics.accepted_tokens);
  }
}

// With other seeds the tokens differ, and their distribution must not.
TEST_P(Speculation, LeavesTheDistributionUnchanged) {
  constexpr int kRuns = 1000, kLength = 4;
  const auto guessing = start_guessing(), plain = start(model_);
  Tokens prompt;
  for (int i = 0; i < 10; ++i) prompt.insert(prompt.end(), {3, 4, 4});
  std::map<Tokens, std::array<double, 2>> counts;
  for (int run = 0; run < 2 * kRuns; ++run) {
    const GenerateOptions options{
        .max_new_tokens = kLength, .top_k = 2, .seed = run, .logit_bias = kFewTokens};
    ++counts[generate(run % 2 == 0 ? *guessing : *plain, {prompt}, options)[0].tokens][run % 2];
  }
  double chi_square = 0;
  for (const auto& [tokens, count] : counts)
    chi_square += std::pow(count[0] - count[1], 2) / (count[0] + count[1]);
  const auto freedom = double(counts.size() - 1);
  EXPECT_GT(freedom, 7);
  EXPECT_LT(chi_square, freedom + 4 * std::sqrt(2 * freedom));
  EXPECT_GT(settled(*guessing).accepted_tokens, kRuns / 10);
}

INSTANTIATE_TEST_SUITE_P(Guessers, Speculation, testing::Bool(),
                         [](const auto& it) { return it.param ? "draft" : "lookup"; });

}  // namespace
}  // namespace plancha::test

#include "engine/host_sampling.h"

#include <random>

#include "backends/reference.h"
#include "engine/fixtures.h"

namespace plancha::test {
namespace {

using engine::kBanned;

TEST(HostSampling, ChoosesAsTheSampleOpDoes) {
  std::mt19937 random(1);
  for (uint64_t key = 0; key < 600; ++key) {
    std::normal_distribution<float> normal(0, key % 2 == 0 ? 1 : 4);
    std::vector<float> logits(301);
    for (float& logit : logits) logit = key % 7 == 0 ? std::round(normal(random)) : normal(random);
    Sampling sampling{.temperature = float(random() % 4) / 2,
                      .top_k = std::array{0, 1, 20, 999}[random() % 4],
                      .top_p = std::array{1.0F, 0.9F, 0.3F}[random() % 3],
                      .min_p = std::array{0.0F, 0.1F}[random() % 2],
                      .key = engine::mix(0, key),
                      .alternatives = 5};
    for (int32_t token = 3; token < 301; token += key % 5 == 0 ? 1 : 9)
      sampling.adjustments.push_back({token, 1, kBanned});
    const Choice expected = reference_choice(logits, sampling);
    engine::apply_adjustments(sampling.adjustments, logits);
    const Choice choice = engine::choose_token(logits, sampling);
    ASSERT_EQ(choice.chosen.token, expected.chosen.token) << key;
    EXPECT_NEAR(choice.chosen.log_probability, expected.chosen.log_probability, 1e-5);
    EXPECT_TRUE(std::ranges::equal(choice.alternatives, expected.alternatives, {}, &Candidate::token,
                                   &Candidate::token));
  }
}

TEST(HostSampling, ChoosesNothingFromScoresThatAreBannedOrNotNumbers) {
  for (const auto& scores : {std::vector{kBanned, kBanned}, {1, -kBanned}, {1, std::nanf("")}})
    EXPECT_EQ(engine::choose_token(scores, {.temperature = 1}).chosen.token, -1);
}

}  // namespace
}  // namespace plancha::test

#include <cmath>

#include "engine/fixtures.h"

namespace plancha::test {
namespace {

using engine::kBanned;
using testing::ElementsAre;
using testing::FieldsAre;

engine::Rules rules(const GenerateOptions& options, std::string_view defaults = "{}") {
  return engine::make_rules(options, Config::parse(defaults, "generation_config.json"), kVocabulary);
}

TEST(Rules, OptionsWinOverTheModelsDefaults) {
  const char* defaults =
      R"({"do_sample": true, "temperature": 0.5, "top_p": 0.75, "eos_token_id": [2, 7, 900]})";
  EXPECT_EQ(rules({}, defaults).filters.temperature, 0.5F);
  EXPECT_EQ(rules({.temperature = 2}, defaults).filters.top_p, 0.75F);
  EXPECT_EQ(rules({.do_sample = false, .temperature = 2}, defaults).filters.temperature, 0);
  EXPECT_THAT(rules({}, defaults).end_tokens, ElementsAre(2, 7));
  EXPECT_THAT(rules({.eos_token_ids = Tokens()}, defaults).end_tokens, ElementsAre());
}

TEST(Rules, AFilterTurnsSamplingOn) {
  EXPECT_EQ(rules({}).filters.temperature, 0);
  EXPECT_EQ(rules({.top_k = 5}).filters.temperature, 1);
}

TEST(Rules, EachTokenGetsOneAdjustment) {
  const engine::Rules all = rules({.min_new_tokens = 5,
                                   .repetition_penalty = 2,
                                   .no_repeat_ngram_size = 2,
                                   .eos_token_ids = Tokens{1},
                                   .presence_penalty = 1,
                                   .frequency_penalty = 0.25,
                                   .logit_bias = {{4, 10}, {8, 3}}});
  const Tokens history = {9, 3, /* generated: */ 4, 4, 9};
  EXPECT_THAT(all.sampling(history, 2, 3, 0).adjustments,
              ElementsAre(FieldsAre(1, 1, kBanned), FieldsAre(3, 2, kBanned), FieldsAre(4, 2, 8.5),
                          FieldsAre(8, 1, 3), FieldsAre(9, 2, -1.25)));
}

TEST(Rules, RefusesByName) {
  EXPECT_THAT([] { rules({.top_p = 1.5}); }, fails_with(ErrorKind::kInvalidArgument, "top_p"));
  EXPECT_THAT([] { rules({.temperature = NAN}); }, fails_with(ErrorKind::kInvalidArgument, "temperature"));
  EXPECT_THAT(([] { rules({.logit_bias = {{kVocabulary, 1}}}); }),
              fails_with(ErrorKind::kInvalidArgument, "logit_bias"));
  EXPECT_THAT([] { rules({}, R"({"typical_p": 0.5})"); }, fails_with(ErrorKind::kUnsupported, "typical_p"));
  EXPECT_NO_THROW(rules({}, R"({"typical_p": 1.0, "bad_words_ids": null})"));
}

}  // namespace
}  // namespace plancha::test

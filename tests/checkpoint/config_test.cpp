#include "checkpoint/config.h"

#include "checkpoint/grilly.h"
#include "checkpoint/support.h"

namespace plancha {
namespace {

using testing::ElementsAre;

TEST(Config, ReadsWhatTransformersWrites) {
  const Config config = Config::parse(
      "\xEF\xBB\xBF"
      R"({"width": 64.0, "eos": 2, "ends": [2, 3], "window": null, "limit": -Infinity, "name": "NaN \" [", "rope": {"factor": 8}})",
      "config.json");
  EXPECT_EQ(config.get<int>("width"), 64);
  EXPECT_THAT(config.get<std::vector<int>>("eos"), ElementsAre(2));
  EXPECT_THAT(config.get<std::vector<int>>("ends"), ElementsAre(2, 3));
  EXPECT_EQ(config.get<int>("window", 7), 7);
  EXPECT_TRUE(config.is_null("window"));
  EXPECT_FALSE(config.is_null("absent"));
  EXPECT_EQ(config.get<std::string>("name"), "NaN \" [");
  EXPECT_EQ(config.get("rope").get<float>("factor"), 8);
  EXPECT_THAT(config.keys(), ElementsAre("ends", "eos", "name", "rope", "width"));
}

TEST(Config, ErrorsNameFileAndKey) {
  const Config config =
      Config::parse(R"({"rope": {"ids": [1, "x"], "big": 3e9, "half": 0.5}})", "a.json").get("rope");
  EXPECT_THAT([&] { config.get<int>("theta"); }, fails_with("a.json: rope.theta is missing"));
  EXPECT_THAT([&] { config.get<std::vector<int>>("ids"); }, fails_with("rope.ids.1 must be a number"));
  EXPECT_THAT([&] { config.get<int>("big"); }, fails_with("rope.big must be a smaller number"));
  EXPECT_THAT([&] { config.get<int>("half"); }, fails_with("must be a whole number"));
  EXPECT_THAT([&] { config.get("half").has("x"); }, fails_with("rope.half must be a JSON object"));
  EXPECT_THAT([] { Config::parse("{", "a.json"); }, fails_with("a.json: not valid JSON"));
  EXPECT_THAT([] { Config::parse("1e999", "a.json"); }, fails_with("too large"));
  EXPECT_THAT([] { Config::parse(std::string(1 << 20, '['), "a.json"); }, fails_with("nested"));
}

TEST(GrillyConfig, KeepsEachFamilysOwnKeys) {
  for (
      const char* text :
      {R"({"model_type": "llama", "hidden_size": 60, "rms_norm_eps": 0.25, "hidden_act": "gelu", "rope_scaling": {"factor": 2}})",
       R"({"model_type": "gpt2", "n_embd": 54, "n_layer": 2, "layer_norm_epsilon": 0.25, "activation_function": "gelu_new"})",
       R"({"model_type": "distilbert", "dim": 54, "n_layers": 2, "hidden_dim": 77, "activation": "relu"})",
       R"({"model_type": "t5", "d_model": 50, "d_kv": 14, "tie_word_embeddings": false})"}) {
    const Config original = Config::parse(text, "config.json"), restored = from_grilly(to_grilly(original));
    for (const std::string& key : original.keys())
      EXPECT_EQ(restored.get(key).dump(), original.get(key).dump()) << key;
  }
}

TEST(GrillyConfig, ADefaultThetaNeverHidesTheRealOne) {
  const Config config = from_grilly(Config::parse(
      R"({"architecture": {"rope_theta": 10000}, "extra": {"rope_parameters": {"rope_theta": 500000}}})",
      "g.json"));
  EXPECT_FALSE(config.has("rope_theta"));
  EXPECT_EQ(config.get("rope_parameters").get<float>("rope_theta"), 500000);
}

}  // namespace
}  // namespace plancha

// The families' numbers are held to transformers' in tests/python. These are their refusals.
#include "engine/fixtures.h"
#include "models/files.h"

namespace plancha::test {
namespace {

auto building(const Checkpoint& checkpoint, Task task = Task::kAuto) {
  return [=] { models::build_network(checkpoint, {task}); };
}

TEST(Models, EveryTensorMustBeThereInItsShapeAndBeUsed) {
  Checkpoint model = tiny_llama();
  model.tensors["model.layers.0.mlp.up_proj.bias"] = model.tensors.at("model.norm.weight");
  EXPECT_THAT(building(model),
              fails_with(ErrorKind::kBadFile, "no use for the tensor model.layers.0.mlp.up_proj.bias"));
  model.tensors.erase("lm_head.weight");
  EXPECT_THAT(building(model), fails_with(ErrorKind::kBadFile, "lm_head.weight is missing"));
  EXPECT_THAT(building(tiny_llama(R"(, "intermediate_size": 28)")),
              fails_with(ErrorKind::kBadFile, "has shape [27, 20], but the config implies [28, 20]"));
}

TEST(Models, WhatIsNotImplementedIsRefusedByName) {
  for (const auto& [key, value] :
       std::map<std::string, std::string>{{"hidden_act", R"("mish")"},
                                          {"rope_scaling", R"({"type": "spiral"})"},
                                          {"partial_rotary_factor", "0.5"},
                                          {"quantization_config", R"({"bits": 4})"},
                                          {"layer_types", R"(["chunked", "chunked"])"},
                                          {"model_type", R"("mamba")"}})
    EXPECT_THAT(building(tiny_llama(", \"" + key + "\": " + value)),
                fails_with(ErrorKind::kUnsupported, key));
  EXPECT_THAT(building(tiny_llama(R"(, "is_causal": false)"), Task::kCausalLM),
              fails_with(ErrorKind::kUnsupported, "is_causal"));
  EXPECT_THAT(building(tiny_t5(), Task::kMaskedLM),
              fails_with(ErrorKind::kUnsupported, "'t5' has no masked-lm head"));
}

TEST(Models, AConfigAloneShowsWhatCannotRun) {
  const auto checking = [](const Config& config) { return [=] { models::check_supported(config); }; };
  for (const auto& [settings, cause] : std::map<std::string, std::string>{
           {R"("model_type": "deepseek_v3", "kv_lora_rank": 512)", "it has latent attention"},
           {R"("model_type": "mamba2", "state_size": 128)", "it has Mamba layers"},
           {R"("model_type": "llama4", "text_config": {"num_local_experts": 16})",
            "it has another kind of experts"},
           {R"("model_type": "bloom")", "these are: llama, mistral"},
           {R"("rope_scaling": {"type": "spiral"})", "'spiral'"}})
    EXPECT_THAT(checking(tiny_llama(", " + settings).config), fails_with(ErrorKind::kUnsupported, cause));
  EXPECT_NO_THROW(checking(tiny_t5().config)());
  EXPECT_NO_THROW(checking(tiny_llama(R"(, "hidden_act": "a kernel of mine")").config)());
}

TEST(Models, AbsurdSizesAreRefused) {
  for (const std::string key : {"hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim",
                                "num_hidden_layers", "vocab_size"})
    for (const std::string value : {"0", "-4", "2000000000"})
      EXPECT_THAT(building(tiny_llama(", \"" + key + "\": " + value)), fails_with(ErrorKind::kBadFile, key));
}

TEST(Models, AStoredCopyOfATiedHeadIsLoadedOnce) {
  Checkpoint model = tiny_llama(R"(, "tie_word_embeddings": true)");
  const size_t apart = models::build_network(model, {}).program.weights.size();
  model.tensors["lm_head.weight"] = model.tensors.at("model.embed_tokens.weight");
  EXPECT_EQ(models::build_network(model, {}).program.weights.size(), apart - 1);
}

}  // namespace
}  // namespace plancha::test

// ELECTRA: BERT with embeddings that may be narrower than its layers, and heads of its own.
#include "models/bert.h"

namespace plancha::models {
namespace {

void write_electra(Blueprint& blueprint) {
  Bert bert(blueprint, {.prefix = "electra",
                        .lm_dense = "generator_predictions.dense",
                        .lm_norm = "generator_predictions.LayerNorm",
                        .lm_decoder = "generator_lm_head",
                        .lm_bias = "generator_lm_head.bias",
                        .pooler = "classifier.dense",
                        .classifier = "classifier.out_proj"});
  bert.embedding_size = blueprint.size("embedding_size");
  bert.lm_activation = bert.pooler_activation = Activation::kGelu;
  // Some published files keep a projection that their equal widths have no use for.
  blueprint.builder.allow_unused({"generator_", "discriminator_predictions.", "embeddings_project."});
  bert.write();
}

// llama.cpp has no ELECTRA, so this form is ours.
GgufForm electra_gguf() {
  GgufForm form = bert_gguf("electra", "ElectraModel");
  form.name_tensors({{"token_embd_proj", "embeddings_project"},
                     {"cls", "classifier.dense"},
                     {"cls.output", "classifier.out_proj", kOther, kTable}});
  form.settings.push_back({"features_length", "embedding_size"});
  form.settings.push_back({"token_type_count", "type_vocab_size"});
  form.write = [](GgufExport& file) {
    file.rename_tensors({{"generator_", "cls."}, {"discriminator_", "cls."}});
    file.require("hidden_act", {"gelu"});
  };
  return under_prefix("electra.", form);
}

}  // namespace

Family electra() {
  return {
      .model_types = {"electra"},
      .write = write_electra,
      .usual_task = Task::kFeatureExtraction,
      .defaults =
          R"({"embedding_size": 128, "hidden_size": 256, "num_hidden_layers": 12, "num_attention_heads": 4,
              "intermediate_size": 1024, "max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12})",
      .gguf = electra_gguf()};
}

}  // namespace plancha::models

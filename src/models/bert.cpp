// BERT, DistilBERT, RoBERTa and XLM-RoBERTa: one network under three sets of names.
#include "models/bert.h"

#include "checkpoint/views.h"

namespace plancha::models {
namespace {

void write_bert(Blueprint& blueprint) { Bert(blueprint, {}).write(); }

void write_distilbert(Blueprint& blueprint) {
  Bert bert(blueprint, {.prefix = "distilbert",
                        .hidden = "dim",
                        .heads = "n_heads",
                        .layers = "n_layers",
                        .intermediate = "hidden_dim",
                        .activation = "activation",
                        .stack = "transformer.layer",
                        .query = "attention.q_lin",
                        .key = "attention.k_lin",
                        .value = "attention.v_lin",
                        .attention_out = "attention.out_lin",
                        .attention_norm = "sa_layer_norm",
                        .up = "ffn.lin1",
                        .down = "ffn.lin2",
                        .norm = "output_layer_norm",
                        .lm_dense = "vocab_transform",
                        .lm_norm = "vocab_layer_norm",
                        .lm_decoder = "vocab_projector",
                        .lm_bias = "vocab_projector.bias",
                        .pooler = "pre_classifier"});
  bert.epsilon = 1e-12F;
  bert.pooler_activation = Activation::kRelu;
  blueprint.network.token_types = 0;
  blueprint.builder.allow_unused({"vocab_"});
  bert.write();
}

void write_roberta(Blueprint& blueprint) {
  Bert bert(blueprint, roberta_names());
  bert.lm_activation = Activation::kGelu;
  bert.skip_positions(blueprint.config.get<int>("pad_token_id", 1));
  bert.write();
}

void read_bert_settings(GgufImport& file) {
  file.expect("attention.causal", false);
  if (file.has("token_types.weight")) {
    file.config["type_vocab_size"] = file.tensors.at("token_types.weight").rows();
    return;
  }
  // DistilBERT has no token types, and a ReLU in its classifier that the file does not record.
  if (file.has("cls.weight"))
    file.metadata.refuse("DistilBERT's classifier", "is not supported in GGUF", ErrorKind::kUnsupported);
  const int64_t width = file.tensors.at("token_embd.weight").columns();
  file.config["type_vocab_size"] = 2;
  file.tensors["token_types.weight"] =
      make_tensor("token_types.weight", {2, width}, std::vector<float>(2 * width));
}

void write_bert_settings(GgufExport& file) {
  file.require("hidden_act", {"gelu"});
  file.require("position_embedding_type", {"absolute"});
  file.require("is_decoder", {false});
  file.setting("attention.causal") = false;
  file.metadata["tokenizer.ggml.token_type_count"] = file.config.get<int>("type_vocab_size", 2);
}

// GGUF stores RoBERTa as BERT, without the rows of its position table that precede the first position.
void write_roberta_settings(GgufExport& file) {
  write_bert_settings(file);
  file.rename_tensors({{"roberta.", ""},
                       {"classifier.dense.", "pooler.dense."},
                       {"classifier.out_proj.", "classifier."},
                       {"lm_head.", "cls."}});
  const int positions = file.network.context;
  file.setting("context_length") = positions;
  Tensor& table = file.tensors.at("embeddings.position_embeddings.weight");
  table = slice_rows(table, file.network.position_rows - positions, positions);
}

// RoBERTa and DistilBERT are stored as this too, with their positions counted from 0.
GgufForm stored_as_bert(void (*write_rest)(GgufExport&)) {
  GgufForm form = bert_gguf("bert", "BertModel");
  form.read = read_bert_settings;
  form.write = write_rest;
  return under_prefix("bert.", form);
}

}  // namespace

BertNames roberta_names() {
  return {.prefix = "roberta",
          .lm_dense = "lm_head.dense",
          .lm_norm = "lm_head.layer_norm",
          .lm_decoder = "lm_head.decoder",
          .lm_bias = "lm_head.bias",
          .pooler = "classifier.dense",
          .classifier = "classifier.out_proj"};
}

Family bert() {
  return {.model_types = {"bert"},
          .write = write_bert,
          .usual_task = Task::kFeatureExtraction,
          .gguf = stored_as_bert(write_bert_settings)};
}

Family distilbert() {
  return {.model_types = {"distilbert"},
          .write = write_distilbert,
          .usual_task = Task::kFeatureExtraction,
          .defaults = R"({"n_layers": 6})"};
}

Family roberta() {
  return {.model_types = {"roberta", "xlm-roberta"},
          .write = write_roberta,
          .usual_task = Task::kFeatureExtraction,
          .gguf = stored_as_bert(write_roberta_settings)};
}

}  // namespace plancha::models

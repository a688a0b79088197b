#pragma once

#include "models/gguf.h"

namespace plancha::models {

/// What a family calls each part of BERT's network.
struct BertNames {
  std::string_view prefix = "bert";
  // In the config.
  std::string_view hidden = "hidden_size", heads = "num_attention_heads", layers = "num_hidden_layers",
                   intermediate = "intermediate_size", activation = "hidden_act";
  // In the base model.
  std::string_view embedding_norm = "embeddings.LayerNorm", stack = "encoder.layer";
  // In a layer. With no `key`, `query` is all three in one matrix; with no `gate`, the MLP is plain.
  std::string_view query = "attention.self.query", key = "attention.self.key", value = "attention.self.value",
                   attention_out = "attention.output.dense", attention_norm = "attention.output.LayerNorm",
                   gate, up = "intermediate.dense", down = "output.dense", norm = "output.LayerNorm";
  // Of masked language modelling.
  std::string_view lm_dense = "cls.predictions.transform.dense",
                   lm_norm = "cls.predictions.transform.LayerNorm", lm_decoder = "cls.predictions.decoder",
                   lm_bias = "cls.predictions.bias";
  // Of sequence classification. With no `pooler`, the base model's is used.
  std::string_view pooler, classifier = "classifier";
};

/// BERT's network, which most encoders vary. A family makes one, sets what differs, and calls write().
class Bert {
 public:
  /// Reads the sizes that all such configs have.
  Bert(Blueprint& blueprint, const BertNames& names, std::string_view usual_activation = "gelu");

  /// Positions count on from this token's id.
  void skip_positions(int pad);
  void write();

  BertNames names;
  const Scope root, model;
  int embedding_size;
  int head_dim = 0;  // by default the hidden size over the heads
  float epsilon;
  AnyActivation activation, lm_activation;
  Activation pooler_activation = Activation::kTanh;
  bool biases = true;          // of the layers' matrices
  AttentionOptions attention;  // for a rotary table or a relative bias

 private:
  Value write_layer(const Scope& layer, Value x) const;
  void write_head(const Vocabulary& tokens) const;

  Blueprint& blueprint_;
  Network& network_;
  const int intermediate_;
};

/// RoBERTa's names for its heads, which MPNet shares.
BertNames roberta_names();

/// How GGUF stores such a network, under BERT's names for its tensors, without the base model's prefix.
GgufForm bert_gguf(std::string_view architecture, std::string_view model_class);
/// Gives that prefix to all but the classifier's, once a family has named its own.
GgufForm under_prefix(std::string_view prefix, GgufForm form);

}  // namespace plancha::models

// MPNet: RoBERTa with no token types, and with one table of T5's relative buckets for all its layers.
#include "models/bert.h"
#include "models/relative_bias.h"

namespace plancha::models {
namespace {

// transformers has these as constants, whatever the config says.
constexpr int kMpnetPad = 1, kMpnetBuckets = 32, kMpnetReach = 128;

void write_mpnet(Blueprint& blueprint) {
  BertNames names = roberta_names();
  names.prefix = "mpnet";
  names.query = "attention.attn.q";
  names.key = "attention.attn.k";
  names.value = "attention.attn.v";
  names.attention_out = "attention.attn.o";
  names.attention_norm = "attention.LayerNorm";
  Bert bert(blueprint, names);
  blueprint.network.token_types = 0;
  bert.lm_activation = Activation::kGelu;
  bert.skip_positions(kMpnetPad);
  const int buckets = blueprint.size("relative_attention_num_buckets");
  blueprint.refuse_if(buckets < kMpnetBuckets, "relative_attention_num_buckets");
  const Tensor table =
      bert.model.tensor("encoder.relative_attention_bias.weight", {buckets, blueprint.network.heads});
  bert.attention.relative_bias =
      bert.model.add(bias_by_offset(table, kMpnetBuckets, kMpnetReach, Mask::kBidirectional));
  bert.write();
}

// llama.cpp has no MPNet, so this form is ours. It keeps the whole table of positions.
GgufForm mpnet_gguf() {
  GgufForm form = bert_gguf("mpnet", "MPNetModel");
  form.name_tensors({{"attn_rel_b", "encoder.relative_attention_bias", kOther, kTable},
                     {"blk.#.attn_q", "encoder.layer.#.attention.attn.q"},
                     {"blk.#.attn_k", "encoder.layer.#.attention.attn.k"},
                     {"blk.#.attn_v", "encoder.layer.#.attention.attn.v", kValue},
                     {"blk.#.attn_output", "encoder.layer.#.attention.attn.o"},
                     {"blk.#.attn_output_norm", "encoder.layer.#.attention.LayerNorm"},
                     {"pooler", "pooler.dense"},
                     {"cls", "classifier.dense"},
                     {"cls.output", "classifier.out_proj", kOther, kTable}});
  form.settings.push_back({"attention.relative_buckets_count", "relative_attention_num_buckets"});
  form.write = [](GgufExport& file) {
    file.rename_tensors({{"lm_head.", "cls."}});
    file.require("hidden_act", {"gelu"});
  };
  return under_prefix("mpnet.", form);
}

}  // namespace

Family mpnet() {
  return {.model_types = {"mpnet"},
          .write = write_mpnet,
          .usual_task = Task::kFeatureExtraction,
          .defaults =
              R"({"vocab_size": 30527, "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
              "intermediate_size": 3072, "max_position_embeddings": 512, "layer_norm_eps": 1e-12,
              "relative_attention_num_buckets": 32})",
          .gguf = mpnet_gguf()};
}

}  // namespace plancha::models

#include "checkpoint/gguf_families.h"

#include <charconv>

#include "base/error.h"
#include "checkpoint/views.h"

namespace plancha {
namespace {

using enum WeightRole::Kind;
using enum GgufTensorName::Layout;
using enum GgufSetting::Kind;

GgufFamily llama_like(std::string_view architecture, std::string_view model_class) {
  return {architecture,
          model_class,
          "model.",
          architecture == "llama",
          {{"context_length", "max_position_embeddings"},
           {"embedding_length", "hidden_size"},
           {"block_count", "num_hidden_layers"},
           {"feed_forward_length", "intermediate_size"},
           {"attention.head_count", "num_attention_heads"},
           {"attention.head_count_kv", "num_key_value_heads", kOptionalSize},
           {"attention.key_length", "head_dim", kOptionalSize},
           {"attention.layer_norm_rms_epsilon", "rms_norm_eps", kReal}},
          {{"token_embd", "model.embed_tokens", kEmbedding},
           {"blk.#.attn_norm", "model.layers.#.input_layernorm"},
           {"blk.#.attn_q", "model.layers.#.self_attn.q_proj", kOther, kRotated},
           {"blk.#.attn_k", "model.layers.#.self_attn.k_proj", kOther, kRotated},
           {"blk.#.attn_v", "model.layers.#.self_attn.v_proj", kValue},
           {"blk.#.attn_q_norm", "model.layers.#.self_attn.q_norm"},
           {"blk.#.attn_k_norm", "model.layers.#.self_attn.k_norm"},
           {"blk.#.attn_output", "model.layers.#.self_attn.o_proj"},
           {"blk.#.ffn_norm", "model.layers.#.post_attention_layernorm"},
           {"blk.#.ffn_gate", "model.layers.#.mlp.gate_proj"},
           {"blk.#.ffn_up", "model.layers.#.mlp.up_proj"},
           {"blk.#.ffn_down", "model.layers.#.mlp.down_proj", kDown},
           {"output_norm", "model.norm"},
           {"output", "lm_head", kHead},
           {"cls.output", "score", kOther, kTable},
           {"rope_freqs", "rope_freqs"}}};
}

GgufFamily gpt2() {
  return {"gpt2",
          "GPT2LMHeadModel",
          "transformer.",
          false,
          {{"context_length", "n_positions"},
           {"embedding_length", "n_embd"},
           {"block_count", "n_layer"},
           {"feed_forward_length", "n_inner", kOptionalSize},
           {"attention.head_count", "n_head"},
           {"attention.layer_norm_epsilon", "layer_norm_epsilon", kReal}},
          {{"token_embd", "transformer.wte", kEmbedding},
           {"position_embd", "transformer.wpe", kOther, kTable},
           {"blk.#.attn_norm", "transformer.h.#.ln_1"},
           {"blk.#.attn_qkv", "transformer.h.#.attn.c_attn", kValue, kTransposed},
           {"blk.#.attn_output", "transformer.h.#.attn.c_proj", kOther, kTransposed},
           {"blk.#.ffn_norm", "transformer.h.#.ln_2"},
           {"blk.#.ffn_up", "transformer.h.#.mlp.c_fc", kOther, kTransposed},
           {"blk.#.ffn_down", "transformer.h.#.mlp.c_proj", kDown, kTransposed},
           {"output_norm", "transformer.ln_f"},
           {"output", "lm_head", kHead}}};
}

// RoBERTa and DistilBERT are stored as this too, with their positions counted from 0.
GgufFamily bert() {
  return {"bert",
          "BertModel",
          "bert.",
          false,
          {{"context_length", "max_position_embeddings"},
           {"embedding_length", "hidden_size"},
           {"block_count", "num_hidden_layers"},
           {"feed_forward_length", "intermediate_size"},
           {"attention.head_count", "num_attention_heads"},
           {"attention.layer_norm_epsilon", "layer_norm_eps", kReal}},
          {{"token_embd", "bert.embeddings.word_embeddings", kEmbedding},
           {"position_embd", "bert.embeddings.position_embeddings", kOther, kTable},
           {"token_types", "bert.embeddings.token_type_embeddings", kOther, kTable},
           {"token_embd_norm", "bert.embeddings.LayerNorm"},
           {"blk.#.attn_q", "bert.encoder.layer.#.attention.self.query"},
           {"blk.#.attn_k", "bert.encoder.layer.#.attention.self.key"},
           {"blk.#.attn_v", "bert.encoder.layer.#.attention.self.value", kValue},
           {"blk.#.attn_output", "bert.encoder.layer.#.attention.output.dense"},
           {"blk.#.attn_output_norm", "bert.encoder.layer.#.attention.output.LayerNorm"},
           {"blk.#.ffn_up", "bert.encoder.layer.#.intermediate.dense"},
           {"blk.#.ffn_down", "bert.encoder.layer.#.output.dense", kDown},
           {"blk.#.layer_output_norm", "bert.encoder.layer.#.output.LayerNorm"},
           {"cls", "bert.pooler.dense"},
           {"cls.output", "classifier", kOther, kTable}}};
}

// Without a gate, Hugging Face's wi_1 is called wi.
GgufFamily t5() {
  return {"t5",
          "T5ForConditionalGeneration",
          "",
          false,
          {{"context_length", "n_positions", kOptionalSize},
           {"embedding_length", "d_model"},
           {"block_count", "num_layers"},
           {"decoder_block_count", "num_decoder_layers", kOptionalSize},
           {"feed_forward_length", "d_ff"},
           {"attention.head_count", "num_heads"},
           {"attention.key_length", "d_kv"},
           {"attention.relative_buckets_count", "relative_attention_num_buckets"},
           {"attention.layer_norm_rms_epsilon", "layer_norm_epsilon", kReal}},
          {{"token_embd", "shared", kEmbedding},
           {"enc.blk.#.attn_norm", "encoder.block.#.layer.0.layer_norm"},
           {"enc.blk.#.attn_q", "encoder.block.#.layer.0.SelfAttention.q"},
           {"enc.blk.#.attn_k", "encoder.block.#.layer.0.SelfAttention.k"},
           {"enc.blk.#.attn_v", "encoder.block.#.layer.0.SelfAttention.v", kValue},
           {"enc.blk.#.attn_o", "encoder.block.#.layer.0.SelfAttention.o"},
           {"enc.blk.#.attn_rel_b", "encoder.block.#.layer.0.SelfAttention.relative_attention_bias", kOther,
            kTable},
           {"enc.blk.#.ffn_norm", "encoder.block.#.layer.1.layer_norm"},
           {"enc.blk.#.ffn_gate", "encoder.block.#.layer.1.DenseReluDense.wi_0"},
           {"enc.blk.#.ffn_up", "encoder.block.#.layer.1.DenseReluDense.wi_1"},
           {"enc.blk.#.ffn_up", "encoder.block.#.layer.1.DenseReluDense.wi"},
           {"enc.blk.#.ffn_down", "encoder.block.#.layer.1.DenseReluDense.wo", kDown},
           {"enc.output_norm", "encoder.final_layer_norm"},
           {"dec.blk.#.attn_norm", "decoder.block.#.layer.0.layer_norm"},
           {"dec.blk.#.attn_q", "decoder.block.#.layer.0.SelfAttention.q"},
           {"dec.blk.#.attn_k", "decoder.block.#.layer.0.SelfAttention.k"},
           {"dec.blk.#.attn_v", "decoder.block.#.layer.0.SelfAttention.v", kValue},
           {"dec.blk.#.attn_o", "decoder.block.#.layer.0.SelfAttention.o"},
           {"dec.blk.#.attn_rel_b", "decoder.block.#.layer.0.SelfAttention.relative_attention_bias", kOther,
            kTable},
           {"dec.blk.#.cross_attn_norm", "decoder.block.#.layer.1.layer_norm"},
           {"dec.blk.#.cross_attn_q", "decoder.block.#.layer.1.EncDecAttention.q"},
           {"dec.blk.#.cross_attn_k", "decoder.block.#.layer.1.EncDecAttention.k"},
           {"dec.blk.#.cross_attn_v", "decoder.block.#.layer.1.EncDecAttention.v", kValue},
           {"dec.blk.#.cross_attn_o", "decoder.block.#.layer.1.EncDecAttention.o"},
           {"dec.blk.#.cross_attn_rel_b", "decoder.block.#.layer.1.EncDecAttention.relative_attention_bias",
            kOther, kTable},
           {"dec.blk.#.ffn_norm", "decoder.block.#.layer.2.layer_norm"},
           {"dec.blk.#.ffn_gate", "decoder.block.#.layer.2.DenseReluDense.wi_0"},
           {"dec.blk.#.ffn_up", "decoder.block.#.layer.2.DenseReluDense.wi_1"},
           {"dec.blk.#.ffn_up", "decoder.block.#.layer.2.DenseReluDense.wi"},
           {"dec.blk.#.ffn_down", "decoder.block.#.layer.2.DenseReluDense.wo", kDown},
           {"dec.output_norm", "decoder.final_layer_norm"},
           {"output", "lm_head", kHead}}};
}

using Column = std::string_view GgufTensorName::*;

std::optional<RenamedTensor> rename(const GgufFamily& family, std::string_view name, Column from, Column to) {
  const size_t dot = name.rfind('.');
  if (dot == name.npos) return std::nullopt;
  for (const GgufTensorName& entry : family.tensors) {
    std::string source(entry.*from), target(entry.*to);
    int layer = 0;
    if (const size_t mark = source.find('#'); mark < dot) {
      std::from_chars(name.data() + mark, name.data() + dot, layer);
      source.replace(mark, 1, std::to_string(layer));
      target.replace(target.find('#'), 1, std::to_string(layer));
    }
    if (source == name.substr(0, dot)) return RenamedTensor{target.append(name.substr(dot)), &entry, layer};
  }
  return std::nullopt;
}

}  // namespace

const GgufFamily* find_gguf_family(std::string_view architecture) {
  static const std::array kFamilies = {llama_like("llama", "LlamaForCausalLM"),
                                       llama_like("qwen2", "Qwen2ForCausalLM"),
                                       llama_like("qwen3", "Qwen3ForCausalLM"),
                                       gpt2(),
                                       bert(),
                                       t5()};
  for (const GgufFamily& family : kFamilies)
    if (family.architecture == architecture) return &family;
  return nullptr;
}

std::optional<RenamedTensor> name_from_gguf(const GgufFamily& family, std::string_view name) {
  return rename(family, name, &GgufTensorName::gguf, &GgufTensorName::hugging_face);
}

std::optional<RenamedTensor> name_for_gguf(const GgufFamily& family, std::string_view name) {
  for (const std::string& full : {std::string(name), std::string(family.prefix).append(name)})
    if (auto renamed = rename(family, full, &GgufTensorName::hugging_face, &GgufTensorName::gguf))
      return renamed;
  return std::nullopt;
}

Tensor reorder_for_rope(const Tensor& tensor, int64_t head_dim, RopeOrder wanted) {
  if (tensor.shape.empty() || head_dim < 2 || head_dim % 2 != 0 || tensor.shape[0] % head_dim != 0)
    fail(ErrorKind::kBadFile, "tensor {} does not divide into RoPE heads of {}", tensor.name, head_dim);
  const auto source_row = [=](int64_t row) {
    const int64_t i = row % head_dim, half = head_dim / 2;
    return row - i + (wanted == RopeOrder::kHalves ? i % half * 2 + i / half : i % 2 * half + i / 2);
  };
  if (tensor.shape.size() > 1) return reorder_rows(tensor, source_row);
  const std::vector<float> bias = tensor.to_floats();
  std::vector<float> reordered(bias.size());
  for (int64_t i = 0; i < std::ssize(bias); ++i) reordered[i] = bias[source_row(i)];
  return make_tensor(tensor.name, tensor.shape, reordered);
}

}  // namespace plancha

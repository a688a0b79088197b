// T5 and Flan-T5. The encoder uses cache layer 0 of its own pages as scratch, and ends by filling every
// layer of those pages with the keys and values that the decoder's cross-attention reads.
#include <cmath>

#include "models/gguf.h"
#include "models/relative_bias.h"

namespace plancha::models {
namespace {

// Relative positions set no limit, and this is eight times the length that T5 was trained at.
constexpr int kDefaultContext = 4096;

struct Shape {
  int hidden, heads, inner, intermediate;
  float epsilon;
  AnyActivation activation;
  bool gated;
};

// The first layer's table of buckets, spread over the offsets from -reach to reach.
Weight relative_bias(const Blueprint& blueprint, const Scope& stack, Mask mask) {
  const int heads = blueprint.network.heads;
  const int buckets = blueprint.size("relative_attention_num_buckets", 32);
  const int reach = blueprint.size("relative_attention_max_distance", 128);
  if (buckets < 4) blueprint.config.refuse("relative_attention_num_buckets", "must be at least 4");
  blueprint.refuse_if(reach <= buckets / 2 || int64_t(reach) * heads > 1 << 22,
                      blueprint.config.has("relative_attention_max_distance")
                          ? "relative_attention_max_distance"
                          : "relative_attention_num_buckets");
  const Tensor table =
      stack.tensor("block.0.layer.0.SelfAttention.relative_attention_bias.weight", {buckets, heads});
  return stack.add(bias_by_offset(table, buckets, reach, mask));
}

Value self_attention(const Scope& block, Value x, const Shape& shape, const AttentionOptions& options) {
  const Scope attention = block / "SelfAttention";
  Value y = block.rms_norm("layer_norm", x, shape.epsilon);
  y = attention.linear({{"q", shape.inner}, {"k", shape.inner}, {"v", shape.inner, WeightRole::kValue}}, y);
  return attention.linear({{"o", shape.hidden}}, attention.attention(y, options), {.residual = x});
}

Value cross_attention(const Scope& block, Value x, const Shape& shape) {
  const Scope attention = block / "EncDecAttention";
  Value y = attention.linear({{"q", shape.inner}}, block.rms_norm("layer_norm", x, shape.epsilon));
  y = attention.attention(
      y, {.heads = shape.heads, .cache_layer = block.layer(), .mask = Mask::kCross, .scale = 1});
  return attention.linear({{"o", shape.hidden}}, y, {.residual = x});
}

Value feed_forward(const Scope& block, Value x, const Shape& shape) {
  const Scope mlp = block / "DenseReluDense";
  const LinearOptions options{.activation = shape.activation, .gated = shape.gated};
  Value y = block.rms_norm("layer_norm", x, shape.epsilon);
  y = shape.gated ? mlp.linear({{"wi_0", shape.intermediate}, {"wi_1", shape.intermediate}}, y, options)
                  : mlp.linear({{"wi", shape.intermediate}}, y, options);
  return mlp.linear({{"wo", shape.hidden, WeightRole::kDown}}, y, {.residual = x});
}

Shape read_shape(const Blueprint& blueprint, int head_dim) {
  const auto kind = blueprint.config.get<std::string>("feed_forward_proj", "relu");
  const bool gated = kind.starts_with("gated-");
  const std::string activation = kind == "gated-gelu" ? "gelu_new" : kind.substr(gated ? 6 : 0);
  return {.hidden = blueprint.network.hidden_size,
          .heads = blueprint.network.heads,
          .inner = blueprint.network.heads * head_dim,
          .intermediate = blueprint.size("d_ff", 2048),
          .epsilon = blueprint.epsilon("layer_norm_epsilon", 1e-6F),
          .activation = blueprint.activation("dense_act_fn", activation),
          .gated = blueprint.config.get<bool>("is_gated_act", gated)};
}

void write_t5(Blueprint& blueprint) {
  const Config& config = blueprint.config;
  Network& network = blueprint.network;
  if (network.task != Task::kSeq2SeqLM && network.task != Task::kFeatureExtraction) blueprint.refuse_task();
  const Scope root = blueprint.builder.root(), encoder = root / "encoder", decoder = root / "decoder";
  const bool decodes = network.generates() || (root.has("decoder") && blueprint.options.sentence == nullptr);
  network.hidden_size = blueprint.size("d_model", 512);
  network.heads = blueprint.size("num_heads", 8);
  network.vocab_size = blueprint.size("vocab_size", 32128);
  network.context = kDefaultContext;
  const int head_dim = blueprint.size("d_kv", 64);
  const int encoder_layers = blueprint.layer_count("num_layers", 6);
  const int decoder_layers = decodes ? blueprint.layer_count("num_decoder_layers", encoder_layers) : 0;
  network.layers = std::max(encoder_layers, decoder_layers);
  for (int layer = 0; layer < std::max(decoder_layers, 1); ++layer)
    blueprint.builder.add_cache_layer({network.heads, head_dim});
  const Shape shape = read_shape(blueprint, head_dim);
  blueprint.builder.allow_unused({"embed_tokens.", "EncDecAttention.relative_attention_bias."});
  if (!decodes) blueprint.builder.allow_unused({"decoder."});

  Stack& source = network.encoder.emplace(Stack{blueprint.builder.begin_plan()});
  const bool tied = config.get<bool>("tie_word_embeddings", true);
  const Vocabulary tokens = vocabulary(
      blueprint, root.has("shared") ? root / "shared" : encoder / "embed_tokens", root / "lm_head", tied);
  AttentionOptions attention{
      .heads = shape.heads, .cache_layer = 0, .mask = Mask::kBidirectional, .scale = 1};
  attention.relative_bias = relative_bias(blueprint, encoder, attention.mask);
  Value x = root.embed(tokens.table);
  for (const Scope& layer : encoder.layers("block", encoder_layers)) {
    source.hidden_states.push_back(x);
    x = self_attention(layer / "layer.0", x, shape, attention);
    x = feed_forward(layer / "layer.1", x, shape);
  }
  x = encoder.rms_norm("final_layer_norm", x, shape.epsilon);
  source.hidden_states.push_back(x);
  if (!decodes) return pooling_head(blueprint, source);
  for (const Scope& layer : decoder.layers("block", decoder_layers)) {
    const Scope cross = layer / "layer.1.EncDecAttention";
    cross.store(cross.linear({{"k", shape.inner}, {"v", shape.inner, WeightRole::kValue}}, x), layer.layer());
  }

  Stack& target = network.decoder.emplace(Stack{blueprint.builder.begin_plan()});
  attention.mask = Mask::kCausal;
  attention.relative_bias = relative_bias(blueprint, decoder, attention.mask);
  x = root.embed(tokens.table);
  for (const Scope& layer : decoder.layers("block", decoder_layers)) {
    target.hidden_states.push_back(x);
    attention.cache_layer = layer.layer();
    x = self_attention(layer / "layer.0", x, shape, attention);
    x = cross_attention(layer / "layer.1", x, shape);
    x = feed_forward(layer / "layer.2", x, shape);
  }
  if (network.generates() && config.get<bool>("scale_decoder_outputs", tied))
    network.last_hidden_scale = std::sqrt(float(shape.hidden));
  const Tensor norm = decoder.tensor("final_layer_norm.weight", {shape.hidden});
  const Weight weight = decoder.add(adjusted(norm, 0, 1 / network.last_hidden_scale));
  decoder_head(blueprint, x, tokens, [&](Value in) { return decoder.rms_norm(weight, in, shape.epsilon); });
}

// The file tells T5 from T5 1.1 and Flan-T5 only by the gate. Without one, Hugging Face's wi_1 is called wi.
void read_t5_settings(GgufImport& file) {
  const bool gated = file.has("enc.blk.0.ffn_gate.weight");
  file.config.update({{"feed_forward_proj", gated ? "gated-gelu" : "relu"},
                      {"scale_decoder_outputs", !gated},
                      {"is_encoder_decoder", true},
                      {"decoder_start_token_id", file.get<int>("decoder_start_token_id", 0)}});
  if (!gated)
    std::erase_if(file.form.tensors, [](const auto& name) { return name.hugging_face.ends_with("wi_1"); });
}

void write_t5_settings(GgufExport& file) {
  file.require("feed_forward_proj", {"relu", "gated-gelu"});
  file.require("relative_attention_max_distance", {128});
  const bool gated = file.config.get<std::string>("feed_forward_proj", "relu") != "relu";
  file.require(file.config.has("scale_decoder_outputs") ? "scale_decoder_outputs" : "tie_word_embeddings",
               {!gated});
  file.setting("context_length") = file.config.get<int>("n_positions", 512);
  file.setting("attention.value_length") = file.config.get<int>("d_kv");
  file.setting("decoder_start_token_id") = file.config.get<int>("decoder_start_token_id", 0);
}

GgufForm t5_gguf() {
  return {.architecture = "t5",
          .model_class = "T5ForConditionalGeneration",
          .settings = {{"context_length", "n_positions", kOptionalSize},
                       {"embedding_length", "d_model"},
                       {"block_count", "num_layers"},
                       {"decoder_block_count", "num_decoder_layers", kOptionalSize},
                       {"feed_forward_length", "d_ff"},
                       {"attention.head_count", "num_heads"},
                       {"attention.key_length", "d_kv"},
                       {"attention.relative_buckets_count", "relative_attention_num_buckets"},
                       {"attention.layer_norm_rms_epsilon", "layer_norm_epsilon", kReal}},
          .tensors = {{"token_embd", "shared", kEmbedding},
                      {"enc.blk.#.attn_norm", "encoder.block.#.layer.0.layer_norm"},
                      {"enc.blk.#.attn_q", "encoder.block.#.layer.0.SelfAttention.q"},
                      {"enc.blk.#.attn_k", "encoder.block.#.layer.0.SelfAttention.k"},
                      {"enc.blk.#.attn_v", "encoder.block.#.layer.0.SelfAttention.v", kValue},
                      {"enc.blk.#.attn_o", "encoder.block.#.layer.0.SelfAttention.o"},
                      {"enc.blk.#.attn_rel_b",
                       "encoder.block.#.layer.0.SelfAttention.relative_attention_bias", kOther, kTable},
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
                      {"dec.blk.#.attn_rel_b",
                       "decoder.block.#.layer.0.SelfAttention.relative_attention_bias", kOther, kTable},
                      {"dec.blk.#.cross_attn_norm", "decoder.block.#.layer.1.layer_norm"},
                      {"dec.blk.#.cross_attn_q", "decoder.block.#.layer.1.EncDecAttention.q"},
                      {"dec.blk.#.cross_attn_k", "decoder.block.#.layer.1.EncDecAttention.k"},
                      {"dec.blk.#.cross_attn_v", "decoder.block.#.layer.1.EncDecAttention.v", kValue},
                      {"dec.blk.#.cross_attn_o", "decoder.block.#.layer.1.EncDecAttention.o"},
                      {"dec.blk.#.cross_attn_rel_b",
                       "decoder.block.#.layer.1.EncDecAttention.relative_attention_bias", kOther, kTable},
                      {"dec.blk.#.ffn_norm", "decoder.block.#.layer.2.layer_norm"},
                      {"dec.blk.#.ffn_gate", "decoder.block.#.layer.2.DenseReluDense.wi_0"},
                      {"dec.blk.#.ffn_up", "decoder.block.#.layer.2.DenseReluDense.wi_1"},
                      {"dec.blk.#.ffn_up", "decoder.block.#.layer.2.DenseReluDense.wi"},
                      {"dec.blk.#.ffn_down", "decoder.block.#.layer.2.DenseReluDense.wo", kDown},
                      {"dec.output_norm", "decoder.final_layer_norm"},
                      {"output", "lm_head", kHead}},
          .read = read_t5_settings,
          .write = write_t5_settings};
}

}  // namespace

Family t5() {
  return {.model_types = {"t5"}, .write = write_t5, .usual_task = Task::kSeq2SeqLM, .gguf = t5_gguf()};
}

}  // namespace plancha::models

#include "models/bert.h"

namespace plancha::models {

Bert::Bert(Blueprint& blueprint, const BertNames& names, std::string_view usual_activation)
    : names(names),
      root(blueprint.builder.root()),
      model(blueprint.builder.base(names.prefix)),
      epsilon(blueprint.epsilon("layer_norm_eps", 1e-12F)),
      activation(blueprint.activation(names.activation, usual_activation)),
      lm_activation(activation),
      blueprint_(blueprint),
      network_(blueprint.network),
      intermediate_(blueprint.size(names.intermediate, 3072)) {
  const Config& config = blueprint.config;
  if (network_.generates()) blueprint.refuse_task();
  blueprint.refuse_if(config.get<bool>("is_decoder", false), "is_decoder");
  blueprint.refuse_if(config.get<std::string>("position_embedding_type", "absolute") != "absolute",
                      "position_embedding_type");
  embedding_size = network_.hidden_size = blueprint.size(names.hidden, 768);
  network_.heads = blueprint.size(names.heads, 12);
  network_.layers = blueprint.layer_count(names.layers, 12);
  network_.vocab_size = blueprint.size("vocab_size", 30522);
  network_.context = network_.position_rows = blueprint.size("max_position_embeddings", 512);
  network_.token_types = blueprint.size("type_vocab_size", 2);
  attention = {.heads = network_.heads, .mask = Mask::kBidirectional};
  blueprint.builder.allow_unused({"pooler.", "cls.", "embeddings.token_type_ids"});
}

void Bert::skip_positions(int pad) {
  if (pad < 0 || pad >= network_.position_rows - 1)
    blueprint_.config.refuse("pad_token_id", "leaves no positions");
  network_.position_pad = pad;
  network_.context -= pad + 1;
}

Value Bert::write_layer(const Scope& layer, Value x) const {
  const int hidden = network_.hidden_size, inner = network_.heads * head_dim;
  Value y =
      names.key.empty()
          ? layer.linear({{names.query, 3 * inner}}, x, {.bias = biases})
          : layer.linear({{names.query, inner}, {names.key, inner}, {names.value, inner, WeightRole::kValue}},
                         x, {.bias = biases});
  y = layer.linear({{names.attention_out, hidden}}, layer.attention(y, attention),
                   {.bias = biases, .residual = x});
  x = layer.layer_norm(names.attention_norm, y, epsilon);

  const LinearOptions widening{.bias = biases, .activation = activation, .gated = !names.gate.empty()};
  y = widening.gated ? layer.linear({{names.gate, intermediate_}, {names.up, intermediate_}}, x, widening)
                     : layer.linear({{names.up, intermediate_}}, x, widening);
  y = layer.linear({{names.down, hidden, WeightRole::kDown}}, y, {.bias = biases, .residual = x});
  return layer.layer_norm(names.norm, y, epsilon);
}

void Bert::write_head(const Vocabulary& tokens) const {
  Stack& stack = *network_.encoder;
  pooling_head(blueprint_, stack);
  Value x = *stack.selected;
  const auto dense = [&](const Scope& scope, std::string_view name, int width, const AnyActivation& after) {
    return scope.linear({{name, width, {}}}, x, {.bias = true, .activation = after});
  };
  const auto pooled = [&] { return dense(model, "pooler.dense", network_.hidden_size, Activation::kTanh); };
  switch (network_.task) {
    case Task::kFeatureExtraction:
      if (!stack.head && model.has("pooler.dense")) stack.head = pooled();
      break;
    case Task::kSequenceClassification:
      x = names.pooler.empty() ? pooled()
                               : dense(root, names.pooler, network_.hidden_size, pooler_activation);
      stack.head = label_head(blueprint_, root, names.classifier, x, true);
      break;
    case Task::kTokenClassification:
      stack.head = label_head(blueprint_, root, "classifier", x, true);
      break;
    case Task::kQuestionAnswering:
      stack.head = answer_head(blueprint_, x);
      break;
    case Task::kMaskedLM: {
      x = root.layer_norm(names.lm_norm, dense(root, names.lm_dense, embedding_size, lm_activation), epsilon);
      const Scope decoder = root / names.lm_decoder;
      const std::vector<int64_t> shape = {network_.vocab_size};
      const Weight bias =
          decoder.has("bias") ? decoder.weight("bias", shape) : root.weight(names.lm_bias, shape);
      stack.head = root.linear({*tokens.head, bias}, x);
      break;
    }
    default:
      blueprint_.refuse_task();
  }
}

void Bert::write() {
  if (head_dim == 0) head_dim = blueprint_.even_head_dim(names.heads);
  attention.cache_layer = blueprint_.builder.add_cache_layer({network_.heads, head_dim});
  Stack& stack = network_.encoder.emplace(Stack{blueprint_.builder.begin_plan()});
  const Scope embeddings = model / "embeddings";
  const Vocabulary tokens =
      vocabulary(blueprint_, embeddings / "word_embeddings", root / names.lm_decoder,
                 blueprint_.config.get<bool>("tie_word_embeddings", true), embedding_size);
  const auto table = [&](std::string_view name, int rows) {
    return rows > 0 ? std::optional((embeddings / name).weight("weight", {rows, embedding_size}))
                    : std::nullopt;
  };
  const auto positions = table("position_embeddings", network_.position_rows);
  Value x = embeddings.embed(tokens.table, positions, table("token_type_embeddings", network_.token_types));
  x = model.layer_norm(names.embedding_norm, x, epsilon);
  if (embedding_size != network_.hidden_size)
    x = model.linear({{"embeddings_project", network_.hidden_size}}, x, {.bias = true});
  stack.hidden_states.push_back(x);
  for (const Scope& layer : model.layers(names.stack, network_.layers))
    stack.hidden_states.push_back(x = write_layer(layer, x));
  write_head(tokens);
}

GgufForm under_prefix(std::string_view prefix, GgufForm form) {
  form.prefix = prefix;
  for (GgufTensorName& name : form.tensors)
    if (!name.hugging_face.starts_with("classifier")) name.hugging_face.insert(0, prefix);
  return form;
}

GgufForm bert_gguf(std::string_view architecture, std::string_view model_class) {
  return {.architecture = architecture,
          .model_class = model_class,
          .settings = {{"context_length", "max_position_embeddings"},
                       {"embedding_length", "hidden_size"},
                       {"block_count", "num_hidden_layers"},
                       {"feed_forward_length", "intermediate_size"},
                       {"attention.head_count", "num_attention_heads"},
                       {"attention.layer_norm_epsilon", "layer_norm_eps", kReal}},
          .tensors = {{"token_embd", "embeddings.word_embeddings", kEmbedding},
                      {"position_embd", "embeddings.position_embeddings", kOther, kTable},
                      {"token_types", "embeddings.token_type_embeddings", kOther, kTable},
                      {"token_embd_norm", "embeddings.LayerNorm"},
                      {"blk.#.attn_q", "encoder.layer.#.attention.self.query"},
                      {"blk.#.attn_k", "encoder.layer.#.attention.self.key"},
                      {"blk.#.attn_v", "encoder.layer.#.attention.self.value", kValue},
                      {"blk.#.attn_output", "encoder.layer.#.attention.output.dense"},
                      {"blk.#.attn_output_norm", "encoder.layer.#.attention.output.LayerNorm"},
                      {"blk.#.ffn_up", "encoder.layer.#.intermediate.dense"},
                      {"blk.#.ffn_down", "encoder.layer.#.output.dense", kDown},
                      {"blk.#.layer_output_norm", "encoder.layer.#.output.LayerNorm"},
                      {"cls", "pooler.dense"},
                      {"cls.output", "classifier", kOther, kTable}}};
}

}  // namespace plancha::models

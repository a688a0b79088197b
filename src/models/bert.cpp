// BERT, DistilBERT, RoBERTa and XLM-RoBERTa: one network under three sets of names.
#include "checkpoint/views.h"
#include "models/gguf.h"

namespace plancha::models {
namespace {

struct Names {
  std::string_view prefix;
  std::string_view hidden, heads, layers, intermediate, activation;  // in the config
  std::string_view stack, query, key, value, attention_out, attention_norm, up, down, norm;
  std::string_view lm_dense, lm_norm, lm_decoder, lm_bias;
  std::string_view pooler, classifier;  // of sequence classification
};

// clang-format off
constexpr Names kBert = {
    "bert",
    "hidden_size", "num_attention_heads", "num_hidden_layers", "intermediate_size", "hidden_act",
    "encoder.layer", "attention.self.query", "attention.self.key", "attention.self.value",
    "attention.output.dense", "attention.output.LayerNorm",
    "intermediate.dense", "output.dense", "output.LayerNorm",
    "cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm",
    "cls.predictions.decoder", "cls.predictions.bias",
    "pooler.dense", "classifier"};
constexpr Names kDistilBert = {
    "distilbert",
    "dim", "n_heads", "n_layers", "hidden_dim", "activation",
    "transformer.layer", "attention.q_lin", "attention.k_lin", "attention.v_lin",
    "attention.out_lin", "sa_layer_norm",
    "ffn.lin1", "ffn.lin2", "output_layer_norm",
    "vocab_transform", "vocab_layer_norm",
    "vocab_projector", "vocab_projector.bias",
    "pre_classifier", "classifier"};
// clang-format on
constexpr Names kRoberta = [] {
  Names names = kBert;
  names.prefix = "roberta";
  names.lm_dense = "lm_head.dense";
  names.lm_norm = "lm_head.layer_norm";
  names.lm_decoder = "lm_head.decoder";
  names.lm_bias = "lm_head.bias";
  names.pooler = "classifier.dense";
  names.classifier = "classifier.out_proj";
  return names;
}();

void write_head(Blueprint& blueprint, const Names& names, const Vocabulary& tokens,
                const AnyActivation& activation, float epsilon) {
  const Scope root = blueprint.builder.root(), model = blueprint.builder.base(names.prefix);
  Stack& stack = *blueprint.network.encoder;
  pooling_head(blueprint, stack);
  Value x = *stack.selected;
  const auto dense = [&](const Scope& scope, std::string_view name, const AnyActivation& after) {
    return scope.linear({{name, blueprint.network.hidden_size, {}}}, x, {.bias = true, .activation = after});
  };
  switch (blueprint.network.task) {
    case Task::kFeatureExtraction:
      if (!stack.head && model.has(kBert.pooler)) stack.head = dense(model, kBert.pooler, Activation::kTanh);
      break;
    case Task::kSequenceClassification:
      x = dense(&names == &kBert ? model : root, names.pooler,
                &names == &kDistilBert ? Activation::kRelu : Activation::kTanh);
      stack.head = label_head(blueprint, root, names.classifier, x, true);
      break;
    case Task::kTokenClassification:
      stack.head = label_head(blueprint, root, "classifier", x, true);
      break;
    case Task::kQuestionAnswering:
      stack.head = answer_head(blueprint, x);
      break;
    case Task::kMaskedLM: {
      x = dense(root, names.lm_dense, &names == &kRoberta ? Activation::kGelu : activation);
      x = root.layer_norm(names.lm_norm, x, epsilon);
      const Scope decoder = root / names.lm_decoder;
      const std::vector<int64_t> shape = {blueprint.network.vocab_size};
      const Weight bias =
          decoder.has("bias") ? decoder.weight("bias", shape) : root.weight(names.lm_bias, shape);
      stack.head = root.linear({*tokens.head, bias}, x);
      break;
    }
    default:
      blueprint.refuse_task();
  }
}

void write_bert(Blueprint& blueprint) {
  const Config& config = blueprint.config;
  Network& network = blueprint.network;
  const auto type = config.get<std::string>("model_type");
  const Names& names = type == "bert" ? kBert : type == "distilbert" ? kDistilBert : kRoberta;
  if (network.generates()) blueprint.refuse_task();
  blueprint.refuse_if(config.get<bool>("is_decoder", false), "is_decoder");
  blueprint.refuse_if(config.get<std::string>("position_embedding_type", "absolute") != "absolute",
                      "position_embedding_type");

  const int hidden = network.hidden_size = blueprint.size(names.hidden, 768);
  const int heads = network.heads = blueprint.size(names.heads, 12);
  const int intermediate = blueprint.size(names.intermediate, 3072);
  const AnyActivation activation = blueprint.activation(names.activation, "gelu");
  const float epsilon = &names == &kDistilBert ? 1e-12F : blueprint.epsilon("layer_norm_eps", 1e-12F);
  const int cache_layer = blueprint.builder.add_cache_layer({heads, blueprint.even_head_dim(names.heads)});
  network.layers = blueprint.layer_count(names.layers, &names == &kDistilBert ? 6 : 12);
  network.vocab_size = blueprint.size("vocab_size", 30522);
  network.context = network.position_rows = blueprint.size("max_position_embeddings", 512);
  if (&names != &kDistilBert) network.token_types = blueprint.size("type_vocab_size", 2);
  if (&names == &kRoberta) {
    const int pad = config.get<int>("pad_token_id", 1);
    if (pad < 0 || pad >= network.position_rows - 1) config.refuse("pad_token_id", "leaves no positions");
    network.position_pad = pad;
    network.context -= pad + 1;
  }

  const Scope model = blueprint.builder.base(names.prefix), embeddings = model / "embeddings";
  blueprint.builder.allow_unused({"pooler.", "cls.", "vocab_", "embeddings.token_type_ids"});
  Stack& stack = network.encoder.emplace(Stack{blueprint.builder.begin_plan()});
  const Vocabulary tokens =
      vocabulary(blueprint, embeddings / "word_embeddings", blueprint.builder.root() / names.lm_decoder,
                 config.get<bool>("tie_word_embeddings", true));
  const Weight positions = embeddings.weight("position_embeddings.weight", {network.position_rows, hidden});
  std::optional<Weight> types;
  if (network.token_types > 0)
    types = embeddings.weight("token_type_embeddings.weight", {network.token_types, hidden});
  Value x = embeddings.layer_norm("LayerNorm", embeddings.embed(tokens.table, positions, types), epsilon);
  stack.hidden_states.push_back(x);
  for (const Scope& layer : model.layers(names.stack, network.layers)) {
    Value y =
        layer.linear({{names.query, hidden}, {names.key, hidden}, {names.value, hidden, WeightRole::kValue}},
                     x, {.bias = true});
    y = layer.attention(y, {.heads = heads, .cache_layer = cache_layer, .mask = Mask::kBidirectional});
    y = layer.linear({{names.attention_out, hidden}}, y, {.bias = true, .residual = x});
    x = layer.layer_norm(names.attention_norm, y, epsilon);

    y = layer.linear({{names.up, intermediate}}, x, {.bias = true, .activation = activation});
    y = layer.linear({{names.down, hidden, WeightRole::kDown}}, y, {.bias = true, .residual = x});
    x = layer.layer_norm(names.norm, y, epsilon);
    stack.hidden_states.push_back(x);
  }
  write_head(blueprint, names, tokens, activation, epsilon);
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
  const int positions = file.network.context, unused = file.network.position_rows - positions;
  file.setting("context_length") = positions;
  for (const auto& [stored_name, tensor] : std::exchange(file.tensors, {})) {
    std::string name = stored_name;
    for (const auto& [from, to] : {KeyPair("roberta.", ""),
                                   {"classifier.dense.", "pooler.dense."},
                                   {"classifier.out_proj.", "classifier."},
                                   {"lm_head.", "cls."}})
      if (name.starts_with(from)) name.replace(0, from.size(), to);
    const bool is_positions = name == "embeddings.position_embeddings.weight";
    file.tensors.emplace(name, is_positions ? slice_rows(tensor, unused, positions) : tensor);
  }
}

// RoBERTa and DistilBERT are stored as this too, with their positions counted from 0.
GgufForm bert_gguf(void (*write_rest)(GgufExport&)) {
  return {.architecture = "bert",
          .model_class = "BertModel",
          .prefix = "bert.",
          .settings = {{"context_length", "max_position_embeddings"},
                       {"embedding_length", "hidden_size"},
                       {"block_count", "num_hidden_layers"},
                       {"feed_forward_length", "intermediate_size"},
                       {"attention.head_count", "num_attention_heads"},
                       {"attention.layer_norm_epsilon", "layer_norm_eps", kReal}},
          .tensors = {{"token_embd", "bert.embeddings.word_embeddings", kEmbedding},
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
                      {"cls.output", "classifier", kOther, kTable}},
          .read = read_bert_settings,
          .write = write_rest};
}

}  // namespace

Family bert() {
  return {.model_types = {"bert"},
          .write = write_bert,
          .usual_task = Task::kFeatureExtraction,
          .gguf = bert_gguf(write_bert_settings)};
}

Family distilbert() {
  return {.model_types = {"distilbert"}, .write = write_bert, .usual_task = Task::kFeatureExtraction};
}

Family roberta() {
  return {.model_types = {"roberta", "xlm-roberta"},
          .write = write_bert,
          .usual_task = Task::kFeatureExtraction,
          .gguf = bert_gguf(write_roberta_settings)};
}

}  // namespace plancha::models

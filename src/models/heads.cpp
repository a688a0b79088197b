#include "base/error.h"
#include "models/family.h"

namespace plancha::models {

Vocabulary vocabulary(Blueprint& blueprint, const Scope& table, const Scope& head, bool tied) {
  const Network& network = blueprint.network;
  const std::vector<int64_t> shape = {network.vocab_size, network.hidden_size};
  // Of two tied tensors, a file may keep either.
  const Tensor tokens =
      (tied && !table.has("weight") && head.has("weight") ? head : table).tensor("weight", shape);
  if (!network.generates() && network.task != Task::kMaskedLM)
    return {table.add(tokens, WeightRole::kEmbedding)};
  if (!tied || head.has("weight")) {
    const Tensor matrix = head.tensor("weight", shape);
    if (!tied || !same_bytes(tokens, matrix))
      return {table.add(tokens, WeightRole::kEmbedding), head.add(matrix, WeightRole::kHead)};
  }
  const Weight both = table.add(tokens, WeightRole::kHead);
  return {both, both};
}

void pooling_head(Blueprint& blueprint, Stack& stack) {
  const SentenceModules* sentence = blueprint.options.sentence;
  const bool max = sentence != nullptr && sentence->pooling == SentencePooling::kMax;
  Value x = blueprint.builder.root().select(stack.hidden_states.back(), max ? Pooling::kMax : Pooling::kMean);
  stack.selected = x;
  if (sentence == nullptr) return;
  for (const DenseModule& dense : sentence->dense) {
    const Scope module = blueprint.builder.adopt(dense.path, dense.tensors);
    std::optional<Value> residual;
    if (dense.residual)
      residual = module.width(x) == dense.outputs ? x : module.linear({{"residual", dense.outputs, {}}}, x);
    x = module.linear({{"linear", dense.outputs, {}}}, x,
                      {.bias = dense.bias, .activation = dense.activation, .residual = residual});
  }
  stack.head = x;
}

Value label_head(Blueprint& blueprint, const Scope& scope, std::string_view name, Value in, bool bias) {
  const auto names = blueprint.config.get<Config>("id2label", {});
  const int stated =
      names.keys().empty() ? blueprint.config.get<int>("num_labels", -1) : int(names.keys().size());
  const auto count = int((scope / name).tensor("weight", {stated, scope.width(in)}).rows());
  for (int label = 0; label < count; ++label)
    blueprint.network.labels.push_back(
        names.get<std::string>(std::to_string(label), formatted("LABEL_{}", label)));
  return scope.linear({{name, count, {}}}, in, {.bias = bias});
}

Value answer_head(Blueprint& blueprint, Value in) {
  return blueprint.builder.root().linear({{"qa_outputs", 2, {}}}, in, {.bias = true});
}

void decoder_head(Blueprint& blueprint, Value in, const Vocabulary& vocabulary,
                  const std::function<Value(Value)>& final_norm, float logit_cap) {
  const Scope root = blueprint.builder.root();
  Stack& stack = blueprint.network.decoder ? *blueprint.network.decoder : *blueprint.network.encoder;
  if (blueprint.network.generates()) {
    stack.selected = root.select(in);
    stack.hidden_states.push_back(final_norm(*stack.selected));
    stack.head = root.linear({*vocabulary.head}, stack.hidden_states.back());
    if (logit_cap > 0)
      stack.head = root.map({.in = *stack.head,
                             .in_scale = 1 / logit_cap,
                             .activation = Activation::kTanh,
                             .scale = logit_cap});
    if (std::optional<Custom> processor = blueprint.options.logits_processor) {
      processor->bans = true;
      stack.head = root.custom(*processor, *stack.head);
    }
    root.sample(*stack.head);
    return;
  }
  stack.hidden_states.push_back(final_norm(in));
  pooling_head(blueprint, stack);
  const std::string_view name = root.has("classifier") ? "classifier" : "score";
  switch (blueprint.network.task) {
    case Task::kFeatureExtraction:
      break;
    case Task::kSequenceClassification:
      stack.head = label_head(blueprint, root, "score", *stack.selected, false);
      blueprint.network.classifier_pad = blueprint.config.find<int>("pad_token_id");
      break;
    case Task::kTokenClassification:
      stack.head = label_head(blueprint, root, name, *stack.selected,
                              blueprint.config.get<bool>("token_classification_bias", true));
      break;
    case Task::kQuestionAnswering:
      stack.head = answer_head(blueprint, *stack.selected);
      break;
    default:
      blueprint.refuse_task();
  }
}

}  // namespace plancha::models

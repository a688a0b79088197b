#include <algorithm>

#include "base/error.h"
#include "checkpoint/views.h"
#include "models/family.h"

namespace plancha::models {
namespace {

// The row whose product is the difference of the two logits.
Tensor verdict_row(const Config& config, const Tensor& head, const Verdict& verdict) {
  const auto row = [&](int index) {
    if (index < 0 || index >= head.rows())
      config.refuse("vocab_size", formatted("leaves out token {}, whose logit is the score", index));
    return slice_rows(head, index, 1).to_floats();
  };
  std::vector<float> difference = row(verdict.yes);
  if (verdict.no) std::ranges::transform(difference, row(*verdict.no), difference.begin(), std::minus());
  return make_tensor(head.name, {1, head.columns()}, difference);
}

}  // namespace

Vocabulary vocabulary(Blueprint& blueprint, const Scope& table, const Scope& head, bool tied, int width) {
  const Network& network = blueprint.network;
  const std::vector<int64_t> shape = {network.vocab_size, width > 0 ? width : network.hidden_size};
  // Of two tied tensors, a file may keep either.
  const Tensor tokens =
      (tied && !table.has("weight") && head.has("weight") ? head : table).tensor("weight", shape);
  if (const SentenceModules* sentence = blueprint.options.sentence; sentence && sentence->verdict) {
    const Scope root = blueprint.builder.root();
    const Tensor rows = root.has("score")             ? root.tensor("score.weight", {2, shape[1]})
                        : tied && !head.has("weight") ? tokens
                                                      : head.tensor("weight", shape);
    return {table.add(tokens, WeightRole::kEmbedding),
            head.add(verdict_row(blueprint.config, rows, *sentence->verdict))};
  }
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
  for (const VectorModule& dense : sentence->after_pooling) {
    const Scope module =
        blueprint.builder.adopt(formatted("{}{}", kModuleTensors, dense.index), dense.tensors);
    if (dense.is_norm) {
      module.tensor("norm.weight", {dense.outputs});
      x = module.layer_norm("norm", x, 1e-5F);
      continue;
    }
    std::optional<Value> residual;
    if (dense.residual)
      residual = module.width(x) == dense.outputs ? x : module.linear({{"residual", dense.outputs, {}}}, x);
    x = module.linear({{"linear", dense.outputs, {}}}, x,
                      {.bias = dense.bias, .activation = dense.activation, .residual = residual});
  }
  stack.head = x;
}

void label_scores(Blueprint& blueprint) {
  const SentenceModules& modules = *blueprint.options.sentence;
  Network& network = blueprint.network;
  if (modules.verdict && network.encoder)
    blueprint.config.refuse("", "is an encoder's, which has no next token to score by",
                            ErrorKind::kUnsupported);
  network.task = Task::kSequenceClassification;
  network.classifier_pooling = modules.pooling;
  for (int label = 0; label < (modules.verdict ? 1 : modules.after_pooling.back().outputs); ++label)
    network.labels.push_back(formatted("LABEL_{}", label));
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
      if (!vocabulary.head) break;
      blueprint.refuse_if(logit_cap != 0, "final_logit_softcapping");
      stack.head = root.linear({*vocabulary.head}, *stack.selected);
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

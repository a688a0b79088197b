#include "models/family.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "models/given_embeddings.h"
#include "plan/custom.h"

namespace plancha::models {
namespace {

struct TaskName {
  Task task;
  std::string_view name;
  std::string_view class_suffix;  // in config.json's "architectures"
};

constexpr std::array<TaskName, 10> kTasks = {{
    {Task::kCausalLM, "causal-lm", "ForCausalLM"},
    {Task::kCausalLM, "causal-lm", "LMHeadModel"},
    {Task::kSeq2SeqLM, "seq2seq-lm", "ForConditionalGeneration"},
    {Task::kSequenceClassification, "sequence-classification", "ForSequenceClassification"},
    {Task::kTokenClassification, "token-classification", "ForTokenClassification"},
    {Task::kQuestionAnswering, "question-answering", "ForQuestionAnswering"},
    {Task::kMaskedLM, "masked-lm", "ForMaskedLM"},
    {Task::kFeatureExtraction, "feature-extraction", "Model"},
    {Task::kAuto, "auto", ""},
    {Task::kSpeechRecognition, "speech-recognition", ""},
}};

int bounded(const Config& config, std::string_view key, std::optional<int> fallback, int most) {
  const int value = fallback ? config.get<int>(key, *fallback) : config.get<int>(key);
  if (value < 1 || value > most) config.refuse(key, formatted("must be from 1 to {}, not {}", most, value));
  return value;
}

}  // namespace

int size_in(const Config& config, std::string_view key, std::optional<int> fallback) {
  return bounded(config, key, fallback, 1 << 21);
}

int Blueprint::layer_count(std::string_view key, std::optional<int> fallback) const {
  return bounded(config, key, fallback, kMostLayers);
}

void Blueprint::read_sizes() {
  network.hidden_size = size("hidden_size");
  network.heads = size("num_attention_heads");
  network.layers = layer_count("num_hidden_layers");
  network.vocab_size = size("vocab_size");
}

float Blueprint::epsilon(std::string_view key, float fallback) const {
  const auto value = config.get<float>(key, fallback);
  if (value < 0) config.refuse(key, "must not be negative");
  return value;
}

float Blueprint::factor(std::string_view key, float fallback) const {
  if (config.get<float>(key, 1) <= 0) config.refuse(key, "must be above 0");
  return config.get<float>(key, fallback);
}

AnyActivation Blueprint::activation(std::string_view key, std::string_view fallback) const {
  if (options.activation) return *options.activation;
  const auto name = config.get<std::string>(key, std::string(fallback));
  if (name == "silu" || name == "swish") return Activation::kSilu;
  if (name == "gelu" || name == "gelu_python") return Activation::kGelu;
  if (name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh" ||
      name == "gelu_python_tanh" || name == "gelu_accurate")
    return Activation::kGeluTanh;
  if (name == "relu") return Activation::kRelu;
  if (name == "tanh") return Activation::kTanh;
  if (name == "linear") return Activation::kNone;
  if (const auto kernel = registered_kernel(name)) return custom_op(kernel);
  config.refuse(key, formatted("'{}' is not supported", name), ErrorKind::kUnsupported);
}

int Blueprint::even_head_dim(std::string_view heads_key) const {
  if (network.hidden_size % network.heads != 0)
    config.refuse(heads_key, formatted("must divide the hidden size, {}", network.hidden_size));
  return network.hidden_size / network.heads;
}

void Blueprint::refuse_if(bool condition, std::string_view key) const {
  if (condition)
    config.refuse(key, formatted("= {:.60} is not supported", config.get(key).dump()),
                  ErrorKind::kUnsupported);
}

void Blueprint::refuse_task() const {
  config.refuse(
      "model_type",
      formatted("'{}' has no {} head", config.get<std::string>("model_type"), task_name(network.task)),
      ErrorKind::kUnsupported);
}

bool is_bidirectional(const Config& config) {
  const auto stated = config.find("use_bidirectional_attention");
  // Gemma 4 names the tokens that are.
  const bool all =
      stated && (stated->is_string() ? stated->as<std::string>() != "vision" : stated->as<bool>());
  return all || !config.get<bool>("is_causal", true);
}

std::vector<bool> layers_of_kind(const Config& config, int layers, std::string_view kind,
                                 const std::function<bool(int)>& usually) {
  const auto kinds = config.get<std::vector<std::string>>("layer_types", {});
  if (!kinds.empty() && std::ssize(kinds) != layers)
    config.refuse("layer_types", "must have an entry a layer");
  for (const std::string& stated : kinds)
    if (stated != kind && stated != "full_attention")
      config.refuse("layer_types", formatted("'{:.40}' is not supported", stated), ErrorKind::kUnsupported);
  std::vector<bool> chosen;
  for (int layer = 0; layer < layers; ++layer)
    chosen.push_back(kinds.empty() ? usually(layer) : kinds[layer] == kind);
  return chosen;
}

Task saved_task(const Checkpoint& checkpoint) {
  const Config config = model_config(checkpoint.config);
  const Task usual = family_of(config).usual_task;
  if (usual == Task::kSpeechRecognition) return usual;
  if (const SentenceHead head = sentence_head(checkpoint); head != SentenceHead::kNone)
    return head == SentenceHead::kScores ? Task::kSequenceClassification : Task::kFeatureExtraction;
  const auto classes = config.get<std::vector<std::string>>("architectures", {});
  Task task = std::ranges::find_if(kTasks, [&](const TaskName& it) {
                return (classes.empty() ? "" : classes.front()).ends_with(it.class_suffix);
              })->task;
  // Old T5 checkpoints name their class T5WithLMHeadModel, and a decoder with towers is named as T5 is now.
  const auto generates = [](Task it) { return it == Task::kCausalLM || it == Task::kSeq2SeqLM; };
  if (task == Task::kAuto || (generates(task) && generates(usual))) task = usual;
  return task == Task::kCausalLM && is_bidirectional(config) ? Task::kFeatureExtraction : task;
}

Task generation_task(const Checkpoint& checkpoint) {
  return family_of(checkpoint.config).usual_task == Task::kSeq2SeqLM ? Task::kSeq2SeqLM : Task::kCausalLM;
}

Network build_network(const Checkpoint& checkpoint, BuildOptions options) {
  Checkpoint text = text_model(checkpoint);
  const Config& config = text.config;
  const Family& family = family_of(config);
  SentenceModules modules;
  if (options.task == Task::kAuto && !options.sentence && sentence_head(checkpoint) == SentenceHead::kScores)
    options.sentence = &(modules = read_sentence_modules(checkpoint));
  if (options.sentence) options.task = Task::kFeatureExtraction;
  Blueprint blueprint{config, options, Builder(checkpoint.name, std::move(text.tensors), options.recipe)};
  blueprint.network.task = options.task == Task::kAuto ? saved_task(checkpoint) : options.task;
  if ((blueprint.network.task == Task::kSpeechRecognition) != (family.usual_task == Task::kSpeechRecognition))
    blueprint.refuse_task();
  check_weights_readable(checkpoint.config);
  blueprint.refuse_if(config.get<bool>("add_cross_attention", false), "add_cross_attention");
  blueprint.refuse_if(!config.get<Config>("pruned_heads", {}).keys().empty(), "pruned_heads");
  // The heads of other tasks, and buffers that some versions of transformers saved.
  blueprint.builder.allow_unused(
      {"lm_head.", "score.", "classifier.", "qa_outputs.", "position_ids", kModuleTensors});
  if (options.logits_processor && !blueprint.network.generates())
    fail(ErrorKind::kInvalidArgument, "only a model that generates can have a logits processor");
  family.write(blueprint);
  if (options.sentence && options.sentence->scores) label_scores(blueprint);
  blueprint.network.program = blueprint.builder.finish();
  if (options.given_embeddings) add_given_embeddings(blueprint.network);
  return std::move(blueprint.network);
}

}  // namespace plancha::models

namespace plancha {

std::string_view task_name(Task task) {
  return std::ranges::find(models::kTasks, task, &models::TaskName::task)->name;
}

Task parse_task(std::string_view name) {
  const auto* found = std::ranges::find(models::kTasks, name, &models::TaskName::name);
  if (found == models::kTasks.end()) fail(ErrorKind::kInvalidArgument, "there is no task '{}'", name);
  return found->task;
}

}  // namespace plancha

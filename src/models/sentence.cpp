#include "models/sentence.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace plancha::models {
namespace {

// Python classes are named by their whole path, which has moved between versions.
std::string class_name(const std::string& path) { return path.substr(path.rfind('.') + 1); }

[[noreturn]] void unsupported(const Config& config, std::string_view key, std::string_view value) {
  config.refuse(key, formatted("'{}' is not supported", value), ErrorKind::kUnsupported);
}

std::vector<Config> list_modules(const Checkpoint& checkpoint) {
  const auto modules = checkpoint.read_config("modules.json");
  return modules ? modules->as<std::vector<Config>>() : std::vector<Config>();
}

Config read_module(const Checkpoint& checkpoint, const std::string& path) {
  const auto config = checkpoint.read_config(path + "/config.json");
  if (!config)
    fail(ErrorKind::kBadFile, "{}: modules.json names {}, which has no config.json", checkpoint.name, path);
  return *config;
}

Config read_settings(const Checkpoint& checkpoint) {
  return checkpoint.read_config("config_sentence_transformers.json").value_or(Config());
}

SentencePooling read_pooling(const Config& config) {
  struct Mode {
    std::string_view name, flag;
    SentencePooling pooling;
  };
  constexpr std::array<Mode, 4> kModes = {{{"mean", "pooling_mode_mean_tokens", SentencePooling::kMean},
                                           {"max", "pooling_mode_max_tokens", SentencePooling::kMax},
                                           {"cls", "pooling_mode_cls_token", SentencePooling::kFirst},
                                           {"lasttoken", "pooling_mode_lasttoken", SentencePooling::kLast}}};
  auto names = config.get<std::vector<std::string>>("pooling_mode", {});
  if (names.empty()) {
    for (const std::string& key : config.keys())
      if (key.starts_with("pooling_mode_") && config.get<bool>(key)) names.push_back(key);
  }
  if (names.empty()) return SentencePooling::kMean;
  if (names.size() > 1) unsupported(config, "pooling_mode", names[0] + " with " + names[1]);
  for (const Mode& mode : kModes)
    if (names[0] == mode.name || names[0] == mode.flag) return mode.pooling;
  unsupported(config, "pooling_mode", names[0]);
}

DenseModule read_dense(const Checkpoint& checkpoint, const std::string& path) {
  const Config config = read_module(checkpoint, path);
  for (const std::string_view key : {"module_input_name", "module_output_name"})
    if (const auto name = config.get<std::string>(key, "sentence_embedding"); name != "sentence_embedding")
      unsupported(config, key, name);
  const std::map<std::string, Activation> activations = {{"Identity", Activation::kNone},
                                                         {"Tanh", Activation::kTanh},
                                                         {"ReLU", Activation::kRelu},
                                                         {"GELU", Activation::kGelu},
                                                         {"SiLU", Activation::kSilu}};
  const std::string activation = class_name(config.get<std::string>("activation_function", "Tanh"));
  if (!activations.contains(activation)) unsupported(config, "activation_function", activation);
  const int outputs = config.get<int>("out_features");
  if (outputs < 1) config.refuse("out_features", "must be above 0");
  return {path,
          checkpoint.read_tensors(path),
          outputs,
          config.get<bool>("bias", true),
          config.get<bool>("use_residual", false),
          activations.at(activation)};
}

}  // namespace

bool is_sentence_embedder(const Checkpoint& checkpoint) {
  return checkpoint.has_file("modules.json") &&
         std::ranges::any_of(list_modules(checkpoint), [](const Config& module) {
           return class_name(module.get<std::string>("type")) == "Pooling";
         });
}

SentenceModules read_sentence_modules(const Checkpoint& checkpoint) {
  SentenceModules modules;
  const auto classes = checkpoint.config.get<std::vector<std::string>>("architectures", {});
  if (!classes.empty() && classes.front().ends_with("ForCausalLM")) modules.pooling = SentencePooling::kLast;

  bool pooled = false;
  for (const Config& module : list_modules(checkpoint)) {
    const std::string type = class_name(module.get<std::string>("type"));
    const auto path = module.get<std::string>("path", "");
    if (type == "Pooling" && !pooled) {
      const Config config = read_module(checkpoint, path);
      modules.pooling = read_pooling(config);
      modules.pool_prompt = config.get<bool>("include_prompt", true);
      pooled = true;
    } else if (type == "Dense" && pooled && !modules.normalize) {
      modules.dense.push_back(read_dense(checkpoint, path));
    } else if (type == "Normalize") {
      modules.normalize = true;
    } else if (type != "Dropout" && (type != "Transformer" || pooled)) {
      unsupported(module, "type", type);
    }
  }

  const Config transformer = checkpoint.read_config("sentence_bert_config.json").value_or(Config());
  // "message" sends each text through the chat template.
  if (transformer.get<Config>("modality_config", {}).has("message"))
    unsupported(transformer, "modality_config", "message");
  for (const std::string& key : transformer.get<Config>("processing_kwargs", {}).keys())
    unsupported(transformer, "processing_kwargs", key);
  modules.max_length = transformer.find<int>("max_seq_length");
  if (modules.max_length.value_or(1) < 1) transformer.refuse("max_seq_length", "must be above 0");
  modules.lower_case = transformer.get<bool>("do_lower_case", false);

  const Config settings = read_settings(checkpoint), prompts = settings.get<Config>("prompts", {});
  modules.prompts = {{"query", ""}, {"document", ""}};
  for (const std::string& name : prompts.keys()) modules.prompts[name] = prompts.get<std::string>(name);
  modules.default_prompt = settings.get<std::string>("default_prompt_name", "");
  modules.dimensions = settings.get<int>("truncate_dim", 0);
  if (modules.dimensions < 0) settings.refuse("truncate_dim", "must not be negative");
  return modules;
}

bool scores_are_squashed(const Checkpoint& checkpoint, int labels) {
  const Config& config = checkpoint.config;
  const std::array<std::pair<Config, std::string_view>, 3> places = {
      {{read_settings(checkpoint), "activation_fn"},
       {config.get<Config>("sentence_transformers", {}), "activation_fn"},
       {config, "sbert_ce_default_activation_function"}}};
  for (const auto& [place, key] : places) {
    if (!place.has(key)) continue;
    const std::string name = class_name(place.get<std::string>(key));
    if (name != "Sigmoid" && name != "Identity") unsupported(place, key, name);
    return name == "Sigmoid";
  }
  return labels == 1;
}

}  // namespace plancha::models

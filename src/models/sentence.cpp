#include "models/sentence.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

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

Tensors module_tensors(const Checkpoint& checkpoint, const std::string& path, int index) {
  const std::string prefix = formatted("{}{}.", kModuleTensors, index);
  Tensors tensors;
  for (const auto& [name, tensor] : checkpoint.tensors)
    if (name.starts_with(prefix)) tensors.emplace(name.substr(prefix.size()), tensor);
  return tensors.empty() ? checkpoint.read_tensors(path) : tensors;
}

bool gives_scores(const Config& dense) {
  return dense.get<std::string>("module_output_name", "") == "scores";
}

int width_of(const Config& config, std::string_view key) {
  if (config.get<int>(key) < 1) config.refuse(key, "must be above 0");
  return config.get<int>(key);
}

VectorModule read_dense(const Config& config, int index, Tensors tensors) {
  for (const std::string_view key : {"module_input_name", "module_output_name"})
    if (const auto name = config.get<std::string>(key, "sentence_embedding");
        name != "sentence_embedding" && !(key == "module_output_name" && gives_scores(config)))
      unsupported(config, key, name);
  const std::map<std::string, Activation> activations = {{"Identity", Activation::kNone},
                                                         {"Tanh", Activation::kTanh},
                                                         {"ReLU", Activation::kRelu},
                                                         {"GELU", Activation::kGelu},
                                                         {"SiLU", Activation::kSilu}};
  const std::string activation = class_name(config.get<std::string>("activation_function", "Tanh"));
  if (!activations.contains(activation)) unsupported(config, "activation_function", activation);
  return {.index = index,
          .tensors = std::move(tensors),
          .outputs = width_of(config, "out_features"),
          .bias = config.get<bool>("bias", true),
          .residual = config.get<bool>("use_residual", false),
          .activation = activations.at(activation)};
}

// As llama.cpp's converter writes Qwen3-Reranker: the rows of "yes" and "no" are all of its head.
bool has_verdict_rows(const Checkpoint& checkpoint) {
  const auto head = checkpoint.tensors.find("score.weight");
  return checkpoint.vocabulary && checkpoint.vocabulary->chat_templates.contains(kRerankTemplate) &&
         head != checkpoint.tensors.end() && head->second.rows() == 2;
}

void read_module_list(const Checkpoint& checkpoint, SentenceModules& modules) {
  bool pooled = false;
  int index = 0;
  for (const Config& module : list_modules(checkpoint)) {
    const std::string type = class_name(module.get<std::string>("type"));
    const auto path = module.get<std::string>("path", "");
    const bool on_tokens = !pooled && !modules.scores,
               on_vector = pooled && !modules.normalize && !modules.scores;
    if (type == "Pooling" && on_tokens) {
      const Config config = read_module(checkpoint, path);
      modules.pooling = read_pooling(config);
      modules.pool_prompt = config.get<bool>("include_prompt", true);
      pooled = true;
    } else if (type == "LogitScore" && on_tokens) {
      const Config config = read_module(checkpoint, path);
      modules.verdict = {config.get<int>("true_token_id"), config.find<int>("false_token_id")};
      modules.scores = true;
    } else if (type == "Dense" && on_vector) {
      const Config config = read_module(checkpoint, path);
      modules.after_pooling.push_back(read_dense(config, index, module_tensors(checkpoint, path, index)));
      modules.scores = gives_scores(config);
    } else if (type == "LayerNorm" && on_vector) {
      const int width = width_of(read_module(checkpoint, path), "dimension");
      modules.after_pooling.push_back({index, module_tensors(checkpoint, path, index), width, true});
    } else if (type == "Normalize" && pooled && !modules.scores) {
      modules.normalize = true;
    } else if (type != "Dropout" && (type != "Transformer" || !on_tokens)) {
      unsupported(module, "type", type);
    }
    ++index;
  }
}

// Arguments for the tokenizer, and with them those for the chat template. Padding changes no result.
void read_processing(const Config& all, SentenceModules& modules) {
  for (const std::string_view part : {"common", "text", "chat_template"}) {
    const auto arguments = all.get<Config>(part, {});
    nlohmann::json variables = nlohmann::json::object();
    for (const std::string& key : arguments.keys()) {
      const Config value = arguments.get(key);
      const bool cuts = key == "truncation" && (value.json() == true || value.json() == "longest_first");
      if (cuts || key.starts_with("pad") || key == "logits_to_keep" || key == "return_tensors") continue;
      if (key == "max_length") {
        modules.max_length = width_of(arguments, key);
      } else if (part == "chat_template" && key != "truncation" && key != "chat_template" && key != "tools" &&
                 key != "continue_final_message") {
        variables[key] = value.json();
      } else {
        unsupported(arguments, key, value.dump());
      }
    }
    if (part != "chat_template" || !modules.messages) continue;
    modules.messages->variables = Config(std::move(variables), all.file());
    modules.messages->add_generation_prompt = arguments.get<bool>("add_generation_prompt", false);
    modules.messages->restore_suffix = arguments.get<bool>("restore_suffix", true);
  }
}

void read_transformer(const Config& config, SentenceModules& modules) {
  const auto task = config.get<std::string>("transformer_task", "feature-extraction");
  if (task != "feature-extraction" && task != "sequence-classification" && !modules.verdict)
    unsupported(config, "transformer_task", task);
  for (const char* name : {"config_args", "config_kwargs"})
    for (const std::string& key : config.get<Config>(name, {}).keys())
      if (key != "trust_remote_code") unsupported(config, name, key);
  const auto modalities = config.get<Config>("modality_config", {});
  const auto input = modalities.get<Config>(modalities.has("message") ? "message" : "text", {});
  const std::string output = task == "feature-extraction" ? "last_hidden_state" : "logits";
  for (const auto& [key, usual] :
       {std::pair<std::string_view, std::string>("method", "forward"), {"method_output_name", output}})
    if (const auto stated = input.find(key); stated && stated->json() != usual)
      unsupported(input, key, stated->dump());
  if (modalities.has("message")) modules.messages = {input.get<std::string>("format", "auto")};

  if (config.has("max_seq_length")) modules.max_length = width_of(config, "max_seq_length");
  for (const char* name : {"tokenizer_args", "processor_kwargs"})
    if (const auto arguments = config.get<Config>(name, {}); arguments.has("model_max_length"))
      modules.max_length = width_of(arguments, "model_max_length");
  modules.lower_case = config.get<bool>("do_lower_case", false);
  if (modules.lower_case && modules.messages)
    config.refuse("do_lower_case", "is not supported with a chat template", ErrorKind::kUnsupported);
  read_processing(config.get<Config>("processing_kwargs", {}), modules);
}

}  // namespace

Output pooled_rows(SentencePooling pooling, int length, int skipped) {
  const int first = pooling == SentencePooling::kLast ? length - 1 : std::min(skipped, length - 1);
  return {first, pooling == SentencePooling::kFirst ? 1 : length - first};
}

SentenceHead sentence_head(const Checkpoint& checkpoint) {
  if (has_verdict_rows(checkpoint)) return SentenceHead::kScores;
  SentenceHead head = SentenceHead::kNone;
  if (!checkpoint.has_file("modules.json")) return head;
  for (const Config& module : list_modules(checkpoint)) {
    const std::string type = class_name(module.get<std::string>("type"));
    if (type == "LogitScore" ||
        (type == "Dense" && gives_scores(read_module(checkpoint, module.get<std::string>("path", "")))))
      return SentenceHead::kScores;
    if (type == "Pooling") head = SentenceHead::kEmbedding;
  }
  return head;
}

bool is_causal_lm(const Config& config) {
  const auto classes = config.get<std::vector<std::string>>("architectures", {});
  return !classes.empty() && classes.front().ends_with("ForCausalLM") && config.get<bool>("is_causal", true);
}

SentenceModules read_sentence_modules(const Checkpoint& checkpoint) {
  SentenceModules modules;
  read_module_list(checkpoint, modules);
  if (has_verdict_rows(checkpoint)) modules = {.scores = true, .verdict = Verdict{0, 1}};
  if (modules.verdict ||
      (is_causal_lm(checkpoint.config) && sentence_head(checkpoint) == SentenceHead::kNone))
    modules.pooling = SentencePooling::kLast;
  read_transformer(checkpoint.read_config("sentence_bert_config.json").value_or(Config()), modules);

  const Config settings = read_settings(checkpoint), prompts = settings.get<Config>("prompts", {});
  modules.prompts = {{"query", ""}, {"document", ""}};
  for (const std::string& name : prompts.keys()) modules.prompts[name] = prompts.get<std::string>(name);
  modules.default_prompt = settings.get<std::string>("default_prompt_name", "");
  modules.similarity = settings.get<std::string>("similarity_fn_name", "cosine");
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

// What follows a model's layers, in GGUF: a classifier's labels, and sentence-transformers' modules.
// llama.cpp has keys for a little of that, so we also record the files that say it.
#include <algorithm>

#include "base/error.h"
#include "checkpoint/folder.h"
#include "checkpoint/views.h"
#include "models/gguf.h"

namespace plancha::models {
namespace {

// sentence-transformers' name for each pooling_type from 1 on.
constexpr std::array<std::string_view, 3> kGgufPoolings = {"mean", "cls", "lasttoken"};
constexpr int kRanking = 4;

// Ours: JSON of sentence-transformers' files by name, and of the keys of config.json that shape scores.
constexpr std::string_view kSentenceFilesKey = "plancha.sentence_transformers",
                           kScoreSettingsKey = "plancha.classifier";
constexpr std::array<std::string_view, 3> kSentenceFiles = {"modules.json", "sentence_bert_config.json",
                                                            "config_sentence_transformers.json"};
constexpr std::array<std::string_view, 4> kScoreSettings = {
    "problem_type", "pad_token_id", "sentence_transformers", "sbert_ce_default_activation_function"};

// Adds a module to such files. Its config may be null.
void add_module(Json& files, std::string_view type, const Json& config) {
  Json& modules = files["modules.json"];
  const size_t index = modules.size();
  const std::string path = index == 0 ? "" : formatted("{}_{}", index, type);
  modules.push_back({{"idx", index},
                     {"name", std::to_string(index)},
                     {"path", path},
                     {"type", formatted("sentence_transformers.models.{}", type)}});
  if (!config.is_null()) files[path + "/config.json"] = config;
}

Json pooling_files(std::string_view mode) {
  Json files;
  add_module(files, "Transformer", {});
  add_module(files, "Pooling", {{"pooling_mode", mode}});
  return files;
}

// What llama.cpp does: it pools, multiplies by any Dense modules, and normalises.
Json files_as_llama_cpp(GgufImport& file, int pooling) {
  Json files = pooling_files(kGgufPoolings[pooling - 1]);
  for (int index = 2; file.has(formatted("dense_{}.weight", index)); ++index) {
    const Tensor& matrix = file.tensors.at(formatted("dense_{}.weight", index));
    add_module(files, "Dense",
               {{"in_features", matrix.columns()},
                {"out_features", matrix.rows()},
                {"bias", file.has(formatted("dense_{}.bias", index))},
                {"activation_function", "torch.nn.modules.linear.Identity"}});
  }
  add_module(files, "Normalize", {});
  return files;
}

Json recorded_object(const Config& metadata, std::string_view key) {
  Json record = parse_json(metadata.get<std::string>(key, "{}"), metadata.file());
  if (!record.is_object()) metadata.refuse(key, "must be a JSON object");
  return record;
}

void read_module_tensors(GgufImport& file, size_t modules) {
  for (size_t index = 0; index < std::min<size_t>(modules, kMostLayers); ++index)
    for (const auto& [stem, inner] : {KeyPair("dense", "linear."), {"module", ""}}) {
      const std::string prefix = formatted("{}_{}.", stem, index);
      for (auto found = file.tensors.lower_bound(prefix);
           found != file.tensors.end() && found->first.starts_with(prefix);
           found = file.tensors.erase(found)) {
        Tensor tensor = found->second;
        tensor.name =
            formatted("{}{}.{}{}", kModuleTensors, index, inner, found->first.substr(prefix.size()));
        file.checkpoint.tensors.emplace(tensor.name, tensor);
        file.ignore(
            {formatted("dense_{}_feat_", index), "embedding_length_out"});  // the tensors have the shapes
      }
    }
}

Json sentence_files(const Checkpoint& checkpoint) {
  Json files = Json::object();
  const auto add = [&](const std::string& name) {
    if (const auto config = checkpoint.read_config(name)) files[name] = config->json();
  };
  for (const std::string_view name : kSentenceFiles) add(std::string(name));
  const auto modules = checkpoint.read_config("modules.json");
  for (const Config& module : modules ? modules->as<std::vector<Config>>() : std::vector<Config>()) {
    const auto path = module.get<std::string>("path", ""), type = module.get<std::string>("type");
    if (!path.empty() && !type.ends_with("Normalize")) add(path + "/config.json");
  }
  return files;
}

// llama.cpp takes a dense_N for a bare product, so any other module gets a name that it will refuse.
Tensors write_module_tensors(GgufExport& file, const SentenceModules& modules) {
  Tensors written;
  for (const VectorModule& module : modules.after_pooling) {
    const bool bare = !module.is_norm && !module.residual && module.activation == Activation::kNone;
    for (const auto& [name, tensor] : module.tensors)
      written.emplace(bare ? formatted("dense_{}.{}", module.index, name.substr(name.rfind('.') + 1))
                           : formatted("module_{}.{}", module.index, name),
                      convert(tensor, Format::kF32));
    if (const auto matrix = module.tensors.find("linear.weight"); bare && matrix != module.tensors.end()) {
      file.setting(formatted("dense_{}_feat_in", module.index)) = matrix->second.columns();
      file.setting(formatted("dense_{}_feat_out", module.index)) = matrix->second.rows();
      file.setting("embedding_length_out") = matrix->second.rows();
    }
  }
  return written;
}

void write_classifier(GgufExport& file, bool verdict) {
  if (!file.network.encoder) file.require(file.config, "model_type", {"qwen3"}, "whose classifier");
  file.setting("classifier.output_labels") = verdict ? Json{"yes", "no"} : Json(file.network.labels);
  file.setting("pooling_type") = kRanking;
}

}  // namespace

void read_gguf_head(GgufImport& file) {
  const auto model_class = file.config["architectures"][0].get<std::string>();
  const std::string stem =
      model_class.substr(0, std::min(model_class.find("For"), model_class.find("Model")));
  const int pooling = file.get<int>("pooling_type", 0);
  Json files = recorded_object(file.metadata, kSentenceFilesKey);
  if (file.has("cls.output.weight")) {
    file.config["architectures"][0] = stem + "ForSequenceClassification";
    const int64_t count = file.tensors.at("cls.output.weight").rows();
    const auto labels =
        file.get<std::vector<std::string>>("classifier.output_labels", std::vector<std::string>());
    if (labels.empty()) file.config["num_labels"] = count;
    for (size_t i = 0; i < labels.size(); ++i) file.config["id2label"][std::to_string(i)] = labels[i];
  } else if (pooling >= 1 && pooling <= std::ssize(kGgufPoolings)) {
    file.config["architectures"][0] = stem + "Model";
    if (!file.metadata.has(kSentenceFilesKey)) files = files_as_llama_cpp(file, pooling);
  }
  const Json settings = recorded_object(file.metadata, kScoreSettingsKey);
  for (const std::string_view key : kScoreSettings)
    if (settings.contains(key)) file.config[key] = settings[key];
  for (const auto& [name, content] : files.items()) {
    // An export to a folder writes them.
    if (!stays_inside(name) ||
        !(std::ranges::contains(kSentenceFiles, name) || name.ends_with("/config.json")) ||
        name.starts_with('.'))
      file.metadata.refuse(kSentenceFilesKey, formatted("cannot hold a file named '{:.60}'", name));
    file.checkpoint.implied_files[name] = content.dump(2);
  }
  if (files.contains("modules.json")) read_module_tensors(file, files["modules.json"].size());
}

Tensors write_gguf_head(GgufExport& file) {
  const Task task = file.network.task;
  if (task == Task::kTokenClassification || task == Task::kQuestionAnswering)
    fail(ErrorKind::kUnsupported, "{} has a {} head, which GGUF cannot hold", file.checkpoint.name,
         task_name(task));
  if (file.network.generates()) return {};
  std::erase_if(file.tensors, [](const auto& entry) { return entry.first.starts_with(kModuleTensors); });
  const SentenceModules modules = read_sentence_modules(file.checkpoint);
  const SentenceHead head = sentence_head(file.checkpoint);
  using enum SentencePooling;
  const int pooling = modules.pooling == kMean ? 1 : modules.pooling == kFirst ? 2 : 3;
  Json files = sentence_files(file.checkpoint);
  if (head == SentenceHead::kEmbedding) {
    build_network(file.checkpoint, {.sentence = &modules});  // checks the modules' tensors
    if (modules.pooling != kMax) file.setting("pooling_type") = pooling;
  } else if (task != Task::kSequenceClassification) {
    // The pooling follows from the model's class, which the file does not record.
    if (file.form.model_class.ends_with("ForCausalLM"))
      files.update(pooling_files(kGgufPoolings[pooling - 1]));
  } else {
    if (head == SentenceHead::kNone || file.tensors.contains("score.weight"))
      write_classifier(file, modules.verdict.has_value());
    Json settings = Json::object();
    for (const std::string_view key : kScoreSettings) settings[key] = file.config.json().value(key, Json());
    file.metadata[kScoreSettingsKey] = settings.dump();
  }
  file.metadata[kSentenceFilesKey] = files.dump();
  return write_module_tensors(file, modules);
}

}  // namespace plancha::models

// What follows a model's layers, in GGUF: a classifier's labels, and sentence-transformers' modules.
#include <algorithm>

#include "base/error.h"
#include "models/gguf.h"

namespace plancha::models {
namespace {

// sentence-transformers' name for each pooling_type from 1 on.
constexpr std::array<std::string_view, 3> kGgufPoolings = {"mean", "cls", "lasttoken"};
constexpr int kRanking = 4;

}  // namespace

void read_gguf_head(GgufImport& file) {
  const auto model_class = file.config["architectures"][0].get<std::string>();
  const std::string stem =
      model_class.substr(0, std::min(model_class.find("For"), model_class.find("Model")));
  const int pooling = file.get<int>("pooling_type", 0);
  if (file.has("cls.output.weight")) {
    file.config["architectures"][0] = stem + "ForSequenceClassification";
    const int64_t count = file.tensors.at("cls.output.weight").rows();
    const auto labels =
        file.get<std::vector<std::string>>("classifier.output_labels", std::vector<std::string>());
    if (labels.empty()) file.config["num_labels"] = count;
    for (size_t i = 0; i < labels.size(); ++i) file.config["id2label"][std::to_string(i)] = labels[i];
  } else if (pooling >= 1 && pooling <= std::ssize(kGgufPoolings)) {
    file.config["architectures"][0] = stem + "Model";
    // The file does not say whether to normalise. llama.cpp does.
    file.checkpoint.implied_files = {
        {"modules.json", R"([{"path": "", "type": "sentence_transformers.models.Transformer"},
                             {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
                             {"path": "2_Normalize", "type": "sentence_transformers.models.Normalize"}])"},
        {"1_Pooling/config.json", Json{{"pooling_mode", kGgufPoolings[pooling - 1]}}.dump()}};
  }
}

void write_gguf_head(GgufExport& file) {
  const Task task = file.network.task;
  if (task == Task::kTokenClassification || task == Task::kQuestionAnswering)
    fail(ErrorKind::kUnsupported, "{} has a {} head, which GGUF cannot hold", file.checkpoint.name,
         task_name(task));
  if (!file.network.labels.empty()) {
    if (file.form.architecture != "bert")
      file.require(file.config, "model_type", {"qwen3"}, "whose classifier");
    file.setting("classifier.output_labels") = file.network.labels;
    file.setting("pooling_type") = kRanking;
  } else if (is_sentence_embedder(file.checkpoint)) {
    using enum SentencePooling;
    const SentenceModules modules = read_sentence_modules(file.checkpoint);
    if (!modules.dense.empty() || modules.pooling == kMax)
      fail(ErrorKind::kUnsupported, "{} has max pooling or a Dense module, which GGUF cannot hold",
           file.checkpoint.name);
    file.setting("pooling_type") = modules.pooling == kMean ? 1 : modules.pooling == kFirst ? 2 : 3;
  }
}

}  // namespace plancha::models

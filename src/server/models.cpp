#include "server/models.h"

#include <algorithm>
#include <array>
#include <ctime>

#include "base/error.h"
#include "base/log.h"
#include "server/errors.h"

namespace plancha::server {
namespace {

std::variant<LLM, Embedder, Reranker> load(const std::string& model, const LoadOptions& options) {
  const ModelInfo info = inspect(model, options);
  if (info.task == Task::kCausalLM || info.task == Task::kSeq2SeqLM) return LLM(model, options);
  if (info.task == Task::kFeatureExtraction || info.task == Task::kMaskedLM) return Embedder(model, options);
  if (info.task == Task::kSequenceClassification && info.labels.size() <= 1) return Reranker(model, options);
  fail(ErrorKind::kUnsupported,
       "{} is a {} model; the server takes language models, embedders, and rerankers with one label", model,
       task_name(info.task));
}

}  // namespace

const Model& ServedModel::model() const {
  return std::visit([](const auto& loaded) -> const Model& { return loaded.model(); }, handle);
}

std::string_view ServedModel::purpose() const {
  return std::array{"generation", "embedding", "reranking"}[handle.index()];
}

Models::Models(const ServerOptions& options) {
  if (options.names.size() > options.models.size())
    fail(ErrorKind::kInvalidArgument, "there are more names than models");
  LoadOptions loading = options.load;
  loading.whole_pages = true;
  for (size_t i = 0; i < options.models.size(); ++i) {
    const std::string& name = i < options.names.size() ? options.names[i] : options.models[i];
    if (std::ranges::count(models_, name, &ServedModel::name) > 0)
      fail(ErrorKind::kInvalidArgument, "two models are named {}", name);
    const ServedModel& served =
        models_.emplace_back(ServedModel{name, load(options.models[i], loading), std::time(nullptr)});
    log_info("{}: {} on {}", name, served.purpose(), served.model().info().device);
  }
}

const ServedModel& Models::named(std::string_view name) const {
  std::string names;
  for (const ServedModel& served : models_) {
    if (served.name == name) return served;
    names.append(names.empty() ? "" : ", ").append(served.name);
  }
  throw ApiError{404, "model_not_found",
                 formatted("the model '{:.200}' is not served here; these are: {}", name, names), "model"};
}

const ServedModel& Models::choose(const std::optional<std::string>& name, std::string_view purpose) const {
  if (!name) {
    const auto found = std::ranges::find(models_, purpose, &ServedModel::purpose);
    if (found == models_.end())
      throw ApiError{404, "model_not_found", formatted("no model for {} is served here", purpose), "model"};
    return *found;
  }
  const ServedModel& served = named(*name);
  if (served.purpose() == purpose) return served;
  throw ApiError{400, "wrong_model",
                 formatted("the model '{}' is for {}, not {}", *name, served.purpose(), purpose), "model"};
}

}  // namespace plancha::server

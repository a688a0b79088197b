#include "server/models.h"

#include <algorithm>
#include <array>
#include <ctime>

#include "api/loading.h"
#include "base/error.h"
#include "base/log.h"
#include "base/nearest.h"
#include "checkpoint/hub.h"
#include "server/errors.h"
#include "server/model_source.h"

namespace plancha::server {
namespace {

constexpr std::array<std::string_view, 5> kPurposes = {"generation", "embedding", "reranking",
                                                       "classification", "transcription"};

class NamedSource : public Models::Source {
 public:
  explicit NamedSource(const ServerOptions& options) {
    for (size_t i = 0; i < options.models.size(); ++i) {
      const std::string& model = options.models[i];
      const std::string& name = i < options.names.size() ? options.names[i] : model;
      ServedModel served =
          load_served(name, model, purpose_of(describe_model(model, options.load)), options.load);
      const bool gguf = !std::filesystem::is_directory(locate_model(model, {.offline = true}).path);
      const std::vector<std::string>& adapters = served.model().info().adapters;
      const auto added = std::span(adapters).last(options.load.lora.size());
      if (!added.empty() && added.size() == adapters.size()) served.lora = "";
      // Only a language model can do without its adapter.
      if (added.empty() || served.purpose() == "generation") add(served, gguf);
      for (const std::string& adapter : added) add({adapter, served.handle, served.created, adapter}, gguf);
    }
    engines_ = options.models.size();
  }

  std::vector<ListedModel> available() override { return {models_.begin(), models_.end()}; }

  std::vector<ResidentModel> loaded() override { return {models_.begin(), models_.begin() + engines_}; }

  std::optional<ListedModel> find(std::string_view name) override {
    const auto found = std::ranges::find(models_, name, &ListedModel::name);
    return found == models_.end() ? std::nullopt : std::optional<ListedModel>(*found);
  }

  std::string default_of(const std::vector<std::string>& names) override { return names.front(); }

  Lease lease(const ListedModel& model, const Models::Waiting& /*waiting*/) override {
    return std::ranges::find(models_, model.name, &ListedModel::name)->served;
  }

 private:
  void add(const ServedModel& served, bool gguf) {
    if (std::ranges::contains(models_, served.name, &ListedModel::name))
      fail(ErrorKind::kInvalidArgument, "two models are named {}", served.name);
    const ModelInfo& info = served.model().info();
    models_.push_back({{served.name, served.purpose(), info, gguf, info.weight_bytes, served.created},
                       std::make_shared<const ServedModel>(served)});
  }

  std::vector<ResidentModel> models_;
  ptrdiff_t engines_ = 0;  // the models after so many are the first one's adapters
};

}  // namespace

std::string_view purpose_of(const ModelInfo& info) {
  switch (info.task) {
    case Task::kCausalLM:
    case Task::kSeq2SeqLM:
      return "generation";
    case Task::kFeatureExtraction:
    case Task::kMaskedLM:
      return "embedding";
    case Task::kSequenceClassification:
      return info.labels.size() <= 1 ? "reranking" : "classification";
    case Task::kSpeechRecognition:
      return "transcription";
    default:
      fail(ErrorKind::kUnsupported,
           "{} is a {} model; the server takes language models, embedders, rerankers, text classifiers and "
           "Whisper",
           info.name, task_name(info.task));
  }
}

ServedModel load_served(std::string name, const std::string& model, std::string_view purpose,
                        LoadOptions options) {
  options.whole_pages = true;
  const auto load = [&]() -> decltype(ServedModel::handle) {
    if (purpose == "generation") return LLM(model, options);
    if (purpose == "embedding") return Embedder(model, options);
    if (purpose == "reranking") return Reranker(model, options);
    if (purpose == "transcription") return Transcriber(model, options);
    return Classifier(model, options);
  };
  ServedModel served{std::move(name), load(), std::time(nullptr)};
  log_info("{}: {} on {}", served.name, purpose, served.model().info().device);
  return served;
}

const Model& ServedModel::model() const {
  return std::visit([](const auto& loaded) -> const Model& { return loaded.model(); }, handle);
}

std::string_view ServedModel::purpose() const { return kPurposes[handle.index()]; }

Models::Models(const ServerOptions& options) {
  if (options.names.size() > options.models.size())
    fail(ErrorKind::kInvalidArgument, "there are more names than models");
  if (!options.load.lora.empty() && options.models.size() != 1)
    fail(ErrorKind::kInvalidArgument, "--lora needs exactly one MODEL, which is its base");
  source_ = options.models.empty() ? cached_source(options) : std::make_unique<NamedSource>(options);
}

Models::~Models() = default;

std::vector<ListedModel> Models::available() const { return source_->available(); }

std::vector<ResidentModel> Models::loaded() const {
  std::vector<ResidentModel> models = source_->loaded();
  for (ResidentModel& resident : models) resident.metrics = resident.served->model().metrics();
  return models;
}

ListedModel Models::describe(std::string_view name) const {
  constexpr std::string_view kLatest = ":latest";
  std::optional<ListedModel> found = source_->find(name);
  if (!found && name.ends_with(kLatest)) found = source_->find(name.substr(0, name.size() - kLatest.size()));
  if (found) return *found;
  std::vector<std::string> names;
  for (const ListedModel& model : available()) names.push_back(model.name);
  const auto close = nearest(name, names);
  throw ApiError{404, "model_not_found",
                 formatted("the model '{:.200}' is not served here; {}", name,
                           close           ? formatted("did you mean '{}'?", *close)
                           : names.empty() ? "none is, until 'plancha pull MODEL' downloads one"
                                           : "these are: " + join(names, ", ")),
                 "model"};
}

Lease Models::named(std::string_view name, const Waiting& waiting) const {
  return source_->lease(describe(name), waiting);
}

Lease Models::choose(const std::optional<std::string>& name, std::string_view purpose,
                     const Waiting& waiting) const {
  if (!name) {
    std::vector<std::string> names;
    for (const ListedModel& model : available())
      if (model.purpose == purpose) names.push_back(model.name);
    if (names.empty())
      throw ApiError{404, "model_not_found", formatted("no model for {} is served here", purpose), "model"};
    return choose(source_->default_of(names), purpose, waiting);
  }
  const ListedModel model = describe(*name);
  if (model.purpose == purpose) return source_->lease(model, waiting);
  throw ApiError{400, "wrong_model",
                 formatted("the model '{}' is for {}, not {}", *name, model.purpose, purpose), "model"};
}

void Models::keep_alive(std::string_view name, std::chrono::seconds time) const {
  source_->keep_alive(describe(name).name, time);
}

}  // namespace plancha::server

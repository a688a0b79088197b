#include "api/loading.h"
#include "base/error.h"
#include "base/log.h"
#include "checkpoint/cache.h"
#include "checkpoint/hub_settings.h"
#include "server/errors.h"
#include "server/model_source.h"
#include "server/residence.h"

namespace plancha::server {
namespace {

ServerOptions from_cache_alone(ServerOptions options) {
  check_options(options.load);
  options.load.local_files_only = true;
  options.load.progress = nullptr;
  return options;
}

class CachedSource : public Models::Source {
 public:
  explicit CachedSource(const ServerOptions& options) : loading_(options.load), residence_(options) {}

  std::vector<ListedModel> available() override {
    std::vector<ListedModel> models;
    for (const CacheEntry& entry : cache_entries())
      if (auto model = judge(entry).model) models.push_back(std::move(*model));
    return models;
  }

  std::vector<ResidentModel> loaded() override { return residence_.loaded(); }

  std::optional<ListedModel> find(std::string_view name) override {
    for (ResidentModel& resident : loaded())
      if (resident.name == name) return std::move(resident);
    const std::optional<CacheEntry> entry = find_cache_entry(name);
    if (!entry) return std::nullopt;
    const Verdict verdict = judge(*entry);
    if (verdict.model) return verdict.model;
    throw ApiError{
        404, "model_not_found",
        formatted("the model '{}' is cached, but cannot be served: {}", entry->name, verdict.refusal),
        "model"};
  }

  // A choice among several would change with the cache, and embeddings with it.
  std::string default_of(const std::vector<std::string>& names) override {
    if (names.size() == 1) return names.front();
    throw ApiError{400, "missing_required_parameter", "'model' must name one of " + join(names, ", "),
                   "model"};
  }

  Lease lease(const ListedModel& model, const Models::Waiting& waiting) override {
    return residence_.lease(model, waiting);
  }

  void keep_alive(const std::string& name, std::chrono::seconds time) override {
    residence_.keep_alive(name, time);
  }

 private:
  struct Verdict {
    CacheEntry entry;
    std::optional<ListedModel> model;
    std::string refusal;
  };

  /// Reading a GGUF file's header takes a while, so the answer is kept until the files change.
  Verdict judge(const CacheEntry& entry) {
    std::unique_lock lock(mutex_);
    if (const auto known = verdicts_.find(entry.name);
        known != verdicts_.end() && known->second.entry == entry)
      return known->second;
    lock.unlock();
    Verdict verdict{entry};
    try {
      ModelInfo info = describe_model(entry.address(), for_encoders(loading_));
      if (purpose_of(info) == "generation" && loading_.context > 0)
        info = describe_model(entry.address(), loading_);
      verdict.model = {entry.name, purpose_of(info), info, entry.is_gguf(), entry.bytes, entry.modified};
    } catch (const Error& error) {
      verdict.refusal = error.what();
      log_debug("{} cannot be served: {}", entry.name, verdict.refusal);
    }
    lock.lock();
    return verdicts_[entry.name] = verdict;
  }

  const LoadOptions loading_;
  std::mutex mutex_;
  std::map<std::string, Verdict> verdicts_;
  Residence residence_;
};

}  // namespace

std::unique_ptr<Models::Source> cached_source(const ServerOptions& options) {
  auto source = std::make_unique<CachedSource>(from_cache_alone(options));
  log_info("Models load on demand from {}; 'plancha list' names them, and 'plancha pull' adds one",
           hub_cache_folder().string());
  return source;
}

}  // namespace plancha::server

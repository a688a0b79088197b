#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <variant>

#include "plancha/encoders.h"
#include "plancha/llm.h"
#include "plancha/speech.h"
#include "server/server.h"

namespace plancha::server {

struct ServedModel {
  std::string name;
  std::variant<LLM, Embedder, Reranker, Classifier, Transcriber> handle;
  int64_t created;                  // when it was loaded. Like every time here, in seconds since 1970
  std::optional<std::string> lora;  // as in GenerateOptions

  const Model& model() const;
  /// "generation", "embedding", "reranking", "classification" or "transcription".
  std::string_view purpose() const;
};

/// A model stays loaded while a lease on it exists, so a request keeps one until its last byte is sent. It
/// must not ask for a second meanwhile, which might wait for the room that the first holds: copy the lease.
using Lease = std::shared_ptr<const ServedModel>;

/// What is known of a model without loading it.
struct ListedModel {
  std::string name;
  std::string_view purpose;
  ModelInfo info;  // `device` is empty unless it is loaded
  bool gguf = false;
  int64_t bytes = 0, modified = 0;  // of a cached model's files; else its weights' and when they were loaded
};

struct ResidentModel : ListedModel {
  std::shared_ptr<const ServedModel> served;  // no lease: looking does not count as use
  Metrics metrics;
  std::optional<int64_t> expires;  // when it will be unloaded if no request comes
};

/// The models named at the start, which stay loaded, or if there are none those in the Hub's cache, which
/// come and go. A request never makes it download, or read outside the cache. A name may end in ":latest".
/// Safe from several threads. A name that is not served throws an ApiError.
class Models {
 public:
  /// Called ten times a second while a request waits for its model, and throws to give up.
  using Waiting = std::function<void()>;

  explicit Models(const ServerOptions& options);
  ~Models();

  /// With no name, the first of the named models that serves the purpose, or the only cached one.
  Lease choose(const std::optional<std::string>& name, std::string_view purpose,
               const Waiting& waiting) const;
  /// Whatever its purpose.
  Lease named(std::string_view name, const Waiting& waiting) const;

  // These load nothing.
  ListedModel describe(std::string_view name) const;
  std::vector<ListedModel> available() const;
  std::vector<ResidentModel> loaded() const;

  /// Ollama's keep_alive: how long a loaded model may be idle, in place of --idle-seconds. 0 unloads it once
  /// its leases end, and a negative time never. Models named at the start stay regardless.
  void keep_alive(std::string_view name, std::chrono::seconds time) const;

  class Source;

 private:
  std::unique_ptr<Source> source_;
};

}  // namespace plancha::server

#pragma once

#include <variant>

#include "plancha/encoders.h"
#include "plancha/llm.h"
#include "server/server.h"

namespace plancha::server {

struct ServedModel {
  std::string name;
  std::variant<LLM, Embedder, Reranker> handle;
  int64_t created;  // seconds since 1970

  const Model& model() const;
  /// "generation", "embedding" or "reranking".
  std::string_view purpose() const;
};

/// Those named at the start. A request can choose among them, and cannot load another.
class Models {
 public:
  explicit Models(const ServerOptions& options);

  const std::vector<ServedModel>& all() const { return models_; }
  const ServedModel& named(std::string_view name) const;
  /// With no name, the first that serves the purpose.
  const ServedModel& choose(const std::optional<std::string>& name, std::string_view purpose) const;

 private:
  std::vector<ServedModel> models_;
};

}  // namespace plancha::server

#pragma once

#include "server/models.h"

namespace plancha::server {

/// Where Models takes them from: those named at the start, or the Hub's cache.
class Models::Source {
 public:
  virtual ~Source() = default;

  virtual std::vector<ListedModel> available() = 0;
  virtual std::vector<ResidentModel> loaded() = 0;
  /// Empty if there is none of that name.
  virtual std::optional<ListedModel> find(std::string_view name) = 0;
  /// For a request that names none, from the names of those that serve its purpose.
  virtual std::string default_of(const std::vector<std::string>& names) = 0;
  virtual Lease lease(const ListedModel& model, const Waiting& waiting) = 0;
  virtual void keep_alive(const std::string& /*name*/, std::chrono::seconds /*time*/) {}
};

/// Loads them on demand, and unloads the idle and the least recently used.
std::unique_ptr<Models::Source> cached_source(const ServerOptions& options);

/// Throws kUnsupported for a head that no endpoint takes.
std::string_view purpose_of(const ModelInfo& info);
ServedModel load_served(std::string name, const std::string& model, std::string_view purpose,
                        LoadOptions options);

}  // namespace plancha::server

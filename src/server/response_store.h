#pragma once

#include <list>
#include <mutex>

#include "server/transcript.h"

namespace plancha::server {

struct StoredResponse {
  std::string id, body;
  std::vector<std::string> items;  // of its output, as JSON
  Transcript transcript;           // all that led to it, and itself, but no instructions

  size_t bytes() const { return 2 * body.size() + transcript.bytes(); }  // the items are within the body
};

/// Recent answers of the Responses API. Each API key has its own, and room of its own, in which the least
/// recently used give way. Safe from several threads.
class ResponseStore {
 public:
  void add(size_t key, StoredResponse response);
  /// Null if it is not there.
  std::shared_ptr<const StoredResponse> find(size_t key, std::string_view id);
  bool remove(size_t key, std::string_view id);

 private:
  using Shelf = std::list<std::shared_ptr<const StoredResponse>>;  // last used first

  std::mutex mutex_;
  std::map<size_t, Shelf> shelves_;
};

}  // namespace plancha::server

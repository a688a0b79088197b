#include "server/response_store.h"

#include <algorithm>

namespace plancha::server {
namespace {

constexpr size_t kMaxStoredResponses = 1000, kMaxStoredBytes = 64 << 20;

}  // namespace

void ResponseStore::add(size_t key, StoredResponse response) {
  if (response.bytes() > kMaxStoredBytes) return;
  const std::lock_guard lock(mutex_);
  Shelf& shelf = shelves_[key];
  shelf.push_front(std::make_shared<const StoredResponse>(std::move(response)));
  size_t count = 0, bytes = 0;
  const auto overflows = [&](const auto& stored) {
    return ++count > kMaxStoredResponses || (bytes += stored->bytes()) > kMaxStoredBytes;
  };
  shelf.erase(std::find_if(shelf.begin(), shelf.end(), overflows), shelf.end());
}

std::shared_ptr<const StoredResponse> ResponseStore::find(size_t key, std::string_view id) {
  const std::lock_guard lock(mutex_);
  Shelf& shelf = shelves_[key];
  const auto found = std::ranges::find(shelf, id, &StoredResponse::id);
  if (found == shelf.end()) return nullptr;
  shelf.splice(shelf.begin(), shelf, found);
  return *found;
}

bool ResponseStore::remove(size_t key, std::string_view id) {
  const std::lock_guard lock(mutex_);
  return shelves_[key].remove_if([&](const auto& stored) { return stored->id == id; }) > 0;
}

}  // namespace plancha::server

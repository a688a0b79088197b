#include "plan/cache.h"

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

#include "base/arithmetic.h"

namespace plancha {
namespace {

constexpr int kMostGroups = 16;  // roughly; each costs a page table a sequence
constexpr int kMostStatePages = 256;

int64_t size_of(const CacheLayer& layer) { return int64_t(layer.kv_heads) * layer.head_dim; }
int tokens_kept(int window) { return window == 0 ? std::numeric_limits<int>::max() : window; }

}  // namespace

void assign_cache_groups(std::span<CacheLayer> layers) {
  std::map<int, int64_t, std::greater<>> kinds;  // the size of the layers that keep so many tokens
  int64_t total = 0;
  for (const CacheLayer& layer : layers) {
    kinds[tokens_kept(layer.window)] += size_of(layer);
    total += size_of(layer);
  }
  // The smallest kind fills a page, and each other kind is dealt out over as many groups as it needs.
  int64_t capacity = total;
  for (const auto& [kept, size] : kinds) capacity = std::min(capacity, size);
  capacity = std::max(capacity, total / kMostGroups);
  int first = 0;
  for (const auto& [kept, size] : kinds) {
    std::vector<int64_t> loads(ceil_div(size, capacity));
    for (CacheLayer& layer : layers) {
      if (tokens_kept(layer.window) != kept) continue;
      const auto lightest = std::ranges::min_element(loads);
      *lightest += size_of(layer);
      layer.group = first + int(lightest - loads.begin());
    }
    first += int(std::ranges::count_if(loads, [](int64_t load) { return load > 0; }));
  }
}

std::vector<CacheGroup> cache_groups(std::span<const CacheLayer> layers) {
  std::vector<CacheGroup> groups(1, {layers.empty() ? 0 : 1});
  for (const CacheLayer& layer : layers) {
    groups.resize(std::max<size_t>(groups.size(), layer.group + 1), {1});
    int& window = groups[layer.group].window;
    if (tokens_kept(layer.window) > tokens_kept(window)) window = layer.window;
  }
  return groups;
}

PageLayout::PageLayout(std::span<const CacheLayer> layers,
                       const std::function<int64_t(const CacheLayer&)>& head_bytes,
                       std::span<const StateLayer> states) {
  std::map<int, int64_t> ends;  // by group
  for (const CacheLayer& layer : layers) {
    offsets.push_back(ends[layer.group]);
    bytes = std::max(bytes, ends[layer.group] += layer.kv_heads * head_bytes(layer));
  }
  if (states.empty()) return;
  int slots = 0;
  for (const StateLayer& layer : states) {
    first_slots.push_back(std::exchange(slots, slots + layer.pieces()));
    const int floats = layer.matrix_floats() + (layer.taps - 1 + kMaxStateGuesses) * layer.history_floats();
    slot_bytes = std::max<int64_t>(slot_bytes, round_up(4 * floats, 128));
  }
  bytes = std::max(bytes, ceil_div(slots, kMostStatePages) * slot_bytes);
  page_slots = int(bytes / slot_bytes);
  state_pages = ceil_div(slots, page_slots);
}

}  // namespace plancha

#include "backends/placement.h"

#include <algorithm>

#include "backends/cpu/cpu.h"
#include "backends/footprint.h"
#include "backends/split_program.h"

namespace plancha {
namespace {

struct Place {
  int64_t free;
  std::unique_ptr<Device> device;
  int blocks = 0;  // the layers between two cut points make one
  LayerRange layers{};

  int layer_count() const { return layers.end - layers.first; }
  bool is_cpu() const { return device->description().kind == DeviceKind::kCpu; }
};

// Room for the layers' weights, for a step's activations, and for a cache of a useful size.
bool has_room(const Program& program, Precision precision, const Place& place) {
  constexpr int kCacheTokens = 4096, kStates = 4;
  constexpr int64_t kActivationBytes = 384 << 20;
  const int64_t weights = weight_bytes(program, precision, place.layers);
  const int64_t cache = cache_bytes(program, precision, kCacheTokens, place.layers) +
                        kStates * state_bytes(program, place.layers);
  return weights + weights / 25 + std::min(cache + kActivationBytes, place.free / 4) <= place.free;
}

}  // namespace

std::vector<DeviceShare> share_layers(const Program& program, Precision precision,
                                      std::vector<std::unique_ptr<Device>> devices,
                                      std::optional<int> gpu_layers, const DeviceOptions& options,
                                      int64_t reserved) {
  const std::vector<int> cuts = cut_points(program);
  const int blocks = int(cuts.size()) - 1;
  std::vector<Place> places;
  for (auto& device : devices) places.push_back({device->free_memory() - reserved, std::move(device)});
  // The listed devices take the last layers, so that the head is among them.
  const auto deal = [&] {
    int end = blocks;
    for (auto place = places.rbegin(); place != places.rend(); end -= (place++)->blocks)
      place->layers = {cuts[end - place->blocks], cuts[end]};
  };
  const auto allowed = [&] {
    deal();
    if (gpu_layers) return cuts.back() - places.front().layers.first <= *gpu_layers;
    return std::ranges::all_of(places, [&](const Place& it) {
      return it.blocks == 0 || it.is_cpu() || has_room(program, precision, it);
    });
  };

  // The usual case, in one look.
  places.front().blocks = blocks;
  if (places.size() > 1 || !(places.front().is_cpu() || allowed())) places.front().blocks = 0;
  int placed = places.front().blocks;
  std::vector<Place*> open;
  for (Place& place : places)
    if (!gpu_layers || !place.is_cpu()) open.push_back(&place);
  for (bool grew = true; grew && placed < blocks;) {
    deal();
    std::ranges::sort(open, {}, [](const Place* it) { return std::pair(it->layer_count(), it); });
    grew = std::ranges::any_of(open, [&](Place* place) {
      ++place->blocks;
      if (allowed()) return true;
      --place->blocks;
      return false;
    });
    placed += grew ? 1 : 0;
  }
  if (placed < blocks) {
    auto host = std::ranges::find_if(places, &Place::is_cpu);
    if (host == places.end())
      host = places.insert(places.begin(), {0, cpu::open({.threads = options.threads})});
    host->blocks += blocks - placed;
  }
  deal();
  std::vector<DeviceShare> shares;
  for (Place& place : places)
    if (place.blocks > 0) shares.push_back({std::move(place.device), place.layer_count()});
  return shares;
}

}  // namespace plancha

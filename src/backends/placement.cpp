#include "backends/placement.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "backends/cpu/cpu.h"
#include "backends/offloading_device.h"
#include "backends/split_program.h"
#include "base/os.h"
#include "base/sizes.h"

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

// Of the blocks that no device has room for.
void deal_rest(int rest, std::vector<Place>& places, const Demand& demand) {
  auto taker = std::ranges::find_if(places, &Place::is_cpu);
  const bool offloads = demand.gpu_layers != 0 &&
                        std::ranges::all_of(places, [](const Place& it) { return can_offload(*it.device); });
  if (offloads && !demand.gpu_layers) {
    // Each GPU then leaves about the same share of its weights on the host.
    for (Place& place : places) rest += std::exchange(place.blocks, 0);
    for (; rest > 0; --rest)
      ++std::ranges::max_element(places, {}, [](const Place& it) {
          return it.free / (it.blocks + 1);
        })->blocks;
  }
  if (offloads) taker = places.begin();
  if (taker == places.end())
    taker = places.insert(places.begin(), {0, cpu::open({.threads = demand.threads})});
  taker->blocks += rest;
}

// The longest sequence whose keys and state fit, as the engine will find it.
int context_in(const Program& program, const Demand& demand, const Room& room) {
  const int64_t bytes = demand.cache_bytes > 0 ? std::min(demand.cache_bytes, room.free) : room.free / 10 * 9;
  const int64_t keys = bytes - 2 * state_bytes(program, room.layers);
  const auto lengths = std::views::iota(0, demand.context);
  const auto fits = [&](int less) {
    return cache_bytes(program, demand.precision, less + 1, room.layers) <= keys;
  };
  return int(std::ranges::partition_point(lengths, fits) - lengths.begin());
}

// Offloads what each GPU must, and adds up what the host is left with.
class Placer {
 public:
  Placer(const Program& program, const Demand& demand, std::vector<DeviceShare> shares)
      : program_(program), demand_(demand), shares_(std::move(shares)), context_(demand.context) {
    for (int first = 0; DeviceShare& share : shares_) {
      const Room room{{first, first + share.layers}, share.device->free_memory() - demand.reserved};
      first += share.layers;
      share.device->description().kind == DeviceKind::kCpu ? add_cpu(room) : add_gpu(share.device, room);
    }
  }

  bool gpus_fit() const { return gpus_fit_; }

  /// `reason` is why the host has weights, if it has.
  Placement finish(std::string_view reason) {
    const int64_t host_free = std::max<int64_t>(available_memory() - shared_bytes_, 0);
    if (!gpus_fit_ || host_bytes_ > host_free) {
      if (host_bytes_ > 0) add_need("the host", host_bytes_, host_free);
      return {.summary = formatted("the model does not fit: {}", join(needs_, "; ")),
              .host_bytes = host_bytes_};
    }
    auto device = split_device(std::move(shares_));
    const DeviceDescription& about = device->description();
    std::string summary = formatted("{} ({})", about.id, about.name);
    if (!moved_.empty()) summary += formatted(", with {} in host memory", join(moved_, "; "));
    if (host_bytes_ > 0 && !reason.empty()) summary += formatted(": {}", reason);
    return {std::move(device), summary, host_bytes_, context_};
  }

 private:
  void add_need(std::string_view where, int64_t bytes, int64_t free) {
    needs_.push_back(formatted("{} would hold {} of weights and has {} free", where,
                               human_bytes(double(bytes)), human_bytes(double(std::max<int64_t>(free, 0)))));
  }

  void add_cpu(const Room& room) {
    const int64_t bytes = weight_bytes(program_, demand_.precision, room.layers);
    host_bytes_ += bytes;
    context_ = std::min(context_, context_in(program_, demand_, {room.layers, room.free - bytes}));
  }

  void add_gpu(std::unique_ptr<Device>& device, const Room& room) {
    const Offload offload =
        can_offload(*device)
            ? choose_offload(program_, demand_, room)
            : Offload{.device_bytes = weight_bytes(program_, demand_.precision, room.layers)};
    gpus_fit_ &= offload.fits;
    add_need(device->description().id, offload.device_bytes, room.free);
    if (device->description().kind != DeviceKind::kDiscreteGpu) shared_bytes_ += offload.device_bytes;
    const Room left{room.layers, room.free - offload.device_bytes - offload.step_bytes};
    context_ = std::min(context_, context_in(program_, demand_, left));
    if (offload.moved.empty()) return;
    host_bytes_ += offload.host_bytes;
    moved_.push_back(formatted("{} ({})", moved_in_words(offload), human_bytes(double(offload.host_bytes))));
    device = offloading_device(std::move(device), program_, offload, demand_.threads);
  }

  const Program& program_;
  const Demand& demand_;
  std::vector<DeviceShare> shares_;
  int context_;
  bool gpus_fit_ = true;
  int64_t host_bytes_ = 0;
  int64_t shared_bytes_ = 0;                // on GPUs whose memory is the host's
  std::vector<std::string> moved_, needs_;  // in words
};

}  // namespace

std::vector<DeviceShare> share_layers(const Program& program, const Demand& demand,
                                      std::vector<std::unique_ptr<Device>> devices) {
  const std::optional<int> gpu_layers = demand.gpu_layers;
  const std::vector<int> cuts = cut_points(program);
  const int blocks = int(cuts.size()) - 1;
  std::vector<Place> places;
  for (auto& device : devices) places.push_back({device->free_memory() - demand.reserved, std::move(device)});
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
      return it.blocks == 0 || it.is_cpu() || has_room(program, demand, {it.layers, it.free});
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
  if (placed < blocks) deal_rest(blocks - placed, places, demand);
  deal();
  std::vector<DeviceShare> shares;
  for (Place& place : places)
    if (place.blocks > 0) shares.push_back({std::move(place.device), place.layer_count()});
  return shares;
}

Placement place(const Program& program, const Demand& demand, std::vector<std::unique_ptr<Device>> devices) {
  const bool is_automatic =
      !demand.gpu_layers && !demand.cpu_experts &&
      std::ranges::none_of(devices, [](auto& it) { return it->description().kind == DeviceKind::kCpu; });
  const std::string_view reason = is_automatic ? "the model does not fit the GPU's free memory" : "";
  Placer placer(program, demand, share_layers(program, demand, std::move(devices)));
  if (!placer.gpus_fit() && is_automatic) {
    std::vector<DeviceShare> cpu;
    cpu.push_back({cpu::open({.threads = demand.threads}), cut_points(program).back()});
    if (Placement alone = Placer(program, demand, std::move(cpu)).finish(reason); alone.device) return alone;
  }
  return placer.finish(reason);
}

}  // namespace plancha

#pragma once

#include "backends/footprint.h"
#include "backends/movable.h"

// Which weights leave a GPU that is too small for its layers.
namespace plancha {

/// What is asked of a placement.
struct Demand {
  Precision precision = Precision::kAuto;
  int context = 0;
  bool insists = false;     // on that context, which is otherwise only the model's limit
  int64_t cache_bytes = 0;  // the most that the cache may take; 0 for no limit
  int64_t reserved = 0;     // on each device, for a draft model
  std::optional<int> gpu_layers, cpu_experts;
  int threads = 0;
};

/// Some layers, and the memory that their device has free.
struct Room {
  LayerRange layers;
  int64_t free;
};

/// For the layers' weights, for a step's activations, and for a cache of a useful size.
bool has_room(const Program& program, const Demand& demand, const Room& room);

struct Offload {
  std::vector<Movable> moved;
  bool streams = false;  // there is room for long steps to bring them to the GPU
  int step_rows = 0;     // with any moved
  int64_t host_bytes = 0;
  int64_t device_bytes = 0;  // of the weights that stay, and of the room for those that are streamed
  int64_t step_bytes = 0;    // kept from the cache
  bool fits = true;
};

/// What the demand names; then, unless it leaves no choice, as little more as lets the rest fit.
Offload choose_offload(const Program& program, const Demand& demand, const Room& room);

/// Such as "the embeddings and the experts of 30 layers".
std::string moved_in_words(const Offload& offload);

}  // namespace plancha

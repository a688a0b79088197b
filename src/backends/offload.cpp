#include "backends/offload.h"

#include <algorithm>
#include <map>
#include <set>

#include "backends/held.h"
#include "backends/split_program.h"
#include "base/strings.h"

namespace plancha {
namespace {

using Kind = Movable::Kind;

// A model that fits with the first of these stays whole. Once weights must move, they make room for the
// second.
constexpr int kLeastContext = 4096, kRoomyContext = 32768;
constexpr int kLongestStep = 4096, kShortestStreamedStep = 512, kUnstreamedStep = 128;
constexpr int64_t kRunnerBytes = 4 << 20;  // its counters, and the tables that repack weights

int64_t cache_room(const Program& program, const Demand& demand, const Room& room, int tokens) {
  constexpr int kStates = 4;
  // The engine leaves a tenth of the free memory alone, and pages are not all full.
  const auto padded = [](int64_t bytes) { return bytes / 7 * 8; };
  tokens = demand.insists ? demand.context : std::min(tokens, demand.context);
  int64_t bytes = padded(cache_bytes(program, demand.precision, tokens, room.layers) +
                         kStates * state_bytes(program, room.layers));
  if (!demand.insists) bytes = std::min(bytes, room.free / 4);
  return demand.cache_bytes > 0 ? std::min(bytes, demand.cache_bytes) : bytes;
}

// One try at fitting, with steps of one length.
class Fitting {
 public:
  Fitting(const Program& program, const Demand& demand, const Room& room, int step_rows, int context)
      : program_(program),
        precision_(demand.precision),
        offload_{.streams = step_rows >= kShortestStreamedStep,
                 .step_rows = step_rows,
                 .step_bytes = step_bytes(program, step_rows)},
        staying_(weight_bytes(program, precision_, room.layers)),
        free_(room.free - kRunnerBytes - offload_.step_bytes - cache_room(program, demand, room, context)) {}

  void move(const Movable& it) {
    int64_t bytes = 0;
    for (const Weight weight : it.weights) bytes += held(program_.weights[weight], precision_).bytes;
    offload_.moved.push_back(it);
    offload_.host_bytes += bytes;
    staying_ -= bytes;
    if (offload_.streams && it.streams())
      largest_load_ = std::max(largest_load_, loads_[{it.plan, it.layer}] += bytes);
  }
  bool fits() const { return device_bytes() + device_bytes() / 50 <= free_; }
  Offload take() {
    offload_.device_bytes = device_bytes();
    offload_.fits = fits();
    return std::move(offload_);
  }

 private:
  // One load arrives while the one before is in use.
  int64_t device_bytes() const { return staying_ + 2 * largest_load_; }

  const Program& program_;
  Precision precision_;
  Offload offload_;
  int64_t staying_, free_, largest_load_ = 0;
  std::map<std::pair<int, int>, int64_t> loads_;  // their bytes, by plan and layer
};

struct Choices {
  std::vector<Movable> named;     // by the demand
  std::vector<Movable> optional;  // the first to go first
  bool is_open;                   // the demand leaves the rest to us
};

Choices choices_for(const Program& program, const Demand& demand, LayerRange layers) {
  const int first_on_gpu = demand.gpu_layers ? cut_points(program).back() - *demand.gpu_layers : 0;
  Choices choices;
  int experts = 0;
  for (const Movable& it : movables(program)) {
    const bool is_named = it.kind == Kind::kExperts && experts++ < demand.cpu_experts.value_or(0);
    if (layers.contains(it.layer))
      (is_named || it.layer < first_on_gpu ? choices.named : choices.optional).push_back(it);
  }
  choices.is_open = !demand.gpu_layers && demand.cpu_experts.value_or(experts) >= experts;
  std::ranges::stable_sort(choices.optional, {}, &Movable::kind);
  if (!choices.is_open) choices.optional.clear();
  return choices;
}

Offload try_offload(Fitting fitting, const Choices& choices) {
  for (const Movable& it : choices.named) fitting.move(it);
  const auto group_of = [](const Movable& it) { return std::tuple(it.kind, it.plan, it.layer); };
  for (const Movable* last = nullptr; const Movable& it : choices.optional) {
    if (fitting.fits() && (!last || group_of(*last) != group_of(it))) break;
    fitting.move(*(last = &it));
  }
  return fitting.take();
}

}  // namespace

bool has_room(const Program& program, const Demand& demand, const Room& room) {
  constexpr int64_t kActivationBytes = 384 << 20;
  const int64_t weights = weight_bytes(program, demand.precision, room.layers);
  const int64_t cache = cache_room(program, demand, room, kLeastContext);
  const int64_t rest = demand.insists ? cache + std::min(kActivationBytes, room.free / 8)
                                      : std::min(cache + kActivationBytes, room.free / 4);
  return weights + weights / 25 + rest <= room.free;
}

Offload choose_offload(const Program& program, const Demand& demand, const Room& room) {
  const Choices choices = choices_for(program, demand, room.layers);
  if (choices.named.empty() && (!choices.is_open || has_room(program, demand, room))) {
    const int64_t bytes = weight_bytes(program, demand.precision, room.layers);
    return {.device_bytes = bytes, .fits = bytes < room.free};
  }
  const auto attempt = [&](int rows, int context) {
    return try_offload({program, demand, room, rows, context}, choices);
  };
  for (int rows = kLongestStep; rows >= kShortestStreamedStep; rows /= 2)
    if (Offload it = attempt(rows, choices.is_open ? kRoomyContext : kLeastContext);
        it.fits && it.step_bytes <= room.free / 4)
      return it;
  if (Offload it = attempt(kShortestStreamedStep, kLeastContext); it.fits) return it;
  Offload last = attempt(kUnstreamedStep, kLeastContext);
  // Those who name the layers may leave the cache as little as they like.
  if (!choices.is_open) last.fits = last.device_bytes + last.step_bytes < room.free;
  return last;
}

std::string moved_in_words(const Offload& offload) {
  constexpr std::array kNames = {"the embeddings", "the experts", "the MLPs", "the other matrices",
                                 "the head"};
  std::map<Kind, std::set<std::pair<int, int>>> layers;
  for (const Movable& it : offload.moved) layers[it.kind].emplace(it.plan, it.layer);
  std::string words;
  for (size_t left = layers.size(); const auto& [kind, all] : layers) {
    words += kNames[int(kind)];
    if (kind != Kind::kTable && kind != Kind::kHead)
      words += formatted(" of {} layer{}", all.size(), all.size() == 1 ? "" : "s");
    words += --left > 1 ? ", " : left == 1 ? " and " : "";
  }
  return words;
}

}  // namespace plancha

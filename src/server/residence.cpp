#include "server/residence.h"

#include <algorithm>
#include <ctime>
#include <ranges>

#include "backends/devices.h"
#include "base/log.h"
#include "server/model_source.h"

namespace plancha::server {
namespace {

constexpr auto kResidenceTick = std::chrono::milliseconds(100);

/// The weights, a step's activations and a cache of a useful size.
int64_t memory_needed(const ModelInfo& info) {
  constexpr int kCacheTokens = 4096;
  constexpr int64_t kActivationBytes = 384 << 20;
  return info.weight_bytes + info.weight_bytes / 25 + kActivationBytes +
         info.cache_bytes_per_token * std::min(info.context, kCacheTokens);
}

}  // namespace

LoadOptions for_encoders(LoadOptions options) {
  options.context = 0;
  options.draft.clear();
  return options;
}

Lease Residence::Slot::grant() {
  last_used = Clock::now();
  if (Lease lease = leases.lock()) return lease;
  Lease lease(std::make_shared<Lease>(served), served.get());  // counted apart from other owners
  leases = lease;
  return lease;
}

void Residence::Slot::serve_waiting(Arrival& waiting) {
  arrival.reset();
  waiting.promise.set_value(grant());
}

Residence::Residence(ServerOptions options)
    : options_(std::move(options)), keeper_([this](const std::stop_token& stop) { keep(stop); }) {
  open_gauges();  // so that a wrong --device is an error at the start
}

Lease Residence::lease(const ListedModel& model, const Models::Waiting& waiting) {
  std::unique_lock lock(mutex_);
  Slot& slot = slots_[model.name];
  if (slot.served && &slot != leaving_) return slot.grant();
  std::shared_ptr<Arrival> arrival = slot.arrival.lock();
  if (!arrival) {
    slot.arrival = arrival = std::make_shared<Arrival>();
    if (!slot.served) slot.listing = model;
    std::erase(queue_, &slot);  // those who queued before have left
    queue_.push_back(&slot);
    wake_.notify_one();
  }
  lock.unlock();
  const std::shared_future<Lease> lease = arrival->lease;
  while (lease.wait_for(kResidenceTick) != std::future_status::ready) waiting();
  return lease.get();
}

std::vector<ResidentModel> Residence::loaded() {
  const std::lock_guard lock(mutex_);
  std::vector<ResidentModel> models;
  for (const Slot& slot : std::views::values(slots_)) {
    if (!slot.served) continue;
    ResidentModel& resident = models.emplace_back(ResidentModel{slot.listing, slot.served});
    const auto idle = std::chrono::floor<std::chrono::seconds>(Clock::now() - slot.last_used);
    if (slot.patience.count() >= 0) resident.expires = std::time(nullptr) + (slot.patience - idle).count();
  }
  return models;
}

void Residence::keep_alive(const std::string& name, std::chrono::seconds time) {
  const std::lock_guard lock(mutex_);
  slots_[name].patience = std::min<std::chrono::seconds>(time, std::chrono::years(100));
}

void Residence::keep(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (!stop.stop_requested()) {
    for (Slot& slot : std::views::values(slots_)) {
      if (slot.in_use()) {
        slot.last_used = Clock::now();
      } else if (slot.served && slot.patience.count() >= 0 &&
                 Clock::now() - slot.last_used >= slot.patience) {
        unload(slot, "it is idle", lock);
        gauges_.clear();  // an open GPU takes memory too
      }
    }
    while (!queue_.empty() && admit_first(lock)) {
    }
    const size_t queued = queue_.size();
    if (queued == 0) leaving_ = nullptr;
    wake_.wait_for(lock, stop, kResidenceTick, [&] { return queue_.size() != queued; });
  }
}

bool Residence::admit_first(std::unique_lock<std::mutex>& lock) {
  Slot& wanted = *queue_.front();
  const std::shared_ptr<Arrival> arrival = wanted.arrival.lock();
  const auto move_on = [&] {
    queue_.pop_front();
    leaving_ = nullptr;
    return true;
  };
  if (!arrival) return move_on();
  if (wanted.served) return wanted.serve_waiting(*arrival), move_on();
  try {
    if (has_room(wanted, lock)) {
      wanted.loader =
          std::jthread([this, &wanted, arrival, model = wanted.listing] { load(wanted, model, *arrival); });
      wanted.loading = true;
      return move_on();
    }
  } catch (...) {
    if (!lock) lock.lock();
    wanted.arrival.reset();
    arrival->promise.set_exception(std::current_exception());
    return move_on();
  }
  const auto order = [&](const Slot& it) {
    return std::tuple(it.in_use(), it.in_use() && &it != leaving_, it.last_used);
  };
  Slot* victim = nullptr;
  for (Slot& slot : std::views::values(slots_))
    if (slot.served && (!victim || order(slot) < order(*victim))) victim = &slot;
  if (std::exchange(leaving_, victim) != victim && victim && victim->in_use())
    log_info("{} waits for the requests of {} to end", wanted.listing.name, victim->listing.name);
  if (!victim || victim->in_use()) return false;
  unload(*victim, formatted("{} needs its room", wanted.listing.name), lock);
  return true;
}

// A model that is alone always has room: what does not fit the GPU goes to the CPU.
bool Residence::has_room(const Slot& wanted, std::unique_lock<std::mutex>& lock) {
  int present = 0;
  int64_t needed = memory_needed(wanted.listing.info);
  for (const Slot& slot : std::views::values(slots_)) {
    if (slot.served || slot.loading) ++present;
    if (slot.loading) needed += memory_needed(slot.listing.info);
  }
  if (present == 0 || present >= options_.max_loaded) return present == 0;
  lock.unlock();
  if (gauges_.empty()) gauges_ = open_gauges();
  int64_t free = 0;
  for (const auto& device : gauges_) free += device->free_memory();
  lock.lock();
  return needed <= free;
}

std::vector<std::unique_ptr<Device>> Residence::open_gauges() const {
  std::vector<std::unique_ptr<Device>> gauges;
  for (const auto name : std::views::split(options_.load.device, ','))
    gauges.push_back(open_device(std::string_view(name), {.threads = 1, .tier = options_.load.tier}).device);
  return gauges;
}

void Residence::load(Slot& slot, const ListedModel& model, Arrival& arrival) {
  std::shared_ptr<const ServedModel> served;
  std::exception_ptr failure;
  log_info("{}: loading", model.name);
  try {
    const LoadOptions options = model.purpose == "generation" ? options_.load : for_encoders(options_.load);
    served =
        std::make_shared<const ServedModel>(load_served(model.name, model.info.name, model.purpose, options));
  } catch (...) {
    failure = std::current_exception();
  }
  const std::lock_guard lock(mutex_);
  slot.loading = false;
  if (failure) {
    slot.arrival.reset();
    return arrival.promise.set_exception(failure);
  }
  slot.listing.info = served->model().info();
  slot.served = std::move(served);
  slot.patience = std::chrono::seconds(options_.idle_seconds);
  slot.serve_waiting(arrival);
}

// Freeing a model takes a while, and requests to the others go on meanwhile.
void Residence::unload(Slot& slot, std::string_view reason, std::unique_lock<std::mutex>& lock) {
  std::shared_ptr<const ServedModel> served = std::exchange(slot.served, nullptr);
  lock.unlock();
  log_info("{}: unloaded, as {}", served->name, reason);
  served.reset();
  lock.lock();
}

}  // namespace plancha::server

#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <thread>

#include "backends/device.h"
#include "server/models.h"

namespace plancha::server {

/// Less the context and the draft, which among a whole cache's models are meant for those that generate.
LoadOptions for_encoders(LoadOptions options);

/// Which of the cached models are in memory. Requests queue for those that are not, and one thread, the
/// keeper, makes room for them in order and starts a thread for each load.
class Residence {
 public:
  explicit Residence(ServerOptions options);

  Lease lease(const ListedModel& model, const Models::Waiting& waiting);
  std::vector<ResidentModel> loaded();
  void keep_alive(const std::string& name, std::chrono::seconds time);

 private:
  using Clock = std::chrono::steady_clock;

  /// Shared by the requests that wait for one model. Its lease keeps the model until they have all woken.
  struct Arrival {
    std::promise<Lease> promise;
    std::shared_future<Lease> lease = promise.get_future().share();
  };

  struct Slot {
    ListedModel listing;
    std::shared_ptr<const ServedModel> served;
    std::weak_ptr<const ServedModel> leases;
    std::weak_ptr<Arrival> arrival;
    bool loading = false;
    Clock::time_point last_used;
    std::chrono::seconds patience{};  // with being idle; negative for no limit
    std::jthread loader;

    bool in_use() const { return !leases.expired(); }
    Lease grant();
    void serve_waiting(Arrival& waiting);
  };

  void keep(const std::stop_token& stop);
  /// Returns whether the queue's first may move on at once.
  bool admit_first(std::unique_lock<std::mutex>& lock);
  bool has_room(const Slot& wanted, std::unique_lock<std::mutex>& lock);
  void load(Slot& slot, const ListedModel& model, Arrival& arrival);
  void unload(Slot& slot, std::string_view reason, std::unique_lock<std::mutex>& lock);
  std::vector<std::unique_ptr<Device>> open_gauges() const;

  const ServerOptions options_;
  std::vector<std::unique_ptr<Device>> gauges_;  // opened only to read their free memory
  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::deque<Slot*> queue_;
  /// A busy model whose room is needed. New requests for it join the queue, or it might never fall idle.
  Slot* leaving_ = nullptr;
  std::map<std::string, Slot> slots_;  // never erased
  std::jthread keeper_;                // last, so that it ends first
};

}  // namespace plancha::server

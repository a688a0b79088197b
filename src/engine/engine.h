#pragma once

#include <future>
#include <thread>

#include "engine/scheduler.h"

namespace plancha::engine {

class Engine;

/// A caller's hold on its jobs. Destroying it stops those that are unfinished. The engine must outlive it.
class Ticket {
 public:
  Ticket(Engine& engine, std::shared_ptr<Request> request) : engine_(&engine), request_(std::move(request)) {}
  Ticket(Ticket&&) = default;
  Ticket& operator=(Ticket&&) = delete;
  ~Ticket();

  /// The events so far, once there are any. Empty at the deadline, or if cancelled.
  std::vector<Event> take(Clock::time_point deadline) const;
  /// All the events, once every job has ended. `tick` is called about ten times a second.
  std::vector<Event> collect(const std::function<void()>& tick) const;
  /// The same for jobs of one event each, by job.
  std::vector<Event> wait(const std::function<void()>& tick) const;
  void stop(int job) const;
  void cancel() const;

 private:
  friend class Engine;

  Engine* engine_;
  std::shared_ptr<Request> request_;
};

struct EngineOptions {
  std::function<std::unique_ptr<Device>(const Program&)> reopen_device;  // after the last one has failed
  SchedulerOptions scheduler;
  int max_queue = 0;  // calls beyond SchedulerOptions::max_sequences; 0 for any number
};

/// The thread that owns a model's scheduler. Any thread may give it work.
class Engine {
 public:
  /// Loads the weights, on the caller's thread.
  Engine(models::Network network, std::optional<models::Network> draft, std::unique_ptr<Device> device,
         EngineOptions options);
  ~Engine();

  /// Throws kBusy if the queue is full. Work that is under way is not asked again.
  void check_queue() const;
  /// Each call gets a fair share of the steps, the places and the cache. With `earlier`, the jobs join that
  /// call's, behind them.
  Ticket submit(std::vector<Job> jobs, const Ticket* earlier = nullptr);
  /// Runs a task on the engine's thread, once that has nothing else to do.
  void call(std::function<void(Device&, Scheduler&)> task);

  const models::Network& network() const { return network_; }
  int context() const { return context_; }
  Metrics metrics() const;

 private:
  friend class Ticket;
  struct Inbox {
    std::vector<std::pair<std::shared_ptr<Request>, std::vector<Job>>> requests;
    int64_t jobs = 0, calls = 0;
    std::deque<std::packaged_task<void()>> tasks;
    bool closed = false;
  };

  void load();
  void run();
  bool wait_for_work();
  void work();
  void recover(const std::exception& error);
  void publish_metrics(int calls);
  bool forked() const;
  void check_process() const;
  void check_caller() const;

  models::Network network_;
  std::optional<models::Network> draft_;
  const EngineOptions options_;
  const int64_t process_;
  int context_ = 0;
  /// Waking a thread takes longer than a GPU needs for a short text, so both sides poll this long first.
  Clock::duration spin_{};

  // The engine's thread alone touches these.
  Metrics counts_, draft_counts_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Scheduler> scheduler_;
  std::vector<std::weak_ptr<Request>> accepted_;
  std::optional<Clock::time_point> next_attempt_;  // to load the model again

  std::atomic<bool> has_mail_ = false, has_stopped_jobs_ = false;
  mutable std::mutex mutex_;
  /// On the heap, since a forked process must leave it alone: it counts a waiter that is not there.
  std::unique_ptr<std::condition_variable> mail_ = std::make_unique<std::condition_variable>();
  Inbox inbox_;
  Metrics metrics_;
  int64_t calls_ = 0;  // in the scheduler
  std::thread thread_;
};

}  // namespace plancha::engine

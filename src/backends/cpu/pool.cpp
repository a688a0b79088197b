#include "backends/cpu/pool.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "base/log.h"
#include "base/os.h"

namespace plancha::cpu {
namespace {

/// Longer than the gap between two steps of a model, and far shorter than a time slice.
constexpr std::chrono::microseconds kSpin{200};

/// Waiting that costs the waker one load unless somebody has fallen asleep.
class Signal {
 public:
  template <class Ready>
  void await(const Ready& ready) {
    if (ready()) return;
    for (const auto end = std::chrono::steady_clock::now() + kSpin; std::chrono::steady_clock::now() < end;) {
      for (int i = 0; i < 16; ++i) {
        if (ready()) return;
        hwy::Pause();
      }
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, ready);
    --sleepers_;
  }

  void notify() {
    if (sleepers_ == 0) return;
    mutex_.lock();  // a sleeper that has counted itself is now in wait()
    mutex_.unlock();
    changed_.notify_all();
  }

 private:
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace

class Pool::Crew {
 public:
  explicit Crew(int threads) : threads_(threads) {
    try {
      for (int i = 1; i < threads; ++i) workers_.emplace_back([this] { serve(); });
    } catch (const std::system_error& error) {
      log_info("running on {} of {} threads: {}", workers_.size() + 1, threads, error.what());
    }
  }

  ~Crew() {
    unclaimed_ = kStop;
    started_.notify();
    for (std::thread& worker : workers_) worker.join();
  }

  void run(const Loop& loop) {
    loop_ = loop;
    most_.store(loop.most, std::memory_order_relaxed);
    unfinished_.store(loop.count, std::memory_order_relaxed);
    unclaimed_ = loop.count;
    started_.notify();
    work();
    finished_.await([this] { return unfinished_ == 0; });
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  static constexpr int kStop = -1;

  void serve() {
    while (unclaimed_ != kStop) {
      work();
      started_.await([this] { return unclaimed_ != 0; });
    }
  }

  // loop_ is read only with a claim in hand, and the loop cannot end before that claim is finished.
  void work() {
    for (int left = unclaimed_; left > 0;) {
      const int claim = std::clamp(left / (2 * threads_), 1, most_.load(std::memory_order_relaxed));
      if (!unclaimed_.compare_exchange_weak(left, left - claim)) continue;
      try {
        for (int i = loop_.count - left, end = i + claim; i < end; ++i) loop_.call(loop_.state, i);
      } catch (...) {
        const std::lock_guard lock(failure_mutex_);
        if (!failure_) failure_ = std::current_exception();
      }
      if ((unfinished_ -= claim) == 0) finished_.notify();
      left = unclaimed_;
    }
  }

  alignas(64) std::atomic<int> unclaimed_ = 0;
  std::atomic<int> most_ = 1;
  alignas(64) std::atomic<int> unfinished_ = 0;
  alignas(64) Loop loop_{};
  int threads_;
  Signal started_, finished_;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  std::vector<std::thread> workers_;
};

Pool::Pool(int threads) : threads_(threads), process_(process_id()), crew_(std::make_unique<Crew>(threads)) {}

Pool::~Pool() {
  if (process_ != process_id()) std::ignore = crew_.release();  // its threads and locks are the parent's
}

void Pool::revive() {
  if (process_ == process_id()) return;
  std::ignore = crew_.release();
  crew_ = std::make_unique<Crew>(threads_);
  process_ = process_id();
}

void Pool::run(const Loop& loop) {
  if (loop.count > 1 && threads_ > 1) return crew_->run(loop);
  for (int i = 0; i < loop.count; ++i) loop.call(loop.state, i);
}

}  // namespace plancha::cpu

#include "backends/cpu/pool.h"

#include <hwy/cache_control.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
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
  explicit Crew(int threads) : shares_(threads) {
    try {
      for (int i = 1; i < threads; ++i) workers_.emplace_back([this, i] { serve(i); });
    } catch (const std::system_error& error) {
      log_info("running on {} of {} threads: {}", workers_.size() + 1, threads, error.what());
    }
  }

  ~Crew() {
    loops_ = kStop;
    started_.notify();
    for (std::thread& worker : workers_) worker.join();
  }

  void run(const Loop& loop) {
    loop_ = loop;
    unfinished_.store(loop.count, std::memory_order_relaxed);
    const auto start = [&](int64_t share) { return int(ceil_div(share * loop.count, std::ssize(shares_))); };
    for (int i = 0; i < std::ssize(shares_); ++i)
      shares_[i].left.store({start(i), start(i + 1)}, std::memory_order_release);
    ++loops_;
    started_.notify();
    work(0);
    finished_.await([this] { return unfinished_ == 0; });
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  static constexpr int64_t kStop = -1;

  struct alignas(8) Range {
    int begin, end;
  };
  struct alignas(128) Share {  // processors fetch cache lines in pairs
    std::atomic<Range> left;
  };

  void serve(int thread) {
    for (int64_t seen = loops_; seen != kStop; seen = loops_) {
      work(thread);
      started_.await([&] { return loops_ != seen; });
    }
  }

  // loop_ is read only with a claim in hand, and the loop cannot end before that claim is reported.
  void work(int thread) {
    int done = 0;
    for (size_t i = 0; i < shares_.size(); ++i) {
      std::atomic<Range>& share = shares_[(thread + i) % shares_.size()].left;
      for (Range left = share; left.begin < left.end;) {
        // The owner goes on from the front, one at a time. Others take a third, from the back.
        const int cut = i == 0 ? left.begin + 1 : left.end - ceil_div(left.end - left.begin, 3);
        const Range front = {left.begin, cut}, back = {cut, left.end};
        if (!share.compare_exchange_weak(left, i == 0 ? back : front)) continue;
        done += perform(i == 0 ? front : back);
        left = share;
      }
    }
    if (done > 0 && (unfinished_ -= done) == 0) finished_.notify();
  }

  int perform(Range tasks) {
    try {
      for (int i = tasks.begin; i < tasks.end; ++i) loop_.call(loop_.state, i);
    } catch (...) {
      const std::lock_guard lock(failure_mutex_);
      if (!failure_) failure_ = std::current_exception();
    }
    return tasks.end - tasks.begin;
  }

  std::vector<Share> shares_;  // a thread each
  Signal started_, finished_;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  std::vector<std::thread> workers_;
  alignas(64) std::atomic<int64_t> loops_ = 0;  // so far
  Loop loop_{};
  alignas(64) std::atomic<int> unfinished_ = 0;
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

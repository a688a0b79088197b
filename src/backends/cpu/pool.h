#pragma once

#include <memory>

namespace plancha::cpu {

/// Threads that share loops with their caller. They spin briefly between loops, then sleep. Each starts on a
/// run of neighbouring tasks, so that it reads memory in one stream, and then takes from the others' runs, so
/// that a thread that is slow or asleep holds nobody up. For one caller at a time.
class Pool {
 public:
  /// `threads` counts the caller.
  explicit Pool(int threads);
  ~Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  int threads() const { return threads_; }
  /// Starts the threads anew if the process has forked, which leaves them behind.
  void revive();

  /// Calls task(i) for each i below `count`. Rethrows the first failure, once the loop has ended.
  template <class Task>
  void run(int count, const Task& task) {
    run({count, &task, [](const void* state, int i) { (*static_cast<const Task*>(state))(i); }});
  }

 private:
  struct Loop {
    int count;
    const void* state;
    void (*call)(const void* state, int index);
  };
  class Crew;

  void run(const Loop& loop);

  int threads_;
  int process_;
  std::unique_ptr<Crew> crew_;
};

}  // namespace plancha::cpu

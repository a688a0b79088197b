#include "engine/request.h"

#include <utility>

namespace plancha::engine {

void Request::post(Event event) {
  const std::lock_guard lock(mutex_);
  if (event.finish) --unfinished_;
  events_.push_back(std::move(event));
}

void Request::wake() {
  std::unique_lock lock(mutex_);
  if (!ready()) return;
  lock.unlock();
  changed_.notify_one();
}

void Request::fail(const std::exception_ptr& error) {
  {
    const std::lock_guard lock(mutex_);
    if (finished() || cancelled_) return;
    error_ = error;
  }
  cancel();
}

void Request::cancel() {
  cancelled_ = true;
  wake();
}

std::vector<Event> Request::take(Clock::time_point deadline, bool all) {
  std::unique_lock lock(mutex_);
  wants_all_ = all;
  if (!changed_.wait_until(lock, deadline, [&] { return ready(); })) return {};
  if (error_ && (all || events_.empty())) std::rethrow_exception(error_);
  return std::exchange(events_, {});
}

}  // namespace plancha::engine

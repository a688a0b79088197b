#include "engine/request.h"

#include <utility>

namespace plancha::engine {

uint64_t next_serial() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

Error error_of(const std::exception& exception) {
  if (const auto* known = dynamic_cast<const Error*>(&exception)) return *known;
  if (dynamic_cast<const std::bad_alloc*>(&exception) != nullptr)
    return {ErrorKind::kOutOfMemory, "the host is out of memory"};
  return {ErrorKind::kDevice, exception.what()};
}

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

void Request::fail(const Error& error) {
  {
    const std::lock_guard lock(mutex_);
    if (finished() || cancelled_) return;
    error_ = {error.kind(), error.what()};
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
  if (error_ && (all || events_.empty())) throw Error(error_->first, error_->second);
  return std::exchange(events_, {});
}

}  // namespace plancha::engine

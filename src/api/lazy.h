#pragma once

#include <mutex>
#include <optional>

namespace plancha {

/// Made on first use, by one thread. A failure is thrown again at the next.
template <class T>
class Lazy {
 public:
  template <class Make>
  const T& get(Make make) const {
    const std::lock_guard lock(mutex_);
    return value_ ? *value_ : value_.emplace(make());
  }

 private:
  mutable std::mutex mutex_;
  mutable std::optional<T> value_;
};

}  // namespace plancha

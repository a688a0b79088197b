#include "base/parallel.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

#include "base/os.h"

namespace plancha {

void parallel_for(int64_t count, const std::function<void(int64_t)>& task) {
  std::atomic<int64_t> next = 0;
  const auto work = [&] {
    try {
      for (int64_t index = 0; (index = next++) < count;) task(index);
    } catch (...) {
      next = count;
      throw;
    }
  };
  const int64_t threads = count > 1 ? std::min<int64_t>(count, usable_cores()) : 1;
  std::vector<std::future<void>> helpers;
  for (int64_t i = 1; i < threads; ++i)
    helpers.push_back(std::async(std::launch::async | std::launch::deferred, work));
  work();
  for (auto& helper : helpers) helper.get();
}

}  // namespace plancha

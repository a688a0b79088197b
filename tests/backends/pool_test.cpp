#include "backends/cpu/pool.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <latch>
#include <stdexcept>
#include <thread>
#include <vector>

namespace plancha::cpu {
namespace {

/// Returns only if every thread of the pool takes a task.
void meet(Pool& pool) {
  std::latch everyone(pool.threads());
  pool.run(pool.threads(), [&](int) { everyone.arrive_and_wait(); });
}

TEST(Pool, RunsEachTaskOnceWithMoreThreadsThanCores) {
  Pool pool(9);
  for (int count = 0; count < 2000; ++count) {
    std::vector<int> calls(count % 97);
    pool.run(int(calls.size()), [&](int i) { ++calls[i]; });
    ASSERT_EQ(std::ranges::count(calls, 1), std::ssize(calls));
  }
}

TEST(Pool, RethrowsAFailureAndCarriesOn) {
  Pool pool(4);
  const auto failing = [](int i) {
    if (i % 7 == 3) throw std::range_error("task");
  };
  EXPECT_THROW(pool.run(100, failing), std::range_error);
  meet(pool);
}

TEST(Pool, SleepsWhenIdleAndWakes) {
  Pool pool(4);
  meet(pool);
  const std::clock_t start = std::clock();
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  EXPECT_LT(std::clock() - start, CLOCKS_PER_SEC / 20);
  meet(pool);
}

TEST(Pool, WorksInTheChildOfAFork) {
  Pool pool(3);
  meet(pool);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    pool.revive();
    meet(pool);
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  meet(pool);
}

}  // namespace
}  // namespace plancha::cpu

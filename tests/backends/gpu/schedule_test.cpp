#include "backends/gpu/schedule.h"

#include <gtest/gtest.h>

#include <random>

// Validation layers cannot see accesses through device addresses, so the order is checked here.
namespace plancha::gpu {
namespace {

using Access = Dispatch::Access;

Schedule random_schedule(int seed) {
  std::mt19937 random(seed);
  Schedule schedule;
  const int count = 2 + int(random() % 30);
  for (int i = 0; i < count; ++i)
    schedule.add_buffer({random() % 8 ? Space::kArena : Space::kNone, 1 + int64_t(random() % 5000)});
  for (int i = 0; i < 2 * count; ++i) {
    const auto nearby = [&] { return int(i / 2 + random() % 4) % count; };
    Dispatch& it = schedule.dispatches.emplace_back().writes("", nearby()).set("number", 1);
    for (auto reads = random() % 3; reads > 0; --reads) it.reads("", nearby());
  }
  schedule.arrange();
  return schedule;
}

bool share_bytes(const Schedule& schedule, int first, int second) {
  const Region &a = schedule.buffers[first], &b = schedule.buffers[second];
  return first == second || (a.space == Space::kArena && b.space == Space::kArena &&
                             a.offset < b.offset + b.bytes && b.offset < a.offset + a.bytes);
}

TEST(Schedule, NoDispatchWritesWhatAnotherOfItsStageTouches) {
  for (int seed = 0; seed < 200; ++seed) {
    const Schedule schedule = random_schedule(seed);
    const auto& all = schedule.dispatches;
    ASSERT_EQ(all.back().stage, schedule.stages - 1);
    for (size_t i = 1; i < all.size(); ++i) {
      ASSERT_LE(unsigned(all[i].stage - all[i - 1].stage), 1U) << "a wait needs the stage before it";
      for (size_t j = 0; j < i; ++j)
        for (const auto& a : all[i].arguments)
          for (const auto& b : all[j].arguments)
            ASSERT_FALSE(all[i].stage == all[j].stage && a.buffer >= 0 && b.buffer >= 0 &&
                         (a.access == Access::kWrite || b.access == Access::kWrite) &&
                         share_bytes(schedule, a.buffer, b.buffer))
                << "seed " << seed;
    }
  }
}

TEST(Schedule, ReadsFindTheirOwnBufferInTheArena) {
  for (int seed = 0; seed < 200; ++seed) {
    const Schedule schedule = random_schedule(seed);
    std::vector<bool> overwritten(schedule.buffers.size()), written = overwritten;
    for (const Dispatch& dispatch : schedule.dispatches) {
      for (const auto& it : dispatch.arguments) {
        if (it.buffer < 0 || schedule.buffers[it.buffer].space != Space::kArena) continue;
        const Region& buffer = schedule.buffers[it.buffer];
        ASSERT_FALSE(overwritten[it.buffer]) << "seed " << seed;
        ASSERT_EQ(buffer.offset % 16, 0);
        ASSERT_LE(buffer.offset + buffer.bytes + kSlackBytes, schedule.arena_bytes);
        if (it.access != Access::kWrite) continue;
        for (int other = 0; other < std::ssize(written); ++other)
          if (written[other] && other != it.buffer && share_bytes(schedule, other, it.buffer))
            overwritten[other] = true;
        written[it.buffer] = true;
      }
    }
  }
}

TEST(Schedule, AChainTakesTurnsInTwoBuffers) {
  Schedule schedule;
  for (int i = 0; i <= 100; ++i) schedule.add_buffer({Space::kArena, 1024});
  for (int i = 0; i < 100; ++i) schedule.dispatches.emplace_back().reads("", i).writes("", i + 1);
  schedule.arrange();
  EXPECT_EQ(schedule.stages, 100);
  EXPECT_EQ(schedule.arena_bytes, 2048 + kSlackBytes);
}

TEST(Schedule, PartsOfOneOutputShareAStageUnlessItIsBeingRead) {
  Schedule schedule;
  const int in = schedule.add_buffer({Space::kArena, 64}), out = schedule.add_buffer({Space::kArena, 64});
  schedule.dispatches.emplace_back().reads("", in).writes("", out);
  schedule.dispatches.emplace_back().reads("", in).writes("", out).shares_output = true;
  schedule.dispatches.emplace_back().reads("", out);
  schedule.dispatches.emplace_back().writes("", out).shares_output = true;
  schedule.arrange();
  std::vector<int> stages;
  for (const Dispatch& it : schedule.dispatches) stages.push_back(it.stage);
  EXPECT_EQ(stages, (std::vector{0, 0, 1, 2}));
}

}  // namespace
}  // namespace plancha::gpu

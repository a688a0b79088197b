#pragma once

#include "engine/jobs.h"
#include "plancha/encoders.h"

namespace plancha {

/// How many jobs are made at a time, and how many of those are worth a thread.
struct Slices {
  size_t jobs = 256, jobs_per_thread = 64;
};
constexpr Slices kImageSlices{128, 1};

/// Runs any number of jobs that read one value each, hands `take` the values in order, and returns how many
/// tokens were read. Jobs are made a slice at a time, on several threads, while the engine works on the
/// slices before.
int64_t read_each(engine::Engine& engine, size_t count, const std::function<engine::Job(size_t)>& make_job,
                  const std::function<void(size_t, Matrix&)>& take, const ProgressCallback& progress,
                  Slices slices = {});

/// The same for values of one row, which it stacks.
Encoded read_rows(engine::Engine& engine, size_t count, const std::function<engine::Job(size_t)>& make_job,
                  const ProgressCallback& progress, Slices slices = {});

}  // namespace plancha

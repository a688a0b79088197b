#pragma once

#include "engine/jobs.h"
#include "plancha/encoders.h"

namespace plancha {

/// Runs any number of jobs that read one value each, hands `take` the values in order, and returns how many
/// tokens were read. Jobs are made a slice at a time, on several threads, while the engine works on the
/// slices before.
int64_t read_each(engine::Engine& engine, size_t count, const std::function<engine::Job(size_t)>& make_job,
                  const std::function<void(size_t, Matrix&)>& take, const ProgressCallback& progress);

/// The same for values of one row, which it stacks.
Encoded read_rows(engine::Engine& engine, size_t count, const std::function<engine::Job(size_t)>& make_job,
                  const ProgressCallback& progress);

}  // namespace plancha

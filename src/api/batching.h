#pragma once

#include "engine/jobs.h"
#include "plancha/encoders.h"

namespace plancha {

/// Runs any number of jobs that read one row each, and stacks the rows. Jobs are made a slice at a time,
/// on several threads, while the engine works on the slices before.
Encoded read_rows(engine::Engine& engine, size_t count, const std::function<engine::Job(size_t)>& make_job,
                  const ProgressCallback& progress);

}  // namespace plancha

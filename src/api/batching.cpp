#include "api/batching.h"

#include <algorithm>
#include <deque>

#include "api/loading.h"
#include "base/arithmetic.h"
#include "base/error.h"
#include "base/parallel.h"

namespace plancha {

int64_t read_each(engine::Engine& engine, size_t count, const std::function<engine::Job(size_t)>& make_job,
                  const std::function<void(size_t, Matrix&)>& take, const ProgressCallback& progress,
                  Slices slices) {
  constexpr size_t kSlicesAhead = 4;
  if (count == 0) fail(ErrorKind::kInvalidArgument, "the batch is empty");
  engine.check_queue();
  int64_t tokens = 0;
  Progress state{"encoding", 0, int64_t(count)};
  const auto tick = ticker(progress, state);
  std::deque<engine::Ticket> tickets;
  for (size_t first = 0; first < count || !tickets.empty();) {
    if (first < count && tickets.size() < kSlicesAhead) {
      std::vector<engine::Job> jobs(std::min(slices.jobs, count - first));
      parallel_for(int64_t(ceil_div(jobs.size(), slices.jobs_per_thread)), [&](size_t part) {
        for (size_t i = part * slices.jobs_per_thread;
             i < std::min(jobs.size(), (part + 1) * slices.jobs_per_thread); ++i)
          jobs[i] = make_job(first + i);
      });
      for (const engine::Job& job : jobs) tokens += engine::prompt_tokens(job);
      first += jobs.size();
      tickets.push_back(engine.submit(std::move(jobs), tickets.empty() ? nullptr : &tickets.back()));
      continue;
    }
    for (std::vector<Matrix>& values : engine::read_values(tickets.front(), tick))
      take(state.done++, values[0]);
    tickets.pop_front();
    tick();
  }
  return tokens;
}

Encoded read_rows(engine::Engine& engine, size_t count, const std::function<engine::Job(size_t)>& make_job,
                  const ProgressCallback& progress, Slices slices) {
  Matrix rows{.rows = int64_t(count)};
  const auto stack = [&](size_t, const Matrix& row) {
    rows.columns = row.columns;
    rows.values.reserve(count * rows.columns);
    rows.values.insert(rows.values.end(), row.values.begin(), row.values.end());
  };
  const int64_t tokens = read_each(engine, count, make_job, stack, progress, slices);
  return {std::move(rows), tokens};
}

}  // namespace plancha

#pragma once

#include <optional>
#include <vector>

#include "plan/batch.h"
#include "plan/program.h"

namespace plancha {

/// A plan with its Select moved up to just after the last attention. The ops between work a row at a time,
/// so they need only the rows that are kept: a prompt skips most of its last layer.
struct EarlySelect {
  Plan plan;
  std::vector<Value> changed;  // no longer have a row a token

  /// Whether it gives this batch the original plan's results, with fewer rows.
  bool suits(const Batch& batch) const;
};

/// Empty if the plan does not end in that way.
std::optional<EarlySelect> select_early(const Plan& plan);

}  // namespace plancha

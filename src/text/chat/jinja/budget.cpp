#include "text/chat/jinja/budget.h"

#include <limits>

#include "base/error.h"

namespace plancha::jinja {
namespace {

struct Account {
  int64_t steps = std::numeric_limits<int64_t>::max();
  int64_t memory = std::numeric_limits<int64_t>::max() / 2;
  int depth = 0;
};
thread_local Account account;

}  // namespace

Budget::Budget() { account = {.steps = kMaxSteps, .memory = kMaxMemory}; }
Budget::~Budget() { account = {}; }

void spend(size_t steps) {
  account.steps -= int64_t(steps);
  if (account.steps < 0) fail(ErrorKind::kInvalidArgument, "past the limit of {} steps", kMaxSteps);
}

void check_text_size(size_t bytes) {
  if (bytes > kMaxText) fail(ErrorKind::kInvalidArgument, "past the limit of {} MiB of text", kMaxText >> 20);
}

void Holding::grow_to(size_t bytes) {
  const int64_t more = int64_t(bytes) - bytes_;
  if (more > account.memory) {
    fail(ErrorKind::kInvalidArgument, "past the limit of {} MiB of memory", kMaxMemory >> 20);
  }
  spend_bytes(more);
  account.memory -= more;
  bytes_ += more;
}

Holding::~Holding() { account.memory += bytes_; }

Nesting::Nesting(int cost) : cost_(cost) {
  spend(1);
  if (account.depth + cost > kMaxDepth) fail(ErrorKind::kInvalidArgument, "nested too deeply");
  account.depth += cost;
}

Nesting::~Nesting() { account.depth -= cost_; }

}  // namespace plancha::jinja

#pragma once

#include "engine/fixtures.h"

namespace plancha::test {

struct LedgerOptions {
  int step_rows = 512;
  DeviceKind kind = DeviceKind::kDiscreteGpu;
  int misses = 4;                             // one in this many of a draft's or prediction's tokens is wrong
  std::function<bool(const Batch&)> refuses;  // when it is queued or, on a CPU, after it has spoilt its pages
};

/// A device that keeps, in place of a token's keys or a state, a hash of the text up to it, and samples from
/// that. It checks every slot that a model would read, so it is as strict as one and quick at any length.
/// The first program that it loads is the model or, if a second follows, its draft.
std::unique_ptr<Device> ledger(LedgerOptions options);

/// What a ledger replies with no cache.
Tokens cold_reply(const Tokens& prompt, int count);

/// For a ledger only: a model whose state takes three pages, with a prediction layer if it `predicts`.
models::Network pretended_hybrid(int context, bool predicts = false);

}  // namespace plancha::test

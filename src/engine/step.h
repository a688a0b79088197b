#pragma once

#include "engine/page_cache.h"
#include "engine/prompt_lookup.h"
#include "engine/request.h"
#include "models/network.h"

namespace plancha::engine {

/// A job in the scheduler's hands. job.tokens grows as it generates.
struct Sequence {
  Job job;
  std::shared_ptr<Request> request;
  int index = 0;  // in the request

  PageTable source, table;  // the encoder's pages and the decoder's
  bool shares = true;       // false if its keys depend on more than its tokens
  bool attached = false;    // whether `table` has been started
  /// Tokens whose steps have been queued. It passes tokens.size() while guesses, or a token that the host
  /// has not seen, are in flight.
  int computed = 0;
  std::optional<int> cached;  // tokens of the prompt that it found in the cache
  int64_t turn = -1;          // the last step that it was chosen for
  int in_flight = 0;          // steps
  int awaited = 0;            // of those, the ones that sample
  int output = 0;             // its output in the last of them
  bool done = false;

  int unread = 0;  // the first token of the readout that no step has covered
  std::vector<Matrix> values;

  std::optional<PromptLookup> lookup;
  int draft_length = 4;
  bool checking = false;  // guesses are in flight

  int length() const { return int(job.tokens.size()); }
  bool decoding() const { return job.rules && attached && computed + 1 >= length(); }
};

/// A sequence's part of a step.
struct Slice {
  std::shared_ptr<Sequence> sequence;
  int rows = 1;    // of its own tokens
  Tokens guesses;  // that follow them

  // Where it lies in the batch.
  int first_read_row = 0, read_rows = 0;
  int first_output = 0, outputs = 0;
  bool last = false;  // of a readout
};

/// One run of a plan, from the choice of its slices to its result.
struct Step {
  bool encodes = false;
  std::vector<Slice> slices;
  std::vector<Value> wanted;

  /// Lays the slices out, and moves their sequences on as if the step had run.
  Batch lay_out(models::Network& network);
  /// Adds a slice's rows of the result to its sequence's readout.
  void read(const Slice& slice, const StepResult& result, const models::Network& network) const;
};

}  // namespace plancha::engine

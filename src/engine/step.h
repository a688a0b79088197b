#pragma once

#include "engine/page_cache.h"
#include "engine/prompt_images.h"
#include "engine/prompt_lookup.h"
#include "engine/request.h"
#include "models/network.h"

namespace plancha::engine {

struct Client;

/// The least comes first.
struct Precedence {
  int rank;
  uint64_t call;
  auto operator<=>(const Precedence&) const = default;
};

/// What the Predictor keeps for a sequence.
struct Forecast {
  std::vector<float> hidden;  // the decoder's last states, a row a token, that it has yet to take in
  int end = 0;                // of those tokens
  std::optional<float> gain;  // guesses accepted at a check, lately
  int rests_until = 0;        // a length
  int next_rest = 32;         // tokens
};

/// A job in the scheduler's hands. job.tokens grows as it generates.
struct Sequence {
  Job job;
  std::shared_ptr<Request> request;
  int index = 0;  // in the request

  Client* client = nullptr;  // while it waits or runs
  bool running = false;
  int rank = 0;           // among its client's running sequences
  int64_t started = 0;    // higher for those that began to run later
  bool deferred = false;  // it has let a step go by, being too large for what was left

  PageTable source, table;  // the encoder's pages and the decoder's
  bool encoded = false;     // whether `source` is filled, or its step queued
  bool attached = false;    // whether `table` has been started
  /// Tokens whose steps have been queued. It passes tokens.size() while guesses, or a token that the host
  /// has not seen, are in flight.
  int computed = 0;
  std::optional<int> cached;  // tokens of the prompt that it found in the cache
  int64_t turn = -1;          // the last step that it was chosen for
  int in_flight = 0;          // steps
  int awaited = 0;            // of those, the ones that sample
  int output = 0;             // its output in the last of them
  bool misled = false;        // that one was queued on a wrong expectation, and its result is of no use
  bool done = false;

  int unread = 0;  // the first token of the readout that no step has covered
  std::vector<Matrix> values;

  std::unique_ptr<PromptImages> images;  // if it has any
  std::optional<PromptLookup> lookup;
  Forecast forecast;
  int draft_length = 4;
  bool checking = false;  // guesses are in flight

  int length() const { return int(job.tokens.size()); }
  /// Its tokens as the cache knows them.
  std::span<const int32_t> keys() { return images ? images->keys(job.tokens) : job.tokens; }
  bool decoding() const { return job.rules && attached && computed + 1 >= length(); }
  /// Whether its tokens and origin are all that its keys depend on.
  bool shares() const { return job.positions.empty(); }
  bool awaits_encoder() const { return !job.source.empty() && !encoded; }
  /// Left to compute before it generates or ends, in the plan that it needs next.
  int prompt_rows() const {
    return awaits_encoder() ? int(job.source.size()) : decoding() ? 0 : length() - computed;
  }
  bool stopped() const { return request->stopped(index); }
  Precedence precedence() const { return {rank, request->call()}; }
};
using SequencePtr = std::shared_ptr<Sequence>;

/// Origin::rotary_length, for a job that has reached this many tokens.
int rotary_length(const models::Network& network, const Job& job, int length);
/// Adds a row to each of a batch's rotary tables. The sequence's images may move `position`. `pass` is as
/// Origin::rotary_length.
void add_rotations(Batch& batch, models::Network& network, const Sequence& sequence, int position, int pass);

/// A sequence's part of a step.
struct Slice {
  SequencePtr sequence;
  int rows = 1;                                 // of its own tokens
  Tokens guesses;                               // that follow them
  std::vector<Sampling> samplings;              // after its last token and each guess, if it has reached them
  std::optional<text::GrammarMatcher> grammar;  // the job's, moved on over the guesses
  bool predicted = false;                       // the guesses are the Predictor's
  bool feeds_predictor = false;                 // its hidden states are read back

  // Where it lies in the batch.
  int start = 0;  // in its sequence
  int first_row = 0;
  int decided = 0;  // as in PageTable, for the state that it writes
  int first_read_row = 0, read_rows = 0;
  int first_output = 0, outputs = 0;
  bool last = false;  // of a readout

  /// Apart from laying the step out, since a request's rules and grammar may throw.
  void choose_sampling();
  /// After that. Returns false, and takes no more, if the reply cannot go on with this token and another.
  bool add_guess(int32_t token);
};

/// A slice that has room for this many guesses.
struct Asker {
  Slice* slice;
  int room;
};

/// One run of a plan, from the choice of its slices to its result.
struct Step {
  bool encodes = false;
  std::vector<Slice> slices;
  std::vector<Value> wanted;
  int64_t mark = 0;                   // the cache's, from before the step
  std::optional<uint64_t> only_call;  // that may be in it

  bool admits(const Sequence& sequence) const {
    return !sequence.done && (!only_call || sequence.request->call() == *only_call);
  }
  /// Lays the slices out, and moves their sequences on as if the step had run.
  Batch lay_out(models::Network& network);
  /// Undoes that, for a step that has not run.
  void take_back() const;
  /// One of those that are wanted.
  const std::vector<float>& value(const StepResult& result, Value value) const;
  /// Adds a slice's rows of the result to its sequence's readout.
  void read(const Slice& slice, const StepResult& result, const models::Network& network) const;
};

}  // namespace plancha::engine

#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "engine/dictation.h"
#include "engine/rules.h"
#include "media/prepared_image.h"
#include "text/grammar.h"

// What passes between a caller's thread and the engine's.
namespace plancha::engine {

using Clock = std::chrono::steady_clock;

/// Values to read back from the decoder, or from the encoder if the job has no decoder tokens.
struct Readout {
  std::vector<Value> values;
  int first = 0;                 // the first token whose rows are read
  std::optional<Output> pooled;  // tokens, none before `first`, that make one output; else each makes its own
};

/// Embeddings in place of the leading tokens of a job's `source` and `tokens`.
struct GivenRows {
  Matrix source, tokens;
};

/// Above 0, and higher than any before it.
uint64_t next_serial();

constexpr int kNoAdapter = -1;

/// One sequence's work. The engine trusts it: whoever makes one checks its ids and lengths.
/// A job names no earlier one. It gives all its tokens, and the cache finds those already computed.
struct Job {
  Tokens source;                  // for the encoder
  Tokens tokens;                  // for the decoder
  Tokens positions, token_types;  // a token each, or empty for 0, 1, 2, ... and for zeros
  int prompt_length = 0;          // of `tokens`; the rest were generated
  Readout readout;
  std::string cache_salt;                // jobs with different salts share no pages
  int adapter = 0;                       // of the network's, if it has any
  uint64_t lineage = next_serial();      // a job has that of the one that it carries on
  std::shared_ptr<const Matrix> frames;  // of the sound that `source` stands for
  std::vector<int> marks;  // token counts after which later requests are likely to part from this one

  // To generate instead of reading out:
  std::shared_ptr<const Rules> rules;
  int stream = 0;        // which of the seed's random streams
  int length_limit = 0;  // above tokens.size()
  std::optional<text::GrammarMatcher> grammar;
  std::shared_ptr<const Dictation> dictation;
  bool speculate = true;
  bool insists = false;    // the prediction layer guesses whether or not it pays, so as to be timed
  bool tentative = false;  // it generates guesses, so the next of its lineage may keep none of them

  std::shared_ptr<const GivenRows> given;
  std::vector<media::PlacedImage> images;  // in the prompt, in order
  /// For an encoder of images: writes its plan's input, a row for each token of `source`, over zeros.
  std::function<void(std::span<float>)> write_source;

  int generated() const { return int(tokens.size()) - prompt_length; }
  std::span<const int32_t> reply() const { return std::span(tokens).subspan(prompt_length); }
};

/// A token that a job has generated, or its readout.
struct Event {
  int job = 0;
  Choice choice;
  std::vector<Matrix> values;          // one for each of Readout::values
  std::optional<FinishReason> finish;  // on a job's last event
  int cached_tokens = 0;
};

/// What a caller is told of any exception.
Error error_of(const std::exception& exception);

/// The events of some jobs, on their way to the thread that asked for them.
class Request {
 public:
  explicit Request(int jobs, uint64_t call = next_serial())
      : call_(call), stopped_(jobs), unfinished_(jobs) {}

  /// Requests that are parts of one call have the same, and one share of the engine.
  uint64_t call() const { return call_; }

  /// Wakes nobody, so that a step's events cost one wake().
  void post(Event event);
  void wake();
  /// Stops all the jobs, and makes take() throw.
  void fail(const Error& error);

  /// The events so far, once there are any or, if `all`, once every job has ended. Empty at the deadline.
  std::vector<Event> take(Clock::time_point deadline, bool all);
  bool finished() const { return unfinished_ == 0; }

  /// A job that is stopped posts no last event.
  void stop(int job) { stopped_[job] = true; }
  /// Also makes take() return at once.
  void cancel();
  bool cancelled() const { return cancelled_; }
  bool stopped(int job) const { return cancelled_ || stopped_[job]; }

 private:
  bool ready() const { return cancelled_ || finished() || (!wants_all_ && !events_.empty()); }

  uint64_t call_;
  std::vector<std::atomic<bool>> stopped_;
  std::atomic<bool> cancelled_ = false;
  std::atomic<int> unfinished_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Event> events_;
  std::optional<std::pair<ErrorKind, std::string>> error_;  // no exception object is shared between threads
  bool wants_all_ = false;
};

}  // namespace plancha::engine

#pragma once

#include "engine/predictor.h"
#include "engine/roster.h"
#include "plancha/model.h"

namespace plancha::engine {

struct SchedulerOptions {
  Precision precision = Precision::kAuto;
  int64_t cache_bytes = 0;  // 0 for what the device has
  int max_sequences = 256;
  bool prompt_lookup = true;
  /// Jobs reuse only whole pages of another lineage, so that none can confirm a prompt a token at a time.
  bool whole_pages = false;
  int threads = 0;  // of the CPU, for a tower that the device has no room for
};

/// A model on a device, and the choice of what each of its steps holds: first a token for the sequences
/// that are generating, then as much of the prompts as fits, shared among requests. For one thread.
class Scheduler {
 public:
  /// `metrics` takes the counts. `draft` is a smaller model's scheduler, which guesses tokens for this one.
  Scheduler(models::Network& network, Device& device, const SchedulerOptions& options, Metrics& metrics,
            std::unique_ptr<Scheduler> draft = {});

  void add(const std::shared_ptr<Request>& request, std::vector<Job> jobs);
  bool busy() const { return roster_.calls() > 0 || !in_flight_.empty(); }
  /// Those with sequences that run or wait.
  int calls() const { return roster_.calls(); }
  /// Queues a step, waits for one, or both.
  void advance();
  /// Hands over the events of the steps so far.
  void deliver();
  /// After a job has been stopped.
  void notice_stops() { has_stops_ = true; }

  /// The longest sequence that the model allows and the cache has room for.
  int context() const { return context_; }
  Runner& runner() { return *runner_; }
  PagePool& cache() { return cache_.pool(); }

 private:
  /// What a step has left for prompts.
  struct Room {
    int rows, outputs;
    bool used = false;
  };

  // scheduler.cpp: the life of a step.
  bool may_run_ahead() const;
  void submit(Step step);
  void move_on(const Step& step);
  void finish_step();
  void take_back(const Step& step, const Error& error);
  void commit(const Step& step, const StepResult& result);
  void commit_readout(const Step& step, const Slice& slice, const StepResult& result);
  void commit_tokens(const Slice& slice, std::span<const Choice> choices);
  void commit_dictation(const Slice& slice, std::span<const Choice> choices);
  void publish(Sequence& sequence, bool last);
  void detach(Sequence& sequence);
  void vacate(Sequence& sequence);
  void end(Sequence& sequence);
  void fail(Sequence& sequence, const Error& error);
  /// For work that is one sequence's own: what it throws ends that request alone.
  void attempt(Sequence& sequence, auto work) {
    try {
      work();
    } catch (const std::exception& exception) {
      fail(sequence, error_of(exception));
    }
  }

  // composition.cpp: what goes into one.
  Step compose();
  void add_decodes(Step& step, int rows);
  void add_prompts(Step& step, int rows);
  void add_prompt(Step& step, const SequencePtr& pointer, Room& room);
  bool has_image_rows(Sequence& sequence, int start, int end);
  int chunk_end(Sequence& sequence, const Room& room);

  // admission.cpp: which sequences run, and their pages.
  void admit();
  bool make_room(const Sequence& next, int& owed);
  int pages_owed(const Sequence& sequence) const;
  void catch_up(Sequence& sequence);
  void attach(Sequence& sequence, std::span<const int32_t> skippable);
  void count_prompt(Sequence& sequence, int tokens, int cached);
  void count_cached(Sequence& sequence, int cached);
  bool changes_tables(const Sequence& sequence, int length) const;
  bool reserve(Sequence& sequence, PageTable& table, int tokens);
  void preempt(size_t index);

  // speculation.cpp
  bool may_guess(const Sequence& sequence) const;
  bool predicts(const Sequence& sequence) const;
  bool wants_to_guess(const Sequence& sequence) const;
  void add_guesses(std::vector<Slice>& slices);
  int room_for_guesses(Sequence& sequence, int most);
  void ask_draft(std::span<const Asker> askers);
  void run_as_draft();
  void score_guesses(const Slice& slice, int accepted);

  models::Network& network_;
  SchedulerOptions options_;
  Metrics& metrics_;
  std::unique_ptr<Scheduler> draft_;
  std::unique_ptr<Runner> runner_;
  std::optional<Vision> vision_;
  PageCache cache_;
  int context_;
  Pace pace_;
  std::optional<Predictor> predictor_;
  int step_outputs_;
  size_t depth_;  // steps kept in flight

  Roster roster_;
  std::deque<Step> in_flight_;
  std::vector<std::pair<std::shared_ptr<Request>, Event>> outbox_;
  std::vector<uint64_t> suspects_;  // calls that were in a failed step, and have yet to have one alone
  int64_t turn_ = 0;
  bool has_stops_ = false, encoded_last_ = false;
  std::array<bool, 2> oldest_first_{};  // for the decoder and the encoder
};

}  // namespace plancha::engine

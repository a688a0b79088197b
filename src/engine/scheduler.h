#pragma once

#include <deque>

#include "backends/device.h"
#include "engine/step.h"
#include "plancha/model.h"

namespace plancha::engine {

struct SchedulerOptions {
  Precision precision = Precision::kAuto;
  int64_t cache_bytes = 0;  // 0 for what the device has
  int max_sequences = 256;
  bool prompt_lookup = true;
  /// Jobs reuse only whole pages of another lineage, so that none can confirm a prompt a token at a time.
  bool whole_pages = false;
};

/// A model on a device, and the choice of what each of its steps holds: first a token for every sequence
/// that is generating, then as much of the waiting prompts as fits. For one thread.
class Scheduler {
 public:
  /// `metrics` takes the counts. `draft` is a smaller model's scheduler, which guesses tokens for this one.
  Scheduler(models::Network& network, Device& device, const SchedulerOptions& options, Metrics& metrics,
            std::unique_ptr<Scheduler> draft = {});

  void add(const std::shared_ptr<Request>& request, std::vector<Job> jobs);
  bool busy() const { return !waiting_.empty() || !running_.empty() || !in_flight_.empty(); }
  /// Queues a step, waits for one, or both.
  void advance();
  /// Hands over the events of the steps so far.
  void deliver();
  /// Running sequences notice by themselves that they were stopped; waiting ones need this.
  void drop_stopped_waiting();

  /// The longest sequence that the model allows and the cache has room for.
  int context() const { return context_; }
  Runner& runner() { return *runner_; }
  PageCache& cache() { return cache_; }

 private:
  using SequencePtr = std::shared_ptr<Sequence>;

  // scheduler.cpp: the life of a step.
  bool may_run_ahead() const;
  void submit(Step step);
  void commit(const Step& step, const StepResult& result);
  void commit_tokens(const Slice& slice, std::span<const Choice> choices);
  void publish(Sequence& sequence, bool last);
  void vacate(Sequence& sequence);
  void end(Sequence& sequence);
  void fail(Sequence& sequence, const Error& error);

  // admission.cpp: what goes into one.
  std::vector<Slice> choose_sources();
  std::vector<Slice> choose_decodes();
  void choose_prefills(std::vector<Slice>& slices);
  SequencePtr next_waiting();
  void attach(Sequence& sequence);
  void count_prompt(Sequence& sequence, int tokens, int cached);
  void slide_window(Sequence& sequence);
  bool reserve(Sequence& sequence, int rows);
  void fail_if_alone(Sequence& sequence, int tokens);

  // speculation.cpp
  bool wants_to_guess(const Sequence& sequence) const;
  void add_guesses(std::vector<Slice>& slices);
  void ask_draft(std::vector<Slice>& slices);
  void score_guesses(const Slice& slice, int accepted);

  models::Network& network_;
  SchedulerOptions options_;
  Metrics& metrics_;
  std::unique_ptr<Scheduler> draft_;
  std::unique_ptr<Runner> runner_;
  PageCache cache_;
  int window_;  // the widest of any layer; 0 if one sees everything
  int context_;
  int step_rows_, step_outputs_;
  size_t depth_;  // steps kept in flight

  std::deque<SequencePtr> waiting_;
  std::vector<SequencePtr> running_;  // oldest first
  std::deque<Step> in_flight_;
  std::vector<std::pair<std::shared_ptr<Request>, Event>> outbox_;
  int64_t turn_ = 0;
};

}  // namespace plancha::engine

#include "engine/scheduler.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "base/error.h"
#include "base/log.h"

namespace plancha::engine {
namespace {

constexpr int64_t kMostPages = 1 << 22;
constexpr int64_t kStepReadoutFloats = 16 << 20;
// Unless the user sizes the cache, it grows only this far for the sake of prefixes that nobody holds.
constexpr int64_t kIdleTokens = 16384, kIdleBytes = int64_t(2) << 30;
// And this far for pages that windows have left, in case a later text parts from the middle of this one.
constexpr int kSpareTokens = 4096;
// Snapshots of a recurrent model's state that are added to each. A turn of a conversation leaves two.
constexpr int kIdleStates = 16, kSpareStates = 4;

PageCache make_cache(const Program& program, Runner& runner, const Device& device, int64_t cache_bytes) {
  std::vector<CacheGroup> groups = cache_groups(program.cache_layers);
  const int64_t page = runner.page_bytes(), across = std::ssize(groups), state = runner.state_pages();
  // A tenth of the free memory is left for activations.
  const int64_t bytes = cache_bytes > 0 ? cache_bytes : device.free_memory() / 10 * 9;
  const int64_t limit = std::min(bytes / page, kMostPages);
  if (limit < across + 2 * state)
    plancha::fail(ErrorKind::kOutOfMemory, "the cache has {} bytes, and {} tokens need {}", bytes,
                  kPageTokens, (across + 2 * state) * page);
  const int64_t wanted =
      std::min(across * kIdleTokens / kPageTokens, kIdleBytes / page) + kIdleStates * state;
  const int64_t idle = cache_bytes > 0 ? limit : std::min(limit / 2, wanted);
  return {std::move(groups),
          {int(limit), int(idle), int(across * kSpareTokens / kPageTokens + kSpareStates * state)},
          [&runner](int pages) { runner.grow_cache(pages); },
          int(state)};
}

}  // namespace

Scheduler::Scheduler(models::Network& network, Device& device, const SchedulerOptions& options,
                     Metrics& metrics, std::unique_ptr<Scheduler> draft)
    : network_(network),
      options_(options),
      metrics_(metrics),
      draft_(std::move(draft)),
      runner_(device.load(network.program, options.precision)),
      cache_(make_cache(network.program, *runner_, device, options.cache_bytes)),
      pace_(network, device.description()) {
  // On the CPU the host has nothing to overlap with, and a step past the end token would be wasted.
  depth_ = device.description().kind == DeviceKind::kCpu ? 1 : Runner::kStepsInFlight;
  const models::Stack& stack = network.last_stack();
  const int width = network.program.plans[stack.plan].values[stack.head.value_or(*stack.selected)].width;
  step_outputs_ = int(std::max<int64_t>(kStepReadoutFloats / width, 1));
  const auto fits = [&](int tokens) {
    return cache_.pages_for(network.decoder ? tokens : 0, true) +
               cache_.pages_for(network.encoder ? tokens : 0, false) + 2 * cache_.state_pages() <=
           cache_.pool().available();
  };
  const auto lengths = std::views::iota(1, network.context + 1);
  context_ = int(std::ranges::partition_point(lengths, fits) - lengths.begin());
  if (context_ < network.context)
    log_debug("the cache has room for {} tokens of the model's {}", context_, network.context);
  if (network.prediction && !draft_) predictor_.emplace(network, *runner_, cache_.pool(), pace_);
  if (network.tower) vision_.emplace(*network.tower, device, options.precision, options.threads, metrics);
  metrics_.page_bytes = runner_->page_bytes();
}

void Scheduler::add(const std::shared_ptr<Request>& request, std::vector<Job> jobs) {
  for (int index = 0; index < int(jobs.size()); ++index) {
    if (!network_.adapters.empty()) jobs[index].cache_salt += formatted("/{}", jobs[index].adapter);
    auto sequence = std::make_shared<Sequence>(std::move(jobs[index]), request, index);
    sequence->unread = sequence->job.readout.first;
    try {
      // A draft has no tower, and guesses from the placeholders.
      if (vision_ && !sequence->job.images.empty())
        sequence->images = std::make_unique<PromptImages>(sequence->job, *network_.tower, *vision_);
    } catch (const Error& error) {
      request->fail(error);
    }
    has_stops_ |= sequence->stopped();
    roster_.add(std::move(sequence));
  }
}

void Scheduler::advance() {
  for (const SequencePtr& sequence : roster_.running())
    if (sequence->stopped()) end(*sequence);
  if (std::exchange(has_stops_, false)) roster_.drop_stopped_waiting();
  roster_.tidy();
  if (vision_) vision_->advance(roster_.calls() > 1);

  bool queued = false;
  if (in_flight_.empty() || may_run_ahead()) {
    Step step = compose();
    queued = !step.slices.empty();
    if (queued) submit(std::move(step));
  }
  if (in_flight_.size() >= (queued ? depth_ : 1)) finish_step();

  roster_.tidy();
  metrics_.running = std::ssize(roster_.running());
  metrics_.waiting = roster_.waiting();
  metrics_.pages_in_use = cache_.pool().in_use();
  metrics_.pages_cached = cache_.pool().idle();
  metrics_.pages_allocated = cache_.pool().allocated();
}

// One sequence that needs the host holds back all, or the batch would part into two that take turns.
bool Scheduler::may_run_ahead() const {
  static_assert(Runner::kStepsInFlight <= 2, "an idle grammar vouches for two tokens");
  return std::ranges::none_of(roster_.running(), [&](const SequencePtr& it) {
    return it->awaited > 0 && (it->checking || (it->job.grammar && !it->job.grammar->idle()) ||
                               it->job.rules->need_history() || wants_to_guess(*it));
  });
}

void Scheduler::submit(Step step) {
  Batch batch = step.lay_out(network_);
  try {
    runner_->submit(std::move(batch));
  } catch (const std::exception& exception) {
    const Error error = error_of(exception);
    if (error.kind() == ErrorKind::kDevice) throw;
    return take_back(step, error);
  }
  ++metrics_.steps;
  if (depth_ > 1) move_on(step);
  in_flight_.push_back(std::move(step));
}

// Once a step cannot be taken back: on a GPU when it is queued, and on the CPU when it has run.
void Scheduler::move_on(const Step& step) {
  for (const Slice& slice : step.slices) {
    Sequence& sequence = *slice.sequence;
    cache_.advance(sequence.table, slice.decided);
    if (slice.last) {
      vacate(sequence);
      sequence.running = false;
    } else {
      publish(sequence, false);
    }
  }
}

void Scheduler::finish_step() {
  const Step step = std::move(in_flight_.front());
  in_flight_.pop_front();
  StepResult result;
  try {
    result = runner_->wait();
  } catch (const std::exception& exception) {
    const Error error = error_of(exception);
    if (error.kind() == ErrorKind::kDevice || depth_ > 1) throw;  // a GPU's queue is then in doubt
    return take_back(step, error);
  }
  if (depth_ == 1) move_on(step);
  commit(step, result);
}

// The last step to be composed has failed on a sound device: it had no memory for it, or a user's kernel
// threw. If several requests were in it, each gets a step alone, so that only the cause fails.
void Scheduler::take_back(const Step& step, const Error& error) {
  step.take_back();
  while (!in_flight_.empty()) finish_step();
  std::set<uint64_t> calls;
  for (const Slice& slice : step.slices) calls.insert(slice.sequence->request->call());
  if (calls.size() > 1) suspects_.assign(calls.rbegin(), calls.rend());
  if (calls.size() == 1)
    for (const Slice& slice : step.slices) fail(*slice.sequence, error);
  if (!step.encodes) return;
  // Its sources were published when it was composed, and others may have taken them.
  for (size_t index = roster_.running().size(); index-- > 0;) {
    vacate(*roster_.running()[index]);
    roster_.send_back(index);
  }
  cache_.pool().forget(step.mark);
}

void Scheduler::commit(const Step& step, const StepResult& result) {
  for (const Slice& slice : step.slices) {
    Sequence& sequence = *slice.sequence;
    --sequence.in_flight;
    if (sequence.done) continue;
    attempt(sequence, [&] {
      if (!sequence.job.rules) {
        commit_readout(step, slice, result);
      } else if (slice.outputs > 0) {
        const auto choices = std::span(result.choices).subspan(slice.first_output, slice.outputs);
        sequence.job.dictation ? commit_dictation(slice, choices) : commit_tokens(slice, choices);
      }
      if (slice.feeds_predictor && !sequence.done)
        predictor_->observe(slice, step.value(result, network_.prediction->source));
    });
  }
}

void Scheduler::commit_readout(const Step& step, const Slice& slice, const StepResult& result) {
  Sequence& sequence = *slice.sequence;
  step.read(slice, result, network_);
  if (!slice.last) return;
  outbox_.emplace_back(sequence.request, Event{.job = sequence.index,
                                               .values = std::move(sequence.values),
                                               .finish = FinishReason::kStop,
                                               .cached_tokens = *sequence.cached});
}

// A sample depends only on its logits and its key, so a guess is right if it equals the sample before it.
void Scheduler::commit_tokens(const Slice& slice, std::span<const Choice> choices) {
  Sequence& sequence = *slice.sequence;
  Job& job = sequence.job;
  --sequence.awaited;
  std::optional<FinishReason> finish;
  size_t accepted = 0;
  for (;; ++accepted) {
    const int32_t token = choices[accepted].chosen.token;
    if (token < 0)
      throw Error(ErrorKind::kDevice,
                  "no token could be chosen: the logits are not finite, or every token is banned");
    job.tokens.push_back(token);
    if (job.rules->ends_with(token)) {
      finish = FinishReason::kStop;
    } else if (job.grammar) {
      job.grammar->accept(token);
      if (job.grammar->finished()) finish = FinishReason::kStop;
    }
    if (!finish && sequence.length() >= job.length_limit) finish = FinishReason::kLength;
    outbox_.emplace_back(sequence.request,
                         Event{sequence.index, choices[accepted], {}, finish, *sequence.cached});
    ++metrics_.generated_tokens;
    if (finish || accepted == slice.guesses.size() || token != slice.guesses[accepted]) break;
  }
  if (!slice.guesses.empty()) score_guesses(slice, int(accepted));
  if (slice.predicted) predictor_->score(sequence, int(accepted), int(roster_.running().size()));
  if (finish) return end(sequence);
  if (sequence.lookup) sequence.lookup->observe(job.tokens);
}

void Scheduler::commit_dictation(const Slice& slice, std::span<const Choice> choices) {
  Sequence& sequence = *slice.sequence;
  if (std::exchange(sequence.misled, false)) {
    --sequence.awaited;
    return;
  }
  const Dictation& dictation = *sequence.job.dictation;
  const Choice choice = dictation.choose(sequence.job.reply(), choices);
  Tokens said(sequence.job.reply().begin(), sequence.job.reply().end());
  said.push_back(choice.chosen.token);
  sequence.misled =
      sequence.awaited > 1 && (choice.chosen.token != choices[0].chosen.token || !dictation.foresaw(said));
  if (sequence.misled) sequence.computed = std::min(sequence.computed, sequence.length());
  commit_tokens(slice, {&choice, 1});
}

// Offers others what a sequence has computed for good, and lets go of what its windows have left.
void Scheduler::publish(Sequence& sequence, bool last) {
  if (!sequence.attached) return;
  // While guesses are being checked, the row of the newest token may hold a wrong one.
  int known = std::min(sequence.computed, sequence.length() - (sequence.checking ? 1 : 0));
  // A state cannot go back, so a draft's next job starts from before this one's guesses.
  if (sequence.job.tentative && cache_.state_pages() > 0)
    known = std::min(known, sequence.table.outline.given);
  if (sequence.shares() && sequence.table.copies.empty())
    cache_.publish(sequence.table, sequence.keys().first(known), last);
  cache_.slide(sequence.table, known);
}

// Gives back a sequence's decoder pages. What they hold stays for it, or another, to find.
void Scheduler::detach(Sequence& sequence) {
  publish(sequence, true);
  // However long a text is, there is room to keep it for its next turn, with its earlier windows and states.
  cache_.pool().raise_idle_limit(cache_.held(sequence.table) * 3 / 2 + kSpareStates * cache_.state_pages());
  cache_.release(sequence.table);
  sequence.attached = false;
  sequence.computed = 0;
}

void Scheduler::vacate(Sequence& sequence) {
  detach(sequence);
  cache_.release(sequence.source);
  sequence.encoded = false;
}

void Scheduler::end(Sequence& sequence) {
  vacate(sequence);
  sequence.done = true;
}

void Scheduler::fail(Sequence& sequence, const Error& error) {
  end(sequence);
  deliver();
  sequence.request->fail(error);
  notice_stops();
}

void Scheduler::deliver() {
  for (size_t i = 0; i < outbox_.size(); ++i) {
    auto& [request, event] = outbox_[i];
    request->post(std::move(event));
    if (i + 1 == outbox_.size() || outbox_[i + 1].first != request) request->wake();
  }
  outbox_.clear();
}

}  // namespace plancha::engine

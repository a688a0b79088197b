#include "engine/scheduler.h"

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "base/log.h"

namespace plancha::engine {
namespace {

constexpr int64_t kMostPages = 1 << 22;
constexpr int64_t kStepReadoutFloats = 16 << 20;
// Unless the user sizes the cache, it grows only this far for the sake of prefixes that nobody holds.
constexpr int64_t kIdleTokens = 16384, kIdleBytes = int64_t(2) << 30;

PageCache make_cache(Runner& runner, const Device& device, int64_t cache_bytes) {
  const int64_t page = runner.page_bytes();
  // A tenth of the free memory is left for activations.
  const int64_t bytes = cache_bytes > 0 ? cache_bytes : device.free_memory() / 10 * 9;
  const int64_t limit = std::min(bytes / page, kMostPages);
  if (limit < 1)
    plancha::fail(ErrorKind::kOutOfMemory, "the cache has {} bytes, and one page of it needs {}", bytes,
                  page);
  const int64_t idle =
      cache_bytes > 0 ? limit : std::min({limit / 2, kIdleTokens / kPageTokens, kIdleBytes / page});
  return {int(limit), int(idle), [&runner](int pages) { runner.grow_cache(pages); }};
}

int widest_window(const Program& program) {
  const auto [least, most] = std::ranges::minmax(program.cache_layers, {}, &CacheLayer::window);
  return least.window == 0 ? 0 : most.window;
}

}  // namespace

Scheduler::Scheduler(models::Network& network, Device& device, const SchedulerOptions& options,
                     Metrics& metrics, std::unique_ptr<Scheduler> draft)
    : network_(network),
      options_(options),
      metrics_(metrics),
      draft_(std::move(draft)),
      runner_(device.load(network.program, options.precision)),
      cache_(make_cache(*runner_, device, options.cache_bytes)),
      window_(widest_window(network.program)),
      context_(network.context) {
  const bool on_host = device.description().kind == DeviceKind::kCpu;
  // On the CPU the host has nothing to overlap with, and a step past the end token would be wasted.
  depth_ = on_host ? 1 : Runner::kStepsInFlight;
  step_rows_ = device.description().step_rows *
               (on_host || network.decoder ? 1 : encoder_rows_factor(network.hidden_size));
  const models::Stack& stack = network.last_stack();
  const int width = network.program.plans[stack.plan].values[stack.head.value_or(*stack.selected)].width;
  step_outputs_ = int(std::max<int64_t>(kStepReadoutFloats / width, 1));
  const int room = cache_.available() * kPageTokens / (network.encoder && network.decoder ? 2 : 1);
  if (room < context_ && (window_ == 0 || room < window_ + 2 * kPageTokens)) {
    log_debug("the cache has room for {} tokens of the model's {}", room, context_);
    context_ = room;
  }
  metrics_.page_bytes = runner_->page_bytes();
}

void Scheduler::add(const std::shared_ptr<Request>& request, std::vector<Job> jobs) {
  for (int index = 0; index < int(jobs.size()); ++index) {
    Sequence& sequence =
        *waiting_.emplace_back(std::make_shared<Sequence>(std::move(jobs[index]), request, index));
    const Job& job = sequence.job;
    sequence.shares = job.positions.empty() && std::ranges::none_of(network_.ropes, [&](const auto& rope) {
                        return rope.stretches(job.prompt_length);
                      });
    sequence.unread = job.readout.first;
  }
}

void Scheduler::drop_stopped_waiting() {
  std::erase_if(waiting_, [](const SequencePtr& it) { return it->done |= it->request->stopped(it->index); });
}

void Scheduler::advance() {
  for (const SequencePtr& sequence : running_)
    if (sequence->request->stopped(sequence->index)) end(*sequence);
  const auto is_gone = [](const SequencePtr& it) { return it->done || it->unread >= it->length(); };
  std::erase_if(running_, is_gone);

  bool queued = false;
  if (in_flight_.empty() || may_run_ahead()) {
    ++turn_;
    Step step{.encodes = true};
    if (network_.encoder) step.slices = choose_sources();
    if (step.slices.empty() && network_.decoder) {
      step = {.slices = choose_decodes()};
      add_guesses(step.slices);
      choose_prefills(step.slices);
    }
    queued = !step.slices.empty();
    if (queued) submit(std::move(step));
  }
  if (in_flight_.size() >= (queued ? depth_ : 1)) {
    commit(in_flight_.front(), runner_->wait());
    in_flight_.pop_front();
  }

  std::erase_if(running_, is_gone);
  metrics_.running = std::ssize(running_);
  metrics_.waiting = std::ssize(waiting_);
  metrics_.pages_in_use = cache_.in_use();
  metrics_.pages_cached = cache_.idle();
  metrics_.pages_allocated = cache_.allocated();
}

// One sequence that needs the host holds back all, or the batch would part into two that take turns.
bool Scheduler::may_run_ahead() const {
  return std::ranges::none_of(running_, [&](const SequencePtr& it) {
    return it->awaited > 0 &&
           (it->checking || it->job.grammar || it->job.rules->need_history() || wants_to_guess(*it));
  });
}

void Scheduler::submit(Step step) {
  Batch batch = step.lay_out(network_);
  for (const Slice& slice : step.slices)
    if (const auto copy = cache_.take_copy(slice.sequence->table)) batch.page_copies.push_back(*copy);
  runner_->submit(std::move(batch));
  ++metrics_.steps;
  for (const Slice& slice : step.slices) {
    Sequence& sequence = *slice.sequence;
    if (slice.last) {
      vacate(sequence);
    } else {
      publish(sequence, false);
    }
  }
  in_flight_.push_back(std::move(step));
}

void Scheduler::commit(const Step& step, const StepResult& result) {
  for (const Slice& slice : step.slices) {
    Sequence& sequence = *slice.sequence;
    --sequence.in_flight;
    if (sequence.done) continue;
    if (!sequence.job.rules) {
      step.read(slice, result, network_);
      if (!slice.last) continue;
      outbox_.emplace_back(sequence.request, Event{.job = sequence.index,
                                                   .values = std::move(sequence.values),
                                                   .finish = FinishReason::kStop,
                                                   .cached_tokens = *sequence.cached});
    } else if (slice.outputs > 0) {
      try {
        commit_tokens(slice, std::span(result.choices).subspan(slice.first_output, slice.outputs));
      } catch (const Error& error) {
        fail(sequence, error);
      }
    }
  }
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
  if (finish) return end(sequence);
  if (sequence.lookup) sequence.lookup->observe(job.tokens);
}

void Scheduler::publish(Sequence& sequence, bool last) {
  if (!sequence.attached || !sequence.shares || sequence.table.copy) return;
  // While guesses are being checked, the row of the newest token may hold a wrong one.
  const int known = std::min(sequence.computed, sequence.length() - (sequence.checking ? 1 : 0));
  cache_.publish(sequence.table, std::span(sequence.job.tokens).first(known), last);
}

// Gives back a sequence's pages. What they hold stays for it, or another, to find.
void Scheduler::vacate(Sequence& sequence) {
  publish(sequence, true);
  cache_.release(sequence.table);
  cache_.release(sequence.source);
  sequence.attached = false;
  sequence.computed = 0;
}

void Scheduler::end(Sequence& sequence) {
  vacate(sequence);
  sequence.done = true;
}

void Scheduler::fail(Sequence& sequence, const Error& error) {
  end(sequence);
  deliver();
  sequence.request->fail(error);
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

// The scheduler's choice of sequences for a step, and of the pages that they get.
#include <algorithm>

#include "base/arithmetic.h"
#include "base/error.h"
#include "engine/scheduler.h"

namespace plancha::engine {
namespace {

// Of prompts in a step that others are waiting on for their next token.
constexpr int kRowsBesideStreams = 512;

}  // namespace

// The head of the queue, if there is room for its prompt and for a page more for each that is running.
Scheduler::SequencePtr Scheduler::next_waiting() {
  while (!waiting_.empty() &&
         (waiting_.front()->done || waiting_.front()->request->stopped(waiting_.front()->index))) {
    waiting_.front()->done = true;
    waiting_.pop_front();
  }
  if (waiting_.empty() || waiting_.front()->in_flight > 0 || std::ssize(running_) >= options_.max_sequences)
    return {};
  const Sequence& next = *waiting_.front();
  const int held = window_ > 0 ? std::min(next.length(), window_ + kPageTokens) : next.length();
  const int pages = ceil_div(held, kPageTokens) + ceil_div(int(next.job.source.size()), kPageTokens);
  return running_.empty() || pages + std::ssize(running_) <= cache_.available() ? waiting_.front() : nullptr;
}

std::vector<Slice> Scheduler::choose_sources() {
  std::vector<Slice> slices;
  int rows = 0, outputs = 0;
  while (const SequencePtr sequence = next_waiting()) {
    const Job& job = sequence->job;
    const auto length = int(job.source.size());
    const bool decodes = !job.tokens.empty();
    if (network_.decoder) sequence->source.origin = {job.cache_salt, job.source};
    const bool cached = decodes && cache_.share(sequence->source, job.source);
    if (!cached) {
      rows += length;
      outputs += decodes || !network_.encoder->selected ? 0 : job.readout.pooled ? 1 : length;
      if (!slices.empty() && (rows > step_rows_ || outputs > step_outputs_)) break;
      if (!cache_.extend(sequence->source, length)) {
        if (slices.empty() && running_.empty()) fail_if_alone(*sequence, length);
        break;
      }
      // Only later steps read these pages, so others may find them at once.
      if (network_.decoder) cache_.publish(sequence->source, job.source, true);
      slices.push_back({sequence, length});
    }
    count_prompt(*sequence, length, cached ? length : 0);
    if (decodes) running_.push_back(sequence);
    waiting_.pop_front();
  }
  return slices;
}

std::vector<Slice> Scheduler::choose_decodes() {
  std::vector<Slice> slices;
  // By index, since reserve() may pre-empt younger ones.
  for (size_t i = 0; i < running_.size(); ++i) {
    Sequence& sequence = *running_[i];
    if (sequence.decoding() && sequence.length() + sequence.awaited < sequence.job.length_limit &&
        reserve(sequence, 1))
      slices.push_back({running_[i]});
  }
  return slices;
}

void Scheduler::choose_prefills(std::vector<Slice>& slices) {
  int rows_left = slices.empty() ? step_rows_ : std::min(step_rows_, kRowsBesideStreams);
  rows_left = std::max(rows_left - int(slices.size()), rows_left / 2);
  int outputs_left = step_outputs_;
  for (size_t i = 0; rows_left > 0 && outputs_left > 0; ++i) {
    if (i == running_.size()) {
      const SequencePtr next = network_.encoder ? nullptr : next_waiting();
      if (!next) break;
      running_.push_back(next);
      waiting_.pop_front();
    }
    Sequence& sequence = *running_[i];
    if (sequence.done || sequence.decoding()) continue;
    if (!sequence.attached) attach(sequence);

    slide_window(sequence);
    const int64_t room = (std::ssize(sequence.table.pages) + cache_.available()) * kPageTokens;
    const int start = sequence.computed;
    auto end =
        int(std::min<int64_t>({sequence.length(), start + rows_left, std::max<int64_t>(room, start + 1)}));
    if (const auto& pooled = sequence.job.readout.pooled) {
      if (end > pooled->first_row) end = std::max(end, pooled->first_row + pooled->rows);
    } else if (!sequence.job.rules) {
      end = std::min(end, sequence.unread + outputs_left);
      outputs_left -= std::max(end - sequence.unread, 0);
    }
    if (!reserve(sequence, end - start)) break;
    slices.push_back({running_[i], end - start});
    rows_left -= end - start;
  }
}

void Scheduler::attach(Sequence& sequence) {
  const Job& job = sequence.job;
  sequence.attached = true;
  sequence.table.origin = {job.cache_salt};
  sequence.table.chain = sequence.source.chain;
  if (options_.whole_pages) sequence.table.owner = job.lineage;
  const int skippable = job.rules ? sequence.length() - 1 : sequence.unread;
  if (sequence.shares)
    sequence.computed = cache_.reuse(sequence.table, std::span(job.tokens).first(skippable));
  count_prompt(sequence, sequence.length(), sequence.computed);
  if (job.rules && job.speculate && options_.prompt_lookup && !draft_ && !job.grammar &&
      job.length_limit > sequence.length() + 2)
    sequence.lookup.emplace().observe(job.tokens);
}

void Scheduler::count_prompt(Sequence& sequence, int tokens, int cached) {
  if (sequence.cached) return;
  if (options_.whole_pages) cached -= cached % kPageTokens;
  sequence.cached = cached;
  if (sequence.job.generated() > 0) return;
  metrics_.prompt_tokens += tokens;
  metrics_.cached_tokens += cached;
}

void Scheduler::slide_window(Sequence& sequence) {
  if (window_ == 0) return;
  publish(sequence, false);
  cache_.drop_before(sequence.table, sequence.computed - window_ + 1);
}

// Finds pages for more rows, if need be by sending younger sequences back to the queue.
bool Scheduler::reserve(Sequence& sequence, int rows) {
  slide_window(sequence);
  while (!cache_.extend(sequence.table, sequence.computed + rows)) {
    auto victim = std::prev(running_.end());
    while (victim->get() != &sequence && (*victim)->turn == turn_) --victim;
    if (victim->get() == &sequence) {
      if (running_.size() == 1) fail_if_alone(sequence, sequence.computed + rows);
      return false;
    }
    vacate(**victim);
    waiting_.push_front(*victim);
    running_.erase(victim);
    ++metrics_.preemptions;
  }
  sequence.turn = turn_;
  return true;
}

// For a sequence that has no others to wait for.
void Scheduler::fail_if_alone(Sequence& sequence, int tokens) {
  if (!in_flight_.empty()) return;
  fail(sequence,
       Error(ErrorKind::kOutOfMemory,
             formatted("the device has no memory left for the keys and values of {} tokens", tokens)));
}

}  // namespace plancha::engine

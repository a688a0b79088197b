// What goes into a step.
#include <algorithm>

#include "engine/scheduler.h"

namespace plancha::engine {
namespace {

constexpr int kLongPromptSteps = 4, kLeastTaperedRows = 1024;

}  // namespace

Step Scheduler::compose() {
  ++turn_;
  Step step{.mark = cache_.pool().mark()};
  if (!suspects_.empty()) {
    step.only_call = suspects_.back();
    suspects_.pop_back();
  }
  admit();

  const std::vector<SequencePtr>& running = roster_.running();
  const bool shared = roster_.calls() > 1, streams = std::ranges::any_of(running, &Sequence::decoding);
  int depth = 0;
  for (const SequencePtr& sequence : running)
    if (!sequence->decoding()) depth = std::max(depth, sequence->computed);
  const int rows = pace_.rows(depth, shared, streams);

  // One request's sources must not hold up another's tokens, so the two plans take turns.
  const bool decoder_is_due =
      shared && std::exchange(encoded_last_, false) && std::ranges::any_of(running, &Sequence::attached);
  if (network_.encoder && !decoder_is_due) {
    step.encodes = true;
    add_prompts(step, rows);
    encoded_last_ = !step.slices.empty();
  }
  if (step.slices.empty() && network_.decoder) {
    step.encodes = false;
    add_decodes(step, pace_.rows(0, shared, streams));
    add_guesses(step.slices);
    add_prompts(step, std::max(rows - int(step.slices.size()), rows / 2));
    for (Slice& slice : step.slices) {
      if (slice.samplings.empty()) attempt(*slice.sequence, [&] { slice.choose_sampling(); });
      slice.feeds_predictor = predicts(*slice.sequence) && Predictor::needs(slice);
    }
    std::erase_if(step.slices, [](const Slice& slice) { return slice.sequence->done; });
  }
  return step;
}

// The first sequence of every request, and the others as far as the rows go.
void Scheduler::add_decodes(Step& step, int rows) {
  const std::vector<SequencePtr>& running = roster_.running();
  // By index, since reserve() may send back later ones.
  for (size_t i = 0; i < running.size() && (running[i]->rank == 0 || std::ssize(step.slices) < rows); ++i) {
    Sequence& sequence = *running[i];
    if (!step.admits(sequence) || !sequence.decoding() ||
        sequence.length() + sequence.awaited >= sequence.job.length_limit ||
        changes_tables(sequence, sequence.computed + 1))
      continue;
    publish(sequence, false);
    if (reserve(sequence, sequence.table, sequence.computed + 1)) step.slices.push_back({running[i]});
  }
}

void Scheduler::add_prompts(Step& step, int rows) {
  std::vector<SequencePtr> prompts;
  for (const SequencePtr& it : roster_.running())
    if (step.admits(*it) && !it->decoding() && it->awaits_encoder() == step.encodes) prompts.push_back(it);
  if (prompts.empty()) return;

  // First, whole prompts within each request's equal share.
  for (const SequencePtr& sequence : prompts) sequence->client->rows = 0;
  int clients = 0;
  for (const SequencePtr& sequence : prompts) clients += sequence->client->rows++ == 0 ? 1 : 0;
  for (const SequencePtr& sequence : prompts) sequence->client->rows = 0;
  Room room{rows, step_outputs_};
  for (const SequencePtr& sequence : prompts)
    if ((sequence->client->rows += sequence->prompt_rows()) <= rows / clients)
      add_prompt(step, sequence, room);

  // The rest goes by turns to the oldest, so that none starves, and to the nearest to its end. Dividing it
  // evenly would make all long prompts end as late as the last, and compute a common prefix for each.
  std::erase_if(prompts, [&](const SequencePtr& it) { return it->turn == turn_; });
  if (oldest_first_[step.encodes] ^= true; oldest_first_[step.encodes]) {
    std::ranges::sort(prompts, {}, &Sequence::started);
  } else {
    std::ranges::stable_sort(prompts, {},
                             [](const SequencePtr& it) { return std::pair(it->rank, it->prompt_rows()); });
  }
  for (const SequencePtr& sequence : prompts) add_prompt(step, sequence, room);
}

// As much of it as there is room for.
void Scheduler::add_prompt(Step& step, const SequencePtr& pointer, Room& room) {
  Sequence& sequence = *pointer;
  const Job& job = sequence.job;
  if (room.rows <= 0 || room.outputs <= 0 || !sequence.running || sequence.done) return;
  const int start = step.encodes ? 0 : sequence.computed;
  const int end = step.encodes ? int(job.source.size()) : chunk_end(sequence, room);
  if (sequence.images && !has_image_rows(sequence, start, end)) return;
  const bool reads = !job.rules && (!step.encodes || (job.tokens.empty() && network_.encoder->selected));
  const int outputs = !reads ? 0 : job.readout.pooled ? 1 : std::max(end - sequence.unread, 0);
  // What cannot be divided and does not fit lets a step go by, but only one.
  if (room.used && (end - start > room.rows || outputs > room.outputs) &&
      !std::exchange(sequence.deferred, true))
    return;
  if (step.encodes) {
    catch_up(sequence);  // with an equal source earlier in this step
    if (sequence.encoded) return;
  }
  if (!reserve(sequence, step.encodes ? sequence.source : sequence.table, end)) return;
  if (step.encodes) {
    sequence.encoded = true;
    count_prompt(sequence, end, 0);
    // Only later steps read these pages, so others may find them at once.
    if (network_.decoder) {
      sequence.source.outline.origin = {job.cache_salt, job.source, true};
      cache_.publish(sequence.source, job.source, true);
    }
  }
  step.slices.push_back({pointer, end - start});
  room = {room.rows - (end - start), room.outputs - outputs, true};
}

bool Scheduler::has_image_rows(Sequence& sequence, int start, int end) {
  bool has_rows = false;
  attempt(sequence, [&] { has_rows = sequence.images->has_rows(start, end); });
  return has_rows;
}

int Scheduler::chunk_end(Sequence& sequence, const Room& room) {
  const int start = sequence.computed;
  int rows = std::min(sequence.prompt_rows(), room.rows);
  // A step holds its own rows in every window group too. Near the end of a long prompt, that would grow the
  // pool past what the sequence goes on to need.
  if (sequence.length() > kLongPromptSteps * pace_.most_rows() && cache_.groups() > 1)
    rows = std::min(rows, std::max(sequence.prompt_rows() / cache_.groups(), kLeastTaperedRows));
  rows = int(std::clamp<int64_t>(cache_.room(sequence.table) - start, 1, rows));
  int end = cache_.snapshot_end(sequence.table, start, start + rows);
  if (sequence.images) end = sequence.images->whole_end(end);
  if (const auto& pooled = sequence.job.readout.pooled)
    return end > pooled->first_row ? std::max(end, pooled->first_row + pooled->rows) : end;
  return sequence.job.rules ? end : std::min(end, sequence.unread + room.outputs);
}

}  // namespace plancha::engine

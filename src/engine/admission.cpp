// Which sequences run, and the pages that they get.
#include <algorithm>
#include <queue>

#include "base/error.h"
#include "engine/scheduler.h"

namespace plancha::engine {

// In order of precedence. One that does not fit may be passed, as it can later take back the passers' room.
void Scheduler::admit() {
  for (auto& [call, client] : roster_.clients()) client.rows = 0;
  for (const SequencePtr& sequence : roster_.running()) {
    catch_up(*sequence);
    sequence->client->rows += sequence->prompt_rows();
  }
  if (roster_.waiting() == 0) return;

  int owed = 0;
  for (const SequencePtr& sequence : roster_.running()) owed += pages_owed(*sequence);
  std::vector<Precedence> heads;
  for (const auto& [call, client] : roster_.clients())
    if (!client.waiting.empty()) heads.push_back({client.running, call});
  std::priority_queue queue(std::ranges::greater{}, std::move(heads));
  while (!queue.empty()) {
    const Precedence turn = queue.top();
    queue.pop();
    Client& client = roster_.clients().at(turn.call);
    const Sequence& next = *client.waiting.front();
    // A step's worth of prompts is enough, and the rest may then find their prefixes computed.
    if (client.rows >= pace_.most_rows() || next.in_flight > 0 || next.done) continue;
    if (!make_room(next, owed)) continue;
    Sequence& sequence = roster_.start(client);
    catch_up(sequence);
    client.rows += sequence.prompt_rows();
    owed += pages_owed(sequence);
    if (!client.waiting.empty()) queue.push({client.running, turn.call});
  }
}

// Finds a place, and pages for a whole prompt, if need be by sending back sequences of less precedence.
bool Scheduler::make_room(const Sequence& next, int& owed) {
  const std::vector<SequencePtr>& running = roster_.running();
  const Precedence own{next.client->running, next.request->call()};
  // An encoder's texts keep nothing after their step, so any number may be in it.
  const size_t places = network_.decoder ? options_.max_sequences : running.size() + 1;
  int missing = owed + pages_owed(next) - cache_.pool().available();
  size_t kept = running.size();
  for (; kept > 0 && (kept >= places || missing > 0); --kept) {
    const Sequence& last = *running[kept - 1];
    if (last.precedence() < own) return false;
    missing -= pages_owed(last) + cache_.held_alone(last.table) + cache_.held_alone(last.source);
  }
  while (running.size() > kept) {
    owed -= pages_owed(*running.back());
    preempt(running.size() - 1);
  }
  return true;
}

// What a sequence has yet to take for its prompt, and a page to generate into.
int Scheduler::pages_owed(const Sequence& sequence) const {
  const Job& job = sequence.job;
  const int needed = cache_.pages_for(sequence.length(), !job.readout.pooled) +
                     cache_.pages_for(int(job.source.size()), false) + 2 * cache_.state_pages();
  return std::max(needed - cache_.held(sequence.table) - cache_.held(sequence.source), 0) +
         (job.rules ? cache_.groups() : 0);
}

// Takes from the cache all that it has of a prompt, which another sequence may have added to since.
void Scheduler::catch_up(Sequence& sequence) {
  const Job& job = sequence.job;
  if (sequence.attached && changes_tables(sequence, sequence.length())) detach(sequence);
  if (sequence.done || sequence.decoding() || job.tokens.empty()) return;
  if (sequence.awaits_encoder()) {
    sequence.source.outline.origin = {job.cache_salt, job.source, true};
    sequence.encoded = cache_.share(sequence.source, job.source);
    if (!sequence.encoded) return;
    count_prompt(sequence, int(job.source.size()), int(job.source.size()));
  }
  const auto skippable = sequence.keys().first(job.rules ? sequence.length() - 1 : sequence.unread);
  if (!sequence.attached) {
    attach(sequence, skippable);
    count_prompt(sequence, sequence.length(), sequence.computed);
    if (job.rules && job.speculate && options_.prompt_lookup && !draft_ &&
        job.length_limit > sequence.length() + 2)
      attempt(sequence, [&] { sequence.lookup.emplace().observe(job.tokens); });
  } else if (sequence.shares() && cache_.has_next_page(sequence.table, skippable)) {
    // Its windows there may be gone, so the table that it has is kept until the other proves longer.
    PageTable other{sequence.table.outline};
    if (const int gain = cache_.reuse(other, skippable) - sequence.computed; gain > 0) {
      std::swap(sequence.table, other);
      sequence.computed += gain;
      if (!network_.encoder) count_cached(sequence, std::min(*sequence.cached + gain, sequence.computed));
    }
    cache_.release(other);
  }
}

void Scheduler::attach(Sequence& sequence, std::span<const int32_t> skippable) {
  const Job& job = sequence.job;
  sequence.attached = true;
  sequence.table.outline = {
      .origin = {job.cache_salt, job.source, false, rotary_length(network_, job, sequence.length())},
      .owner = options_.whole_pages ? job.lineage : 0,
      .prompt_length = job.prompt_length,
      .given = sequence.length(),
      .marks = job.marks};
  // Another question about the same images parts from this one after them.
  if (sequence.images) sequence.table.outline.marks.push_back(job.images.back().places.back() + 1);
  if (sequence.shares()) sequence.computed = cache_.reuse(sequence.table, skippable);
}

// Whether it has to be computed again from the start in order to reach this length.
bool Scheduler::changes_tables(const Sequence& sequence, int length) const {
  return rotary_length(network_, sequence.job, length) != sequence.table.outline.origin.rotary_length;
}

void Scheduler::count_prompt(Sequence& sequence, int tokens, int cached) {
  if (sequence.cached) return;
  sequence.cached = 0;
  count_cached(sequence, cached);
  if (sequence.job.generated() == 0) metrics_.prompt_tokens += tokens;
}

void Scheduler::count_cached(Sequence& sequence, int cached) {
  if (options_.whole_pages) cached -= cached % kPageTokens;
  if (sequence.job.generated() > 0 || cached <= *sequence.cached) return;
  metrics_.cached_tokens += cached - std::exchange(*sequence.cached, cached);
}

// Puts a sequence in the step with pages for `tokens`, if need be by sending back those after it.
bool Scheduler::reserve(Sequence& sequence, PageTable& table, int tokens) {
  const std::vector<SequencePtr>& running = roster_.running();
  while (!cache_.extend(table, tokens)) {
    size_t victim = running.size() - 1;
    while (running[victim].get() != &sequence && running[victim]->turn == turn_) --victim;
    if (running[victim].get() != &sequence) {
      preempt(victim);
      continue;
    }
    if (running.size() > 1 || !in_flight_.empty()) return false;
    // The context was promised before any tower was loaded, so that gives way.
    if (vision_ && vision_->unload()) {
      cache_.pool().lift_ceiling();
      continue;
    }
    fail(sequence,
         Error(ErrorKind::kOutOfMemory,
               formatted("the device has no memory left for the keys and values of {} tokens", tokens)));
    return false;
  }
  sequence.turn = turn_;
  return true;
}

void Scheduler::preempt(size_t index) {
  vacate(*roster_.running()[index]);
  roster_.send_back(index);
  ++metrics_.preemptions;
}

}  // namespace plancha::engine

// Speculative decoding: a step checks guessed tokens in the rows that a small batch leaves idle.
#include <algorithm>

#include "engine/jobs.h"
#include "engine/scheduler.h"

namespace plancha::engine {
namespace {

// In a larger batch the weights' one reading is well used already, and more rows are no longer cheap.
constexpr size_t kMostGuessers = 4;
constexpr int kMostRows = 16;
constexpr int kLongestDraft = 7;

// A step gives one token more than it accepts.
int room_for_guesses(const Sequence& sequence, size_t sharers) {
  return std::min(kMostRows / int(sharers), sequence.job.length_limit - sequence.length()) - 1;
}

}  // namespace

bool Scheduler::wants_to_guess(const Sequence& sequence) const {
  if (roster_.running().size() > kMostGuessers || !sequence.job.speculate || sequence.job.grammar)
    return false;
  return draft_ ? sequence.length() + kLongestDraft < draft_->context()
                : sequence.lookup && sequence.lookup->promising();
}

void Scheduler::add_guesses(std::vector<Slice>& slices) {
  if (draft_) ask_draft(slices);
  for (Slice& slice : slices) {
    Sequence& sequence = *slice.sequence;
    if (sequence.lookup && sequence.awaited == 0 && wants_to_guess(sequence))
      slice.guesses = sequence.lookup->guess(sequence.job.tokens, room_for_guesses(sequence, slices.size()));
    while (changes_tables(sequence, sequence.computed + 1 + int(slice.guesses.size())))
      slice.guesses.pop_back();
    if (!cache_.extend(sequence.table, sequence.computed + 1 + int(slice.guesses.size())))
      slice.guesses.clear();
  }
}

// The draft samples with the same keys, so the two models agree as often as their distributions allow.
void Scheduler::ask_draft(std::vector<Slice>& slices) {
  const int draft_vocabulary = draft_->network_.vocab_size;
  const auto unknown = [&](int32_t token) { return token >= draft_vocabulary; };
  std::vector<Job> jobs;
  std::vector<Slice*> askers;
  for (Slice& slice : slices) {
    const Sequence& sequence = *slice.sequence;
    const Job& job = sequence.job;
    const int count = std::min(sequence.draft_length, room_for_guesses(sequence, slices.size()));
    if (count < 1 || sequence.awaited > 0 || !wants_to_guess(sequence) ||
        std::ranges::any_of(job.tokens, unknown))
      continue;
    auto rules = std::make_shared<Rules>(*job.rules);
    rules->vocab_size = draft_vocabulary;
    rules->filters.alternatives = 0;
    std::erase_if(rules->end_tokens, unknown);
    std::erase_if(rules->bias, [&](const auto& entry) { return unknown(entry.first); });
    Job& guesser = jobs.emplace_back(continued(job));
    guesser.rules = rules;
    guesser.length_limit = sequence.length() + count;
    guesser.speculate = false;
    askers.push_back(&slice);
  }
  if (jobs.empty()) return;

  const auto request = std::make_shared<Request>(int(jobs.size()));
  draft_->add(request, std::move(jobs));
  draft_->run_as_draft();
  if (request->cancelled()) return;  // a draft that fails costs only speed
  // Vocabularies may be padded to different sizes. Any guess is safe, so one out of range is clamped.
  for (const Event& event : request->take(Clock::now(), false))
    askers[event.job]->guesses.push_back(std::min(event.choice.chosen.token, network_.vocab_size - 1));
}

// Other requests wait meanwhile, so a long prompt gets one step at each call, and no guesses until it is
// read.
void Scheduler::run_as_draft() {
  while (busy()) {
    advance();
    const auto stop = [](const SequencePtr& it) { it->request->stop(it->index); };
    for (const SequencePtr& sequence : roster_.running())
      if (!sequence->decoding()) stop(sequence);
    for (const auto& [call, client] : roster_.clients()) std::ranges::for_each(client.waiting, stop);
    notice_stops();
  }
  deliver();
}

void Scheduler::score_guesses(const Slice& slice, int accepted) {
  Sequence& sequence = *slice.sequence;
  const auto offered = int(slice.guesses.size());
  metrics_.drafted_tokens += offered;
  metrics_.accepted_tokens += accepted;
  sequence.computed = std::min(sequence.computed, sequence.length() - 1);
  sequence.checking = false;
  sequence.draft_length =
      std::clamp(sequence.draft_length + (accepted == offered ? 2 : -1), 1, kLongestDraft);
}

}  // namespace plancha::engine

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

void add_all(Slice& slice, const Tokens& guesses) {
  for (const int32_t token : guesses)
    if (!slice.add_guess(token)) return;
}

}  // namespace

bool Scheduler::may_guess(const Sequence& sequence) const {
  return roster_.running().size() <= kMostGuessers && sequence.job.rules && sequence.job.speculate;
}

bool Scheduler::predicts(const Sequence& sequence) const {
  return predictor_ && may_guess(sequence) && Predictor::pays(sequence);
}

bool Scheduler::wants_to_guess(const Sequence& sequence) const {
  if (!may_guess(sequence)) return false;
  return draft_ ? sequence.length() + kLongestDraft < draft_->context()
                : predicts(sequence) || (sequence.lookup && sequence.lookup->promising());
}

void Scheduler::add_guesses(std::vector<Slice>& slices) {
  std::vector<Asker> askers;
  for (Slice& slice : slices) {
    Sequence& sequence = *slice.sequence;
    if (sequence.awaited > 0 || !wants_to_guess(sequence)) continue;
    attempt(sequence, [&] { slice.choose_sampling(); });
    if (sequence.done) continue;
    const int most = kMostRows / int(slices.size()) - 1;
    if (draft_) {
      askers.push_back({&slice, room_for_guesses(sequence, std::min(most, sequence.draft_length))});
      continue;
    }
    Tokens found;
    if (sequence.lookup && !sequence.job.insists) found = sequence.lookup->guess(sequence.job.tokens, most);
    // A long match costs nothing, and goes further than the prediction layer does.
    if (predicts(sequence) && in_flight_.empty() && std::ssize(found) <= Predictor::kGuesses) {
      askers.push_back({&slice, room_for_guesses(sequence, std::min(most, Predictor::kGuesses))});
      continue;
    }
    found.resize(room_for_guesses(sequence, int(found.size())));
    add_all(slice, found);
  }
  std::erase_if(askers, [](const Asker& asker) { return asker.room == 0; });
  if (!askers.empty()) draft_ ? ask_draft(askers) : predictor_->guess(std::move(askers));
}

// And gets the pages for them. A step gives one token more than it accepts.
int Scheduler::room_for_guesses(Sequence& sequence, int most) {
  int room = std::min(most, sequence.job.length_limit - sequence.length() - 1);
  if (cache_.state_pages() > 0) room = std::min(room, kMaxStateGuesses);
  while (changes_tables(sequence, sequence.computed + 1 + room)) --room;
  return cache_.extend(sequence.table, sequence.computed + 1 + room) ? room : 0;
}

// The draft samples with the same keys, so the two models agree as often as their distributions allow.
void Scheduler::ask_draft(std::span<const Asker> askers) {
  const int draft_vocabulary = draft_->network_.vocab_size;
  const auto unknown = [&](int32_t token) { return token >= draft_vocabulary; };
  std::vector<Job> jobs;
  std::vector<Slice*> slices;
  for (const auto [slice, room] : askers) {
    const Job& job = slice->sequence->job;
    if (std::ranges::any_of(job.tokens, unknown)) continue;
    auto rules = std::make_shared<Rules>(*job.rules);
    rules->vocab_size = draft_vocabulary;
    rules->filters.alternatives = 0;
    std::erase_if(rules->end_tokens, unknown);
    std::erase_if(rules->bias, [&](const auto& entry) { return unknown(entry.first); });
    Job& guesser = jobs.emplace_back(continued(job));
    guesser.rules = rules;
    guesser.length_limit = int(job.tokens.size()) + room;
    guesser.speculate = false;
    guesser.tentative = true;
    slices.push_back(slice);
  }
  if (jobs.empty()) return;

  const auto request = std::make_shared<Request>(int(jobs.size()));
  draft_->add(request, std::move(jobs));
  draft_->run_as_draft();
  if (request->cancelled()) return;  // a draft that fails costs only speed
  // Vocabularies may be padded to different sizes. Any guess is safe, so one out of range is clamped.
  std::vector<Tokens> guesses(slices.size());
  for (const Event& event : request->take(Clock::now(), false))
    guesses[event.job].push_back(std::min(event.choice.chosen.token, network_.vocab_size - 1));
  for (size_t i = 0; i < slices.size(); ++i) add_all(*slices[i], guesses[i]);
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

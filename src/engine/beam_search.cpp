#include <algorithm>
#include <cmath>
#include <functional>

#include "base/error.h"
#include "engine/host_sampling.h"
#include "engine/lockstep.h"
#include "plan/noise.h"

namespace plancha::engine {

BeamSearch::BeamSearch(Engine& engine, std::vector<Job> prompts, Hooks hooks, Trace trace)
    : engine_(engine),
      rules_(prompts.front().rules),
      hooks_(std::move(hooks)),
      trace_(trace),
      width_(std::max(2, 1 + int(rules_->end_tokens.size())) * rules_->beams) {
  if (hooks_.streamer) fail(ErrorKind::kInvalidArgument, "a streamer cannot be used with beam search");
  for (Job& prompt : prompts) searches_.push_back({std::move(prompt)});
}

bool BeamSearch::done() const {
  return std::ranges::all_of(searches_,
                             [](const Search& search) { return search.settled || search.running.empty(); });
}

// Sample normalises after its adjustments and a beam search before them, so there must be none.
bool BeamSearch::device_can_rank() const {
  const Rules& rules = *rules_;
  return !trace_ && !hooks_.logits_processor && !hooks_.stopping_criteria && rules.filters.temperature == 0 &&
         width_ <= kMaxAlternatives && !rules.need_history() && rules.bias.empty() &&
         steps_ >= std::max(rules.min_new_tokens, rules.min_length);
}

BeamSearch::Extensions BeamSearch::rank_on_device(const std::function<void()>& tick) {
  const auto rules = std::make_shared<const Rules>(Rules{.filters = {.alternatives = width_}});
  std::vector<Job> jobs;
  for (const Search& search : searches_) {
    for (const Beam& beam : search.running) {
      Job& job = jobs.emplace_back(continued(search.prompt, beam.tokens));
      job.rules = rules;
      job.length_limit = int(job.tokens.size()) + 1;
    }
  }
  const std::vector<Event> events = engine_.submit(std::move(jobs)).wait(tick);
  auto event = events.begin();
  Extensions all;
  for (const Search& search : searches_) {
    std::vector<Extension>& extensions = all.emplace_back();
    for (int beam = 0; beam < int(search.running.size()); ++beam) {
      for (const auto& [token, log_probability] : (event++)->choice.alternatives) {
        const float score = search.running[beam].score + log_probability;
        extensions.push_back({beam, token, score, score});
      }
    }
  }
  return all;
}

BeamSearch::Extensions BeamSearch::rank_on_host(const std::function<void()>& tick, Matrix& scores) {
  const Rules& rules = *rules_;
  std::vector<Job> jobs;
  std::vector<Sampling> samplings;
  std::vector<const std::vector<Beam>*> groups;
  for (const Search& search : searches_) {
    const int first_row = int(groups.size()) * rules.beams;
    groups.push_back(&search.running);
    for (int beam = 0; beam < int(search.running.size()); ++beam) {
      const Job& job = jobs.emplace_back(logits_job(engine_, search.prompt, search.running[beam].tokens));
      samplings.push_back(rules.sampling(job.tokens, job.prompt_length, steps_, first_row + beam));
    }
  }
  auto logits = read_values(engine_.submit(std::move(jobs)), tick);
  // visit(search, beam, row of the scores, job)
  const auto for_each_beam = [&](auto visit) {
    for (int search = 0, job = 0; search < int(searches_.size()); ++search)
      for (int beam = 0; beam < int(searches_[search].running.size()); ++beam)
        visit(search, beam, scores.row(search * rules.beams + beam), job++);
  };

  scores = {int64_t(searches_.size()) * rules.beams, rules.vocab_size};
  scores.values.resize(scores.rows * scores.columns);
  // A search starts with one beam, where transformers has a copy in each row.
  const auto record = [&](std::vector<Matrix>* steps) {
    if (!steps) return;
    Matrix& kept = steps->emplace_back(scores);
    for (int64_t row = 0; steps_ == 0 && row < kept.rows; ++row)
      std::ranges::copy(scores.row(row - row % rules.beams), kept.row(row).begin());
  };
  if (trace_.logits)
    for_each_beam([&](int, int, std::span<float> row, int job) {
      std::ranges::copy(logits[job][0].values, row.begin());
    });
  record(trace_.logits);
  for_each_beam([&](int, int, std::span<float> row, int job) {
    log_softmax(logits[job][0].values);
    std::ranges::copy(logits[job][0].values, row.begin());
    apply_adjustments(samplings[job].adjustments, row);
  });
  if (hooks_.logits_processor) hooks_.logits_processor(rows(groups, rules.beams, steps_), scores);

  Extensions all(searches_.size());
  const bool samples = rules.filters.temperature > 0;
  for_each_beam([&](int search, int beam, std::span<float> row, int job) {
    if (!std::ranges::all_of(row, [](float score) { return score < -kBanned; }))
      fail(ErrorKind::kInvalidArgument, "the logits processor left a score that is not a number");
    if (samples) warp(row, rules.filters, width_ / rules.beams);
    for (int32_t token = 0; token < rules.vocab_size; ++token) {
      if (row[token] == kBanned) continue;
      // The best few by score plus Gumbel noise are a sample without replacement.
      const float score = searches_[search].running[beam].score + row[token];
      all[search].push_back(
          {beam, token, score, samples ? score + gumbel_noise(samplings[job].key, token) : score});
    }
  });
  record(trace_.scores);
  return all;
}

// Hooks see the same number of rows for every search, so missing ones repeat the last or are padding.
std::vector<Tokens> BeamSearch::rows(const std::vector<const std::vector<Beam>*>& groups, int each,
                                     int length) const {
  std::vector<Tokens> result;
  for (const std::vector<Beam>* beams : groups)
    for (size_t i = 0; i < size_t(each); ++i)
      result.push_back(beams->empty() ? Tokens(length, rules_->pad_token)
                                      : (*beams)[std::min(i, beams->size() - 1)].tokens);
  return result;
}

void BeamSearch::step(const std::function<void()>& tick) {
  Matrix scores;
  Extensions extensions = device_can_rank() ? rank_on_device(tick) : rank_on_host(tick, scores);
  ++steps_;
  std::vector<std::vector<Beam>> candidates(searches_.size());
  std::vector<const std::vector<Beam>*> groups;
  for (size_t search = 0; search < searches_.size(); ++search) {
    std::vector<Extension>& best = extensions[search];
    const auto end = best.begin() + std::min<std::ptrdiff_t>(width_, std::ssize(best));
    std::ranges::partial_sort(best, end, std::greater(), &Extension::rank);
    for (const Extension& extension : std::span(best.begin(), end)) {
      Beam& beam = candidates[search].emplace_back(searches_[search].running[extension.beam]);
      beam.tokens.push_back(extension.token);
      beam.rows.push_back(int(search) * rules_->beams + extension.beam);
      beam.score = extension.score;
      beam.stopped = rules_->ends_with(extension.token);
    }
    groups.push_back(&candidates[search]);
  }
  const std::vector<bool> stopped = ask_to_stop(hooks_, rows(groups, width_, steps_), scores);
  for (size_t search = 0; search < searches_.size(); ++search) {
    for (size_t i = 0; i < candidates[search].size(); ++i)
      candidates[search][i].stopped |= stopped[search * width_ + i];
    keep(searches_[search], std::move(candidates[search]));
  }
}

void BeamSearch::keep(Search& search, std::vector<Beam> candidates) const {
  const Rules& rules = *rules_;
  const size_t beams = rules.beams;
  const int longest = search.prompt.length_limit - search.prompt.prompt_length;
  const auto per_length = [&](float score, int length) {
    return float(score / std::pow(length, double(rules.length_penalty)));
  };
  search.running.clear();
  for (size_t i = 0; i < candidates.size(); ++i) {
    Beam& candidate = candidates[i];
    if (!candidate.stopped && steps_ < longest) {
      search.running.push_back(std::move(candidate));
    } else if (i < beams && !search.settled) {
      candidate.score = per_length(candidate.score, steps_);
      search.finished.push_back(std::move(candidate));
    }
  }
  for (std::vector<Beam>* group : {&search.running, &search.finished}) {
    std::ranges::stable_sort(*group, std::greater(), &Beam::score);
    group->resize(std::min(group->size(), beams));
  }
  if (search.running.empty() || search.finished.size() < beams) return;
  const bool longer_is_better = rules.early_stopping == EarlyStopping::kNever && rules.length_penalty > 0;
  const float best_hope = per_length(search.running.front().score, longer_is_better ? longest : steps_);
  if (rules.early_stopping == EarlyStopping::kTrue || best_hope <= search.finished.back().score)
    search.settled = true;
  if (search.settled && !trace_) search.running.clear();
}

std::vector<Completion> BeamSearch::results() const {
  std::vector<Completion> completions;
  for (const Search& search : searches_) {
    if (std::ssize(search.finished) < rules_->n)
      fail(ErrorKind::kInvalidArgument, "the bans on tokens left fewer than {} sequences", rules_->n);
    for (const Beam& beam : std::span(search.finished).first(rules_->n)) {
      Completion& completion = completions.emplace_back();
      completion.index = int(completions.size()) - 1;
      completion.tokens = beam.tokens;
      completion.finish_reason = beam.stopped ? FinishReason::kStop : FinishReason::kLength;
      completion.prompt_tokens = prompt_tokens(search.prompt);
      completion.score = beam.score;
    }
  }
  return completions;
}

std::vector<Tokens> BeamSearch::beam_indices() const {
  std::vector<Tokens> indices;
  for (const Search& search : searches_)
    for (int i = 0; i < rules_->n; ++i) indices.push_back(search.finished.at(i).rows);
  return indices;
}

}  // namespace plancha::engine

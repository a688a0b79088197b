#include "engine/lockstep.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "engine/host_sampling.h"

namespace plancha::engine {

std::vector<Completion> generate_in_lockstep(Engine& engine, std::span<const Job> prompts, const Hooks& hooks,
                                             const std::function<void()>& tick, Trace trace) {
  const Rules& rules = *prompts.front().rules;
  const int rows = int(prompts.size()) * rules.n;
  std::vector<Completion> completions(rows);
  std::vector<Tokens> generated(rows);  // padded, as the hooks see them
  std::vector<int> open;
  for (int row = 0; row < rows; ++row) {
    completions[row].index = row;
    completions[row].prompt_tokens = prompt_tokens(prompts[row / rules.n]);
    open.push_back(row);
  }

  for (int step = 0; !open.empty(); ++step) {
    std::vector<Job> jobs;
    std::vector<int> computed;
    std::vector<Sampling> samplings(rows);
    for (int row = 0; row < rows; ++row) {
      const Job& prompt = prompts[row / rules.n];
      const bool pads = trace && rules.pad_token >= 0 && rules.pad_token < rules.vocab_size &&
                        prompt.prompt_length + step < prompt.length_limit;
      if (completions[row].finish_reason && !pads) continue;
      const Job& job = jobs.emplace_back(logits_job(engine, prompt, generated[row]));
      samplings[row] = rules.sampling(job.tokens, job.prompt_length, step, row);
      computed.push_back(row);
    }
    const auto logits = read_values(engine.submit(std::move(jobs)), tick);
    Matrix scores{rows, rules.vocab_size, std::vector<float>(size_t(rows) * rules.vocab_size)};
    for (size_t i = 0; i < computed.size(); ++i)
      std::ranges::copy(logits[i][0].values, scores.row(computed[i]).begin());
    if (trace.logits) trace.logits->push_back(scores);
    for (const int row : computed)
      apply_adjustments(std::exchange(samplings[row].adjustments, {}), scores.row(row));
    if (hooks.logits_processor) hooks.logits_processor(generated, scores);

    Tokens chosen(rows, rules.pad_token);
    for (size_t i = 0; i < open.size(); ++i) {
      const Choice choice = choose_token(scores.row(open[i]), samplings[open[i]]);
      if (choice.chosen.token < 0)
        fail(ErrorKind::kInvalidArgument,
             "the logits processor left a score that is not a number, or banned every token");
      Completion& completion = completions[open[i]];
      completion.tokens.push_back(chosen[open[i]] = choice.chosen.token);
      if (rules.logprobs) completion.logprobs.push_back(token_scores(choice));
    }
    if (trace.scores) trace.scores->push_back(scores);
    if (trace.scores && rules.filters.temperature > 0)
      for (const int row : computed) warp(trace.scores->back().row(row), rules.filters, 1);
    for (int row = 0; row < rows; ++row) generated[row].push_back(chosen[row]);
    if (hooks.streamer) hooks.streamer(chosen);

    const std::vector<bool> stopped = ask_to_stop(hooks, generated, scores);
    std::erase_if(open, [&](int row) {
      const Job& prompt = prompts[row / rules.n];
      if (prompt.prompt_length + step + 1 >= prompt.length_limit)
        completions[row].finish_reason = FinishReason::kLength;
      if (stopped[row] || rules.ends_with(chosen[row])) completions[row].finish_reason = FinishReason::kStop;
      return completions[row].finish_reason.has_value();
    });
    tick();
  }
  return completions;
}

std::vector<bool> ask_to_stop(const Hooks& hooks, std::span<const Tokens> generated, const Matrix& scores) {
  if (!hooks.stopping_criteria) return std::vector<bool>(generated.size());
  std::vector<bool> stopped = hooks.stopping_criteria(generated, scores);
  if (stopped.size() != generated.size())
    fail(ErrorKind::kInvalidArgument, "the stopping criteria gave {} answers for {} rows", stopped.size(),
         generated.size());
  return stopped;
}

}  // namespace plancha::engine

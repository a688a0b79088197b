#include <algorithm>
#include <cmath>

#include "api/loading.h"
#include "base/error.h"
#include "base/parallel.h"
#include "engine/jobs.h"
#include "plancha/measure.h"

namespace plancha {
namespace {

// A row for each token after the first `skip + 1`, from the tokens before it.
Matrix log_probabilities(const Model& model, const Tokens& window, int skip,
                         const ProgressCallback& progress) {
  if (model.info().task != Task::kCausalLM)
    fail(ErrorKind::kUnsupported, "perplexity needs a causal language model, which {} is not",
         model.info().name);
  const Input input{.tokens = {window.begin(), window.end() - 1}, .past = skip};
  Matrix scores = std::move(model.forward({&input, 1}, false, progress).front().logits);
  parallel_for(scores.rows, [&](int64_t row) { engine::log_softmax(scores.row(row)); });
  return scores;
}

}  // namespace

Perplexity perplexity(const Model& model, std::span<const int32_t> tokens, const PerplexityOptions& options) {
  const int vocabulary = model.info().vocab_size;
  if (options.skip < 0 || int64_t(options.window) - 2 < options.skip)
    fail(ErrorKind::kInvalidArgument, "a window of {} tokens, with {} skipped, predicts none", options.window,
         options.skip);
  if (options.reference && options.reference->info().vocab_size != vocabulary)
    fail(ErrorKind::kInvalidArgument,
         "the reference has a vocabulary of {} tokens, but the model has one of {}",
         options.reference->info().vocab_size, vocabulary);
  engine::check_ids(tokens, vocabulary, "token id");

  Perplexity sums;
  Progress state{"perplexity", 0, std::ssize(tokens)};
  const auto tick = ticker(options.progress, state);
  const ProgressCallback waiting = [&](const Progress&) { tick(); };
  while (state.done < state.total) {
    Tokens window(options.first_token ? 1 : 0, options.first_token.value_or(0));
    const auto rest = tokens.subspan(state.done);
    const auto taken = std::min(options.window - std::ssize(window), std::ssize(rest));
    window.insert(window.end(), rest.begin(), rest.begin() + taken);
    if (std::ssize(window) < options.skip + 2) break;
    const Matrix ours = log_probabilities(model, window, options.skip, waiting);
    const Matrix theirs =
        options.reference ? log_probabilities(*options.reference, window, options.skip, waiting) : Matrix();
    for (int64_t row = 0; row < ours.rows; ++row, ++sums.tokens) {
      const int32_t next = window[options.skip + row + 1];
      sums.perplexity -= ours.row(row)[next];
      if (!options.reference) continue;
      const auto p = theirs.row(row), q = ours.row(row);
      sums.reference_perplexity -= p[next];
      for (int token = 0; token < vocabulary; ++token)
        sums.mean_kl += std::exp(p[token]) * (p[token] - q[token]);
      sums.same_top +=
          std::ranges::max_element(p) - p.begin() == std::ranges::max_element(q) - q.begin() ? 1 : 0;
    }
    state.done += taken;
    tick();
  }
  if (sums.tokens == 0)
    fail(ErrorKind::kInvalidArgument, "a text of {} tokens is too short to predict any", tokens.size());
  const auto count = double(sums.tokens);
  return {std::exp(sums.perplexity / count), sums.tokens,
          options.reference ? std::exp(sums.reference_perplexity / count) : 0, sums.mean_kl / count,
          sums.same_top / count};
}

}  // namespace plancha

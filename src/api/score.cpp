#include <algorithm>
#include <ranges>

#include "api/loading.h"
#include "base/error.h"
#include "base/parallel.h"
#include "engine/adapters.h"
#include "engine/jobs.h"
#include "plancha/llm.h"

namespace plancha {
namespace {

// A row of logits is as wide as the vocabulary, so only this much is read at a time.
constexpr int kMostLogits = 16 << 20, kMostLogitRows = 512;

// Rows [first, first + rows) of one text, where row i predicts token i + 1.
struct ScoredRows {
  size_t text;
  int first, rows;
};

TokenScores scores_of(std::span<float> logits, int32_t chosen, int alternatives) {
  engine::log_softmax(logits);
  Tokens likeliest(std::min<size_t>(alternatives, logits.size()));
  std::ranges::partial_sort_copy(
      std::views::iota(0, int32_t(logits.size())), likeliest,
      [&](int32_t a, int32_t b) { return std::pair(-logits[a], a) < std::pair(-logits[b], b); });
  TokenScores scores{{chosen, logits[chosen]}};
  for (const int32_t token : likeliest) scores.alternatives.push_back({token, logits[token]});
  return scores;
}

// Short texts share a round. A long one has a part in each of several, and finds the rest in the cache.
std::vector<std::vector<ScoredRows>> rounds_of(std::span<const Tokens> texts, int most_rows) {
  std::vector<std::vector<ScoredRows>> rounds;
  int room = 0;
  for (size_t text = 0; text < texts.size(); ++text) {
    for (int first = 0, end = int(texts[text].size()) - 1; first < end;) {
      if (room == 0) {
        rounds.emplace_back();
        room = most_rows;
      }
      const int rows = std::min(room, end - first);
      rounds.back().push_back({text, first, rows});
      first += rows;
      room -= rows;
    }
  }
  return rounds;
}

}  // namespace

std::vector<std::vector<TokenScores>> LLM::score(std::span<const Tokens> texts,
                                                 const ScoreOptions& options) const {
  const ModelInfo& info = model().info();
  if (info.task != Task::kCausalLM)
    fail(ErrorKind::kUnsupported, "scoring a prompt needs a causal language model, which {} is not",
         info.name);
  if (options.alternatives < 0) fail(ErrorKind::kInvalidArgument, "alternatives must be at least 0");
  engine::Engine& engine = *model().loaded()->engine;
  std::vector<engine::Job> wholes;
  for (const Tokens& text : texts) {
    wholes.emplace_back(engine::reading_job(engine, {text})).cache_salt = options.cache_salt;
    wholes.back().adapter = engine::find_adapter(engine.network(), options.lora);
  }
  engine.check_queue();

  std::vector<std::vector<TokenScores>> results(texts.size());
  const Progress state{"scoring"};
  const auto tick = ticker(options.progress, state);
  for (const auto& round : rounds_of(texts, std::clamp(kMostLogits / info.vocab_size, 1, kMostLogitRows))) {
    std::vector<engine::Job> jobs;
    for (const auto& [text, first, rows] : round) {
      engine::Job& job = jobs.emplace_back(engine::continued(wholes[text]));
      job.prompt_length = first + rows;
      job.tokens.resize(job.prompt_length);
      job.readout = {.values = {*engine.network().decoder->head}, .first = first};
    }
    auto logits = engine::read_values(engine.submit(std::move(jobs)), tick);
    for (size_t i = 0; i < round.size(); ++i) {
      const ScoredRows& part = round[i];
      results[part.text].resize(part.first + part.rows);
      parallel_for(part.rows, [&](int64_t row) {
        results[part.text][part.first + row] =
            scores_of(logits[i][0].row(row), texts[part.text][part.first + row + 1], options.alternatives);
      });
    }
    tick();
  }
  return results;
}

}  // namespace plancha

#include "engine/predictor.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"

namespace plancha::engine {
namespace {

// Of a prompt, the layer reads this many last tokens. Their hidden states pass through the host.
constexpr int kMostUnread = 2048;
// Rows of one sequence in the step that makes the first guesses; more get steps of their own.
constexpr int kMostSharedRows = 64;
// What guessing costs, in plain steps. On the CPU, more rows are not nearly free.
constexpr float kGpuCost = 0.6F, kHostCostEach = 1;
constexpr float kGainMemory = 0.9F;
constexpr int kLongestRest = 1024;

}  // namespace

bool Predictor::pays(const Sequence& sequence) {
  return sequence.shares() && sequence.length() >= sequence.forecast.rests_until;
}

bool Predictor::needs(const Slice& slice) {
  const Sequence& sequence = *slice.sequence;
  return sequence.computed + slice.rows + kMostUnread > sequence.length() &&
         sequence.length() + 2 < sequence.job.length_limit;
}

void Predictor::observe(const Slice& slice, std::span<const float> hidden) const {
  Forecast& forecast = slice.sequence->forecast;
  const int64_t width = network_.hidden_size;
  const int rows =
      std::min(slice.rows + int(slice.guesses.size()), slice.sequence->length() - 1 - slice.start);
  if (std::exchange(forecast.end, slice.start + rows) != slice.start) forecast.hidden.clear();
  const auto own = hidden.subspan(slice.first_row * width, rows * width);
  forecast.hidden.insert(forecast.hidden.end(), own.begin(), own.end());
  if (std::ssize(forecast.hidden) > 2 * kMostUnread * width)
    forecast.hidden.erase(forecast.hidden.begin(), forecast.hidden.end() - kMostUnread * width);
}

// A sequence whose guesses fail rests, for longer each time, and then tries again.
void Predictor::score(Sequence& sequence, int accepted, int sequences) const {
  Forecast& forecast = sequence.forecast;
  const float cost = pace_.on_host() ? kHostCostEach * float(sequences) : kGpuCost;
  forecast.gain = kGainMemory * forecast.gain.value_or(2) + (1 - kGainMemory) * float(accepted);
  if (*forecast.gain >= cost || sequence.job.insists) return;
  forecast.gain = 1.5F * cost;
  forecast.rests_until = sequence.length() + forecast.next_rest;
  forecast.next_rest = std::min(2 * forecast.next_rest, kLongestRest);
}

// One step for each guess, which takes the hidden state that the step before it made.
void Predictor::guess(std::vector<Asker> askers) {
  std::vector<Feed> feeds;
  for (const Asker asker : askers) {
    const Sequence& sequence = *asker.slice->sequence;
    if (sequence.forecast.hidden.empty() || sequence.forecast.end != sequence.computed ||
        !sequence.table.copies.empty())
      continue;
    if (Feed feed = first_feed(asker); catch_up(feed)) feeds.push_back(std::move(feed));
  }
  const int64_t width = network_.hidden_size;
  while (!feeds.empty()) {
    Batch batch{.wanted = {layer_.hidden}};
    for (Feed& feed : feeds) {
      add_span(batch, feed, int(feed.tokens.size()));
      batch.outputs.push_back({batch.rows() - 1});
      batch.samplings.push_back(narrowed(feed.asker.slice->samplings.back()));
    }
    const auto result = run(std::move(batch));
    if (!result) return;
    for (size_t i = 0; i < feeds.size(); ++i) {
      Feed& feed = feeds[i];
      Slice& slice = *feed.asker.slice;
      if (!std::exchange(slice.predicted, true)) note_keys(feed);
      const int32_t token = result->choices[i].chosen.token;
      if (token < 0 || !slice.add_guess(token) || std::ssize(slice.guesses) == feed.asker.room) continue;
      const auto hidden = std::span(result->values.front()).subspan(i * width, width);
      feed.tokens = {token};
      feed.hidden.assign(hidden.begin(), hidden.end());
    }
    std::erase_if(feeds, [](const Feed& feed) { return feed.tokens.empty(); });
  }
}

const std::vector<int>& Predictor::own_pages(const Sequence& sequence) const {
  return sequence.table.pages[network_.program.cache_layers[layer_.cache_layer].group];
}

// The tokens up to the newest. Those before them in their page that lack keys get a hidden state of zeros.
Predictor::Feed Predictor::first_feed(Asker asker) {
  Sequence& sequence = *asker.slice->sequence;
  const std::vector<int>& pages = own_pages(sequence);
  const int64_t width = network_.hidden_size;
  Feed feed{.asker = asker, .hidden = std::exchange(sequence.forecast.hidden, {})};
  const int first = sequence.length() - int(std::ssize(feed.hidden) / width), page = first / kPageTokens;
  feed.start = std::min(first, page * kPageTokens + pool_.predicted(pages[page]));
  feed.tokens.assign(sequence.job.tokens.begin() + feed.start, sequence.job.tokens.end());
  feed.hidden.insert(feed.hidden.begin(), (first - feed.start) * width, 0);
  for (int index = 0; index < std::ssize(pages); ++index)
    if (index >= page || pool_.predicted(pages[index]) == kPageTokens) feed.pages.push_back(pages[index]);
  feed.skipped = int(pages.size() - feed.pages.size()) * kPageTokens;
  feed.first_page = page;
  return feed;
}

// Reads all of a long feed but its last token.
bool Predictor::catch_up(Feed& feed) {
  while (std::ssize(feed.tokens) > kMostSharedRows) {
    Batch batch;
    add_span(batch, feed, std::min(int(feed.tokens.size()) - 1, pace_.most_rows()));
    if (!run(std::move(batch))) return false;
  }
  return true;
}

// Moves the feed on.
void Predictor::add_span(Batch& batch, Feed& feed, int rows) {
  const PageTable& table = feed.asker.slice->sequence->table;
  const int64_t floats = int64_t(rows) * network_.hidden_size;
  batch.plan = layer_.plan;
  batch.spans.emplace_back(feed.start - feed.skipped, rows, std::vector(table.pages.size(), feed.pages));
  batch.tokens.insert(batch.tokens.end(), feed.tokens.begin(), feed.tokens.begin() + rows);
  batch.inputs.resize(1);
  batch.inputs.front().insert(batch.inputs.front().end(), feed.hidden.begin(), feed.hidden.begin() + floats);
  batch.rotations.resize(network_.ropes.size());
  for (int row = 0; row < rows; ++row)
    add_rotations(batch, network_, *feed.asker.slice->sequence, feed.start++,
                  table.outline.origin.rotary_length);
  feed.tokens.erase(feed.tokens.begin(), feed.tokens.begin() + rows);
  feed.hidden.erase(feed.hidden.begin(), feed.hidden.begin() + floats);
}

// Once the layer has read the sequence's own tokens.
void Predictor::note_keys(const Feed& feed) {
  const std::vector<int>& pages = own_pages(*feed.asker.slice->sequence);
  for (int index = feed.first_page; index * kPageTokens < feed.start; ++index) {
    int& predicted = pool_.predicted(pages[index]);
    predicted = std::max(predicted, std::min(feed.start - index * kPageTokens, kPageTokens));
  }
}

// The guess is sampled as its check will be, with the same noise, but among the tokens that the layer knows.
Sampling Predictor::narrowed(Sampling sampling) const {
  std::erase_if(sampling.adjustments, [&](const Adjustment& it) { return it.token >= layer_.vocab_size; });
  if (!sampling.allowed.empty()) sampling.allowed.resize(ceil_div(layer_.vocab_size, 32));
  sampling.alternatives = 0;
  return sampling;
}

// A step that fails on a sound device costs only its guesses.
std::optional<StepResult> Predictor::run(Batch batch) {
  bool queued = false;
  try {
    runner_.submit(std::move(batch));
    queued = !pace_.on_host();
    return runner_.wait();
  } catch (const std::exception& exception) {
    if (queued || error_of(exception).kind() == ErrorKind::kDevice) throw;
    return {};
  }
}

}  // namespace plancha::engine

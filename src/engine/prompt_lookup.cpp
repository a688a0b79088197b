#include "engine/prompt_lookup.h"

#include <algorithm>

#include "engine/rules.h"

namespace plancha::engine {
namespace {

constexpr int kCandidates = 16;
constexpr float kLearningRate = 0.1F;
// The chance of being accepted at which a guess pays for its row. The first also costs the run-ahead.
constexpr float kFirstPays = 0.5F, kNextPays = 0.3F;

}  // namespace

int PromptLookup::grade(int length) {
  return length < 4 ? length - kShortest : length < 7 ? 2 : length < kLongest ? 3 : 4;
}

void PromptLookup::observe(std::span<const int32_t> tokens) {
  const bool is_prompt = previous_.empty();
  while (previous_.size() <= tokens.size()) {
    const auto end = int(previous_.size());
    previous_.push_back(0);
    if (end < kShortest) continue;
    int& latest = latest_[mix(tokens[end - 2], tokens[end - 1]) % kSlots];
    previous_[end] = latest;
    latest = end;
    if (length_ > 0) {
      const bool right = tokens[next_] == tokens[end - 1];
      chance_[grade(length_)] += kLearningRate * (float(right) - chance_[grade(length_)]);
      length_ = right ? std::min(length_ + 1, kLongest) : 0;
      ++next_;
    }
    if (!is_prompt || end == int(tokens.size())) find_match(tokens.first(end));
  }
}

void PromptLookup::find_match(std::span<const int32_t> tokens) {
  const auto end = int(tokens.size());
  int place = previous_[end];
  for (int tried = 0; tried < kCandidates && place > 0 && length_ < kLongest;
       ++tried, place = previous_[place]) {
    int length = 0;
    while (length < std::min(place, kLongest) && tokens[place - 1 - length] == tokens[end - 1 - length])
      ++length;
    if (length < kShortest || length <= length_) continue;
    next_ = place;
    length_ = length;
  }
}

bool PromptLookup::promising() const { return length_ > 0 && chance_[grade(length_)] >= kFirstPays; }

Tokens PromptLookup::guess(std::span<const int32_t> tokens, int most) const {
  Tokens guesses;
  float chance = 1;
  for (int i = 0; promising() && i < most; ++i) {
    chance *= chance_[grade(length_ + i)];
    if (chance < kNextPays) break;
    // A match that runs into the guesses themselves is a loop, which goes round again.
    const size_t place = next_ + i;
    guesses.push_back(place < tokens.size() ? tokens[place] : guesses[place - tokens.size()]);
  }
  return guesses;
}

}  // namespace plancha::engine

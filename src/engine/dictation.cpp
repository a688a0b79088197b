#include "engine/dictation.h"

#include <algorithm>
#include <cmath>

namespace plancha::engine {
namespace {

struct TokenRange {
  int32_t first = 0, end = 0;
  bool empty() const { return first >= end; }
  bool operator==(const TokenRange&) const = default;
};

struct Followers {
  TokenRange text, times;
  bool operator==(const Followers&) const = default;
};

// Nothing, within the lead.
Followers followers(const Dictation& rules, std::span<const int32_t> said) {
  if (said.size() < rules.lead.size()) return {};
  said = said.subspan(rules.lead.size());
  const int32_t first_time = rules.first_time, end = int32_t(rules.allowed.size()) * 32;
  if (said.empty()) return {.times = {first_time, std::min(first_time + rules.opening_times, end)}};
  const auto is_time = [&](int32_t token) { return token >= first_time; };
  if (!is_time(said.back())) return {{0, first_time}, {std::ranges::max(said) + 1, end}};
  if (said.size() == 1 || is_time(said[said.size() - 2])) return {.text = {0, first_time}};
  return {{rules.end_of_text, first_time}, {said.back(), end}};
}

// After one more token: text, or where that cannot come a timestamp, whose value then matters to nothing.
Followers followers_ahead(const Dictation& rules, std::span<const int32_t> said) {
  const auto [text, times] = followers(rules, said);
  Tokens longer(said.begin(), said.end());
  longer.push_back(!text.empty() && text.first == 0 ? 0 : rules.first_time);
  return followers(rules, longer);
}

std::vector<uint32_t> mask_of(const Dictation& rules, std::initializer_list<TokenRange> ranges) {
  std::vector<uint32_t> mask(rules.allowed.size());
  for (const TokenRange& range : ranges) {
    if (range.empty()) continue;
    const int first = range.first / 32, last = (range.end - 1) / 32;
    const uint32_t before = mask[first];
    std::copy_n(&rules.allowed[first], last + 1 - first, &mask[first]);
    mask[last] &= ~0U >> (31 - (range.end - 1) % 32);
    mask[first] = before | (mask[first] & ~0U << range.first % 32);
  }
  return mask;
}

}  // namespace

std::vector<Sampling> Dictation::samplings(std::span<const int32_t> said, bool ahead,
                                           const Sampling& plain) const {
  const size_t place = said.size() + (ahead ? 1 : 0);
  const auto [text, times] = ahead ? followers_ahead(*this, said) : followers(*this, said);
  // Always as many, so that steps have few shapes.
  std::vector<Sampling> all(kSamplings);
  if (place < lead.size()) {
    all[0].allowed.resize(allowed.size());
    for (const int32_t token : lead[place]) all[0].allowed[token / 32] |= 1U << token % 32;
  } else {
    all[0] = plain;
    all[0].allowed = mask_of(*this, {text, times});
  }
  if (place == 0) all[1].alternatives = kMaxAlternatives;
  if (text.empty() || times.empty()) return all;
  all[0].alternatives = plain.temperature > 0 ? 1 : 0;
  all[1].allowed = mask_of(*this, {text});
  all[2] = plain;
  all[2].allowed = mask_of(*this, {times});
  return all;
}

Choice Dictation::choose(std::span<const int32_t> said, std::span<const Choice> choices) const {
  const Choice &any = choices[0], &among_text = choices[1], &among_times = choices[2];
  if (said.empty()) return {any.chosen, among_text.alternatives};
  const auto [text, times] = followers(*this, said);
  if (text.empty() || times.empty() || among_times.chosen.token < 0) return {any.chosen};
  const Candidate best = any.alternatives.empty() ? any.chosen : any.alternatives.front();
  if (best.token >= first_time) return {among_times.chosen};
  // The best token's two probabilities differ by the share that all the text has.
  const float time_share = 1 - std::exp(best.log_probability - among_text.chosen.log_probability);
  return {time_share > std::exp(best.log_probability) ? among_times.chosen : any.chosen};
}

bool Dictation::foresaw(std::span<const int32_t> said) const {
  return followers(*this, said) == followers_ahead(*this, said.first(said.size() - 1));
}

}  // namespace plancha::engine

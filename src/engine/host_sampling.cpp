#include "engine/host_sampling.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <ranges>

#include "engine/rules.h"
#include "plan/noise.h"

namespace plancha::engine {
namespace {

float nth_largest(std::span<const float> scores, size_t n) {
  std::vector<float> best(std::min(n, scores.size()));
  std::ranges::partial_sort_copy(scores, best, std::greater());
  return best.back();
}

// The score at which those from `floor` up, best first, reach `share` of their probability.
float nucleus_floor(std::span<const float> scores, float floor, float largest, double share) {
  const auto weight = [&](float score) { return score < floor ? 0 : std::exp(double(score) - largest); };
  double total = 0;
  for (const float score : scores) total += weight(score);
  // Lighter ones would not fill the tail even if all were such, so they need no sorting.
  const double light = (1 - share) * total / double(scores.size());
  std::vector<float> heavy;
  std::ranges::copy_if(scores, std::back_inserter(heavy),
                       [&](float score) { return weight(score) >= light; });
  std::ranges::sort(heavy, std::greater());
  double mass = 0;
  for (const float score : heavy)
    if ((mass += weight(score)) >= share * total) return score;
  return floor;
}

}  // namespace

void warp(std::span<float> scores, const Sampling& filters, size_t least) {
  for (float& score : scores) score /= filters.temperature;
  const float largest = std::ranges::max(scores);
  float floor = filters.top_k > 0 ? nth_largest(scores, std::max<size_t>(filters.top_k, least)) : kBanned;
  if (filters.top_p < 1) floor = nucleus_floor(scores, floor, largest, filters.top_p);
  if (filters.min_p > 0) floor = std::max(floor, largest + std::log(filters.min_p));
  floor = std::min(floor, nth_largest(scores, least));
  std::ranges::replace_if(scores, [&](float score) { return score < floor; }, kBanned);
}

Choice choose_token(std::span<const float> scores, const Sampling& sampling) {
  const auto is_number = [](float score) { return score < -kBanned; };
  if (!std::ranges::all_of(scores, is_number) || std::ranges::max(scores) == kBanned) return {{-1, 0}};
  std::vector<float> ranks(scores.begin(), scores.end()), log_probabilities = ranks;
  log_softmax(log_probabilities);
  const auto tokens = std::views::iota(0, int32_t(scores.size()));
  if (sampling.temperature > 0) {
    const float largest = std::ranges::max(scores);
    for (float& rank : ranks) rank -= largest;
    warp(ranks, sampling, 1);
    for (const int32_t token : tokens)
      if (ranks[token] != kBanned) ranks[token] += gumbel_noise(sampling.key, token);
  }
  const auto chosen = int32_t(std::ranges::max_element(ranks) - ranks.begin());
  Choice choice{{chosen, log_probabilities[chosen]}};
  Tokens likeliest(std::min<size_t>(sampling.alternatives, scores.size()));
  std::ranges::partial_sort_copy(tokens, likeliest, [&](int32_t a, int32_t b) {
    return std::pair(-scores[a], a) < std::pair(-scores[b], b);
  });
  for (const int32_t token : likeliest)
    if (scores[token] != kBanned) choice.alternatives.push_back({token, log_probabilities[token]});
  return choice;
}

}  // namespace plancha::engine

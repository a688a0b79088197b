#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>

#include "backends/cpu/step.h"
#include "plan/noise.h"

// Each filter keeps the logits from some floor up, so sampling is finding the highest floor. Nothing sorts
// the vocabulary.
namespace plancha::cpu {
namespace {

constexpr float kBanned = -std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();

std::vector<float> adjusted(std::span<const float> logits, const Sampling& sampling) {
  std::vector<float> result(logits.begin(), logits.end());
  for (const auto [token, penalty, bias] : sampling.adjustments)
    result[token] = (logits[token] < 0 ? logits[token] * penalty : logits[token] / penalty) + bias;
  for (size_t token = 0; !sampling.allowed.empty() && token < result.size(); ++token)
    result[token] = sampling.allowed[token / 32] >> token % 32 & 1 ? result[token] : kBanned;
  return result;
}

class Sampler {
 public:
  Sampler(const Kernels& kernels, std::span<const float> logits)
      : kernels_(kernels), logits_(logits), softmax_(kernels.softmax(logits)) {}

  Choice choose(const Sampling& sampling) const {
    if (!std::isfinite(softmax_.largest)) return {.chosen = {-1, 0}};
    Choice choice{candidate(sampling.temperature == 0 ? next(0, softmax_.largest) : draw(sampling))};
    if (sampling.alternatives == 0) return choice;
    std::vector<int> tokens;
    for_each_from(top_k_floor(sampling.alternatives), [&](int token) { tokens.push_back(token); });
    std::ranges::stable_sort(tokens, std::greater(), [&](int token) { return logits_[token]; });
    tokens.resize(std::min<size_t>(tokens.size(), sampling.alternatives));
    for (const int token : tokens) choice.alternatives.push_back(candidate(token));
    return choice;
  }

 private:
  int size() const { return int(logits_.size()); }
  Candidate candidate(int token) const {
    return {token, logits_[token] - softmax_.largest - std::log(softmax_.total)};
  }

  int next(int token, float floor) const {
    return token < size() && logits_[token] >= floor ? token : kernels_.find_at_least(logits_, token, floor);
  }

  /// `floor` may rise meanwhile.
  template <class Visit>
  void for_each_from(const float& floor, const Visit& visit) const {
    for (int token = next(0, floor); token < size(); token = next(token + 1, floor)) visit(token);
  }

  float top_k_floor(int k) const {
    float floor = kLowest;
    if (k <= 0 || k >= size()) return floor;
    std::vector<float> best;
    const auto trim = [&] {
      std::nth_element(best.begin(), best.begin() + k - 1, best.end(), std::greater());
      floor = best[k - 1];
      best.resize(k);
    };
    for_each_from(floor, [&](int token) {
      best.push_back(logits_[token]);
      if (std::ssize(best) == int64_t(2) * k + 64) trim();
    });
    if (std::ssize(best) >= k) trim();
    return floor;
  }

  /// Narrows in on the logit at which the mass reaches top_p, by histograms of ever finer bins.
  float top_p_floor(float floor, const Sampling& sampling) const {
    std::vector<float> kept;
    for_each_from(floor, [&](int token) { kept.push_back(logits_[token]); });
    std::vector<float> masses = kept;
    kernels_.exponentiate(masses, softmax_.largest, std::min(1 / sampling.temperature, -kLowest));
    double wanted = sampling.top_p * std::reduce(masses.begin(), masses.end(), 0.0);
    constexpr int kBins = 512;
    for (;;) {
      const auto [lowest, highest] = std::ranges::minmax(kept);
      if (lowest == highest) return lowest;
      const double bins_per_logit = (kBins - 1) / (double(highest) - lowest), top = highest;
      const auto bin_of = [&](float logit) { return int((top - logit) * bins_per_logit); };
      std::array<double, kBins> bins{};
      for (size_t i = 0; i < kept.size(); ++i) bins[bin_of(kept[i])] += masses[i];
      int bin = 0;
      for (; bin < bin_of(lowest) && bins[bin] < wanted; ++bin) wanted -= bins[bin];
      size_t count = 0;
      for (size_t i = 0; i < kept.size(); ++i) {
        if (bin_of(kept[i]) != bin) continue;
        kept[count] = kept[i];
        masses[count++] = masses[i];
      }
      kept.resize(count);
    }
  }

  int draw(const Sampling& sampling) const {
    const float temperature = sampling.temperature;
    float floor = top_k_floor(sampling.top_k);
    if (sampling.top_p < 1) floor = top_p_floor(floor, sampling);
    if (sampling.min_p > 0)
      floor = std::max(floor, softmax_.largest + temperature * std::log(sampling.min_p));
    // Noise spans less than this, so lower logits cannot win.
    floor = std::max(floor, softmax_.largest - 27 * temperature);

    int chosen = -1;
    float best = kBanned;
    for_each_from(floor, [&](int token) {
      const float score = (logits_[token] - softmax_.largest) / temperature;
      // The noise is below -log(uniform), and the leading zeros bound that without a logarithm.
      const float bound =
          float(std::countl_zero(noise_bits(sampling.key, token)) + 1) * std::numbers::ln2_v<float>;
      if (score + bound < best) return;
      const float noisy = score + gumbel_noise(sampling.key, token);
      if (noisy > best) chosen = token;
      best = std::max(best, noisy);
    });
    return chosen;
  }

  const Kernels& kernels_;
  std::span<const float> logits_;
  Softmax softmax_;
};

Choice sample_with(const Kernels& kernels, std::span<const float> logits, const Sampling& sampling) {
  if (!kernels.all_finite(logits)) return {.chosen = {-1, 0}};
  if (sampling.adjustments.empty() && sampling.allowed.empty())
    return Sampler(kernels, logits).choose(sampling);
  const std::vector<float> changed = adjusted(logits, sampling);
  return Sampler(kernels, changed).choose(sampling);
}

}  // namespace

void Step::operator()(const Sample& op) {
  choices.resize(batch.samplings.size());
  pool.run(int(choices.size()), [&](int index) {
    choices[index] =
        sample_with(kernels, {row(op.logits, index), size_t(width(op.logits))}, batch.samplings[index]);
  });
}

}  // namespace plancha::cpu

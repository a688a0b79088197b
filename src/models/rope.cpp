#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/error.h"

namespace plancha::models {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr double kLongestContext = 1 << 24;  // float32 holds every position up to here

double positive(const Config& config, std::string_view key, std::optional<double> fallback = {}) {
  const double value = fallback ? config.get<double>(key, *fallback) : config.get<double>(key);
  if (value <= 0) config.refuse(key, "must be above 0");
  return value;
}

}  // namespace

Rope::Rope(const Config& config, int head_dim, int trained) : head_dim_(head_dim), trained_(trained) {
  if (trained < 1) config.refuse("max_position_embeddings", "must be above 0");
  // transformers 4 wrote rope_theta and rope_scaling; 5 writes both into rope_parameters.
  auto scaling = config.get<Config>("rope_scaling", {});
  if (scaling.keys().empty()) scaling = config.get<Config>("rope_parameters", {});
  for (const std::string& key : scaling.keys())
    if (scaling.get(key).is_object()) scaling.refuse(key, "is not supported", ErrorKind::kUnsupported);
  for (const Config& place : {config, scaling})
    if (place.get<double>("partial_rotary_factor", 1) != 1)
      place.refuse("partial_rotary_factor", "is supported only as 1", ErrorKind::kUnsupported);
  const auto parameters = config.get<Config>("rope_parameters", {});
  base_ = positive(scaling, "rope_theta",
                   positive(parameters, "rope_theta", positive(config, "rope_theta", 1e4)));
  frequencies_ = frequencies_of(base_);

  const auto type = scaling.get<std::string>("rope_type", scaling.get<std::string>("type", "default"));
  constexpr std::string_view kOriginal = "original_max_position_embeddings";
  const auto original =
      int(std::min(positive(config, kOriginal, positive(scaling, kOriginal, trained)), kLongestContext));
  double context = trained;
  if (type == "linear") {
    divide(std::vector(frequencies_.size(), float(positive(scaling, "factor"))));
  } else if (type == "dynamic") {
    dynamic_factor_ = positive(scaling, "factor");
    context = std::max(context, trained * dynamic_factor_);
  } else if (type == "llama3") {
    scale_llama3(scaling, positive(scaling, "factor"), original);
  } else if (type == "yarn") {
    const double factor = positive(scaling, "factor", double(trained) / original);
    scale_yarn(scaling, factor, original);
    context = std::max(context, original * factor);
  } else if (type != "default") {
    scaling.refuse("rope_type", formatted("'{}' is not supported", type), ErrorKind::kUnsupported);
  }
  context_ = int(std::min(context, kLongestContext));
}

std::vector<float> Rope::frequencies_of(double base) const {
  std::vector<float> frequencies;
  for (int i = 0; i < head_dim_; i += 2)
    frequencies.push_back(1 / float(std::pow(base, double(float(i) / float(head_dim_)))));
  return frequencies;
}

void Rope::divide(std::span<const float> divisors) {
  for (size_t i = 0; i < frequencies_.size(); ++i) frequencies_[i] /= divisors[i];
}

std::vector<float> Rope::divisors() const {
  std::vector<float> ratios = frequencies_of(base_);
  for (size_t i = 0; i < ratios.size(); ++i) ratios[i] /= frequencies_[i];
  return ratios;
}

// Pairs that turn often within the original length stay, slow ones are slowed by `factor`, and those
// between are blended by their number of turns.
void Rope::scale_llama3(const Config& scaling, double factor, int original) {
  const double low = positive(scaling, "low_freq_factor"), high = positive(scaling, "high_freq_factor");
  for (float& frequency : frequencies_) {
    const double turns = original * double(frequency) / kTurn;
    const double kept = turns < low ? 0 : turns >= high ? 1 : (turns - low) / (high - low);
    frequency = float(frequency * (kept + (1 - kept) / factor));
  }
}

// As above, but blended by the pair's index, and with longer queries and keys.
void Rope::scale_yarn(const Config& scaling, double factor, int original) {
  const auto index_that_turns = [&](std::string_view key, double fallback) {
    const double stated = scaling.get<double>(key, 0), turns = stated > 0 ? stated : fallback;
    return head_dim_ * std::log(original / (turns * kTurn)) / (2 * std::log(base_));
  };
  double first = index_that_turns("beta_fast", 32), last = index_that_turns("beta_slow", 1);
  if (scaling.get<bool>("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, head_dim_ - 1.0);
  for (size_t i = 0; i < frequencies_.size(); ++i) {
    const double slowed = std::clamp((double(i) - first) / (last == first ? 1e-3 : last - first), 0.0, 1.0);
    frequencies_[i] = float(frequencies_[i] * (1 - slowed + slowed / factor));
  }
  const auto gain = [&](double weight) { return factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(factor); };
  const double over = scaling.get<double>("mscale", 0), under = scaling.get<double>("mscale_all_dim", 0);
  magnitude_ = float(
      scaling.get<double>("attention_factor", over != 0 && under != 0 ? gain(over) / gain(under) : gain(1)));
}

void Rope::compute(std::vector<float>& rotations, int position, std::span<const float> frequencies) const {
  for (const float frequency : frequencies)
    rotations.push_back(magnitude_ * std::cos(float(position) * frequency));
  for (const float frequency : frequencies)
    rotations.push_back(magnitude_ * std::sin(float(position) * frequency));
}

void Rope::append(std::vector<float>& rotations, int position, int length) {
  if (stretches(length)) {
    const double stretch = dynamic_factor_ * length / trained_ - (dynamic_factor_ - 1);
    return compute(rotations, position,
                   frequencies_of(base_ * std::pow(stretch, head_dim_ / (head_dim_ - 2.0))));
  }
  const auto offset = std::ptrdiff_t(position) * head_dim_;
  if (offset > std::ssize(table_)) return compute(rotations, position, frequencies_);
  if (offset == std::ssize(table_)) compute(table_, position, frequencies_);
  rotations.insert(rotations.end(), table_.begin() + offset, table_.begin() + offset + head_dim_);
}

}  // namespace plancha::models

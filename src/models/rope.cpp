#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

#include "base/error.h"

namespace plancha::models {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr double kLongestContext = 1 << 24;  // float32 holds every position up to here
constexpr std::string_view kOriginal = "original_max_position_embeddings", kPartial = "partial_rotary_factor";

double positive(const Config& config, std::string_view key, std::optional<double> fallback = {}) {
  const double value = fallback ? config.get<double>(key, *fallback) : config.get<double>(key);
  if (value <= 0) config.refuse(key, "must be above 0");
  return value;
}

// The positions in which a pair turns by one radian.
float period_of(double base, int index, int width) {
  return float(std::pow(base, double(float(index) / float(width))));
}

}  // namespace

Config rope_parameters(const Config& config, const RopeOptions& options) {
  // transformers 4 wrote rope_theta and rope_scaling; 5 writes both into rope_parameters.
  auto modern = config.get<Config>("rope_parameters", {});
  if (!options.layer_type.empty() && modern.has(options.layer_type)) {
    modern = modern.get(options.layer_type);
  } else if (!options.layer_type.empty()) {
    modern = {};
  }
  const auto old = config.get<Config>("rope_scaling", {});
  const bool is_old = options.scaled && !old.keys().empty();
  const Config& stated = is_old ? old : modern;
  nlohmann::json all = stated.json();
  for (const std::string& key : stated.keys())
    if (stated.get(key).is_object()) stated.refuse(key, "is not supported", ErrorKind::kUnsupported);
  all["rope_theta"] =
      positive(stated, "rope_theta",
               positive(modern, "rope_theta", positive(config, options.theta_key, options.theta)));
  all["rope_type"] = stated.get<std::string>("rope_type", stated.get<std::string>("type", "default"));
  if (all["rope_type"] == "su" || (all["rope_type"] == "yarn" && stated.has("long_factor")))
    all["rope_type"] = "longrope";                                // its names in the first Phi-3 files
  if (all["rope_type"] == "mrope") all["rope_type"] = "default";  // its axes differ only within images
  if (config.has(kPartial) && !stated.has(kPartial)) all[kPartial] = positive(config, kPartial);
  if (config.has(kOriginal)) all[kOriginal] = positive(config, kOriginal);
  const char* name = is_old ? "rope_scaling" : "rope_parameters";
  return Config({{name, all}}, config.file()).get(name);
}

Rope::Rope(const Config& config, int head_dim, int trained, const RopeOptions& options)
    : head_dim_(head_dim), rotated_(head_dim), trained_(trained) {
  if (trained < 1) config.refuse("max_position_embeddings", "must be above 0");
  if (head_dim % 2 != 0) config.refuse("head_dim", "must be even for RoPE");
  const Config scaling = rope_parameters(config, options);
  const auto type = scaling.get<std::string>("rope_type");
  const double share = positive(scaling, kPartial, 1);
  if (share > 1) scaling.refuse(kPartial, "must be at most 1");
  if (share != 1 && type != "proportional") {
    if (!options.partial) scaling.refuse(kPartial, "is supported only as 1", ErrorKind::kUnsupported);
    rotated_ = int(head_dim * share);
    if (rotated_ == 0 || rotated_ % 2 != 0) scaling.refuse(kPartial, "must leave an even width");
  }
  base_ = scaling.get<double>("rope_theta");
  usual_.frequencies = frequencies_of(base_);
  original_ = int(std::clamp(positive(scaling, kOriginal, trained), 1.0, kLongestContext));

  double context = trained;
  if (type == "linear") {
    divide(std::vector(rotated_ / 2, float(positive(scaling, "factor"))));
  } else if (type == "proportional") {
    divide(std::vector(rotated_ / 2, float(positive(scaling, "factor", 1))));
    std::ranges::fill(std::span(usual_.frequencies).subspan(size_t(share * head_dim / 2)), 0);
  } else if (type == "dynamic") {
    dynamic_factor_ = positive(scaling, "factor");
    context = std::max(context, trained * dynamic_factor_);
  } else if (type == "llama3") {
    scale_llama3(scaling, positive(scaling, "factor"));
  } else if (type == "yarn") {
    const double factor = positive(scaling, "factor", double(trained) / original_);
    scale_yarn(scaling, factor);
    context = std::max(context, original_ * factor);
  } else if (type == "longrope") {
    scale_long(scaling, positive(scaling, "factor", double(trained) / original_));
  } else if (type != "default") {
    scaling.refuse("rope_type", formatted("'{}' is not supported", type), ErrorKind::kUnsupported);
  }
  magnitude_ *= float(positive(scaling, kRopeGain, 1));
  context_ = int(std::min(context, kLongestContext));
}

std::vector<float> Rope::frequencies_of(double base) const {
  std::vector<float> frequencies;
  for (int i = 0; i < rotated_; i += 2) frequencies.push_back(1 / period_of(base, i, rotated_));
  return frequencies;
}

void Rope::divide(std::span<const float> divisors) {
  for (size_t i = 0; i < usual_.frequencies.size(); ++i) usual_.frequencies[i] /= divisors[i];
}

std::vector<float> Rope::divisors() const {
  std::vector<float> ratios = frequencies_of(base_);
  for (size_t i = 0; i < ratios.size(); ++i) ratios[i] /= usual_.frequencies[i];
  return ratios;
}

// Pairs that turn often within the original length stay, slow ones are slowed by `factor`, and those
// between are blended by their number of turns.
void Rope::scale_llama3(const Config& scaling, double factor) {
  const double low = positive(scaling, "low_freq_factor"), high = positive(scaling, "high_freq_factor");
  for (float& frequency : usual_.frequencies) {
    const double turns = original_ * double(frequency) / kTurn;
    const double kept = turns < low ? 0 : turns >= high ? 1 : (turns - low) / (high - low);
    frequency = float(frequency * (kept + (1 - kept) / factor));
  }
}

// As above, but blended by the pair's index, and with longer queries and keys.
void Rope::scale_yarn(const Config& scaling, double factor) {
  const auto index_that_turns = [&](std::string_view key, double fallback) {
    const double stated = scaling.get<double>(key, 0), turns = stated > 0 ? stated : fallback;
    return rotated_ * std::log(original_ / (turns * kTurn)) / (2 * std::log(base_));
  };
  double first = index_that_turns("beta_fast", 32), last = index_that_turns("beta_slow", 1);
  if (scaling.get<bool>("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, rotated_ - 1.0);
  for (size_t i = 0; i < usual_.frequencies.size(); ++i) {
    const double slowed = std::clamp((double(i) - first) / (last == first ? 1e-3 : last - first), 0.0, 1.0);
    usual_.frequencies[i] = float(usual_.frequencies[i] * (1 - slowed + slowed / factor));
  }
  const auto gain = [&](double weight) { return factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(factor); };
  const double over = scaling.get<double>("mscale", 0), under = scaling.get<double>("mscale_all_dim", 0);
  magnitude_ = float(
      scaling.get<double>("attention_factor", over != 0 && under != 0 ? gain(over) / gain(under) : gain(1)));
}

// Each pair is slowed by a factor of its own, from one list up to the original length and from another past
// it.
void Rope::scale_long(const Config& scaling, double factor) {
  long_ = usual_;
  for (const auto& [key, table] : {std::pair("short_factor", &usual_), {"long_factor", &long_}}) {
    const auto divisors = scaling.get<std::vector<float>>(key);
    if (std::ssize(divisors) != rotated_ / 2 || std::ranges::min(divisors) <= 0)
      scaling.refuse(key, formatted("must be {} numbers above 0", rotated_ / 2));
    for (size_t i = 0; i < divisors.size(); ++i)
      table->frequencies[i] = 1 / (divisors[i] * period_of(base_, int(2 * i), rotated_));
  }
  const double gain = factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(std::max(original_, 2)));
  magnitude_ = float(scaling.get<double>("attention_factor", gain));
}

void Rope::compute(std::vector<float>& rotations, int position, std::span<const float> frequencies) const {
  const int laps = position / original_;
  const float length = growth_ == 0 ? 1 : 1 + growth_ * std::log(float(1 + laps));
  const size_t still = (head_dim_ - rotated_) / 2;
  for (const float frequency : frequencies)
    rotations.push_back(length * magnitude_ * std::cos(float(position) * frequency));
  rotations.insert(rotations.end(), still, length);
  for (const float frequency : frequencies)
    rotations.push_back(length * magnitude_ * std::sin(float(position) * frequency));
  rotations.insert(rotations.end(), still, 0);
}

void Rope::append(std::vector<float>& rotations, int position, int length) {
  if (stretches(length)) {
    const double stretch = dynamic_factor_ * length / trained_ - (dynamic_factor_ - 1);
    return compute(rotations, position,
                   frequencies_of(base_ * std::pow(stretch, rotated_ / (rotated_ - 2.0))));
  }
  auto& [frequencies, rows] = switch_length() > 0 && length > switch_length() ? long_ : usual_;
  const auto offset = std::ptrdiff_t(position) * head_dim_;
  if (offset > std::ssize(rows)) return compute(rotations, position, frequencies);
  if (offset == std::ssize(rows)) compute(rows, position, frequencies);
  rotations.insert(rotations.end(), rows.begin() + offset, rows.begin() + offset + head_dim_);
}

void Rope::append(std::vector<float>& rotations, std::array<int, 3> position, std::span<const int> axes,
                  int length) {
  const size_t row = rotations.size();
  for (const int on_axis : position) append(rotations, on_axis, length);
  for (size_t pair = 0; pair < axes.size(); ++pair)
    for (const size_t at : {row + pair, row + pair + head_dim_ / 2})
      rotations[at] = rotations[at + size_t(axes[pair]) * head_dim_];
  rotations.resize(row + head_dim_);
}

}  // namespace plancha::models

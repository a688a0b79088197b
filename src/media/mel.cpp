#include "media/mel.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "base/arithmetic.h"
#include "base/parallel.h"
#include "media/audio.h"

namespace plancha::media {
namespace {

constexpr int kFrameBins = kFrameSamples / 2 + 1;
constexpr float kLeastLogPower = -10, kLogPowerRange = 8;

// Transforms run side by side, and each takes two frames, as its real and its imaginary part.
constexpr int kFourierLanes = 4, kFramesAtOnce = 2 * kFourierLanes, kFramesPerTask = 64 * kFramesAtOnce;
using FourierLanes [[gnu::vector_size(kFourierLanes * sizeof(float))]] = float;
struct Phasor {
  FourierLanes real, imaginary;
};
using Spectrum = std::array<Phasor, kFrameSamples>;

// Joins the transforms of `length` points, kRadix at a time (Stockham's order, so none is shuffled).
template <int kRadix>
void join_transforms(const Spectrum& in, Spectrum& out, int length, const float* cosines,
                     const float* sines) {
  const int count = kFrameSamples / length / kRadix;
  for (int bin = 0; bin < length * kRadix; ++bin) {
    const Phasor* parts = &in[size_t(bin % length) * kRadix * count];
    std::array<float, kRadix> cosine{}, sine{};
    for (int part = 1; part < kRadix; ++part) {
      cosine[part] = cosines[part * bin * count % kFrameSamples];
      sine[part] = sines[part * bin * count % kFrameSamples];
    }
    for (int i = 0; i < count; ++i) {
      Phasor sum = parts[i];
#pragma GCC unroll 4
      for (int part = 1; part < kRadix; ++part) {
        const auto& [real, imaginary] = parts[part * count + i];
        sum.real += real * cosine[part] + imaginary * sine[part];
        sum.imaginary += imaginary * cosine[part] - real * sine[part];
      }
      out[bin * count + i] = sum;
    }
  }
}

// Slaney's scale: linear up to 1 kHz, which is 15, and logarithmic from there.
double hertz_of_mel(double mel) { return mel < 15 ? mel * 200 / 3 : 1000 * std::pow(6.4, (mel - 15) / 27); }

}  // namespace

MelFeatures::MelFeatures(int bands) {
  for (int i = 0; i < kFrameSamples; ++i) {
    cosines_.push_back(float(std::cos(2 * std::numbers::pi * i / kFrameSamples)));
    sines_.push_back(float(std::sin(2 * std::numbers::pi * i / kFrameSamples)));
  }
  const double step = (15 + 27 * std::log(kSpeechRate / 2000.0) / std::log(6.4)) / (bands + 1);
  for (int index = 0; index < bands; ++index) {
    const double low = hertz_of_mel(index * step), peak = hertz_of_mel((index + 1) * step),
                 high = hertz_of_mel((index + 2) * step);
    Band& band = bands_.emplace_back();
    for (int bin = 0; bin < kFrameBins; ++bin) {
      const double hertz = double(bin) * kSpeechRate / kFrameSamples;
      const double height = std::min((hertz - low) / (peak - low), (high - hertz) / (high - peak));
      if (hertz <= low) band.first_bin = bin + 1;
      if (height > 0) band.weights.push_back(float(height * 2 / (high - low)));
    }
  }
}

void MelFeatures::write_frames(std::span<const float> samples, int first, Matrix& features) const {
  const auto last = int(features.rows) * kHopSamples - 1;
  const auto sample = [&](int index) {
    const size_t mirrored = std::abs(index > last ? 2 * last - index : index);
    return mirrored < samples.size() ? samples[mirrored] : 0;
  };
  Spectrum values, other;
  for (int i = 0; i < kFrameSamples; ++i) {
    const float taper = (1 - cosines_[i]) / 2;
    for (int lane = 0; lane < kFourierLanes; ++lane) {
      const int index = (first + 2 * lane) * kHopSamples - kFrameSamples / 2 + i;
      values[i].real[lane] = taper * sample(index);
      values[i].imaginary[lane] = taper * sample(index + kHopSamples);
    }
  }
  join_transforms<5>(values, other, 1, cosines_.data(), sines_.data());
  join_transforms<5>(other, values, 5, cosines_.data(), sines_.data());
  join_transforms<4>(values, other, 25, cosines_.data(), sines_.data());
  join_transforms<4>(other, values, 100, cosines_.data(), sines_.data());

  // A real signal's spectrum is symmetric, which parts the two frames' powers.
  std::array<std::array<FourierLanes, 2>, kFrameBins> powers;
  const auto power = [](FourierLanes real, FourierLanes imaginary) {
    return (real * real + imaginary * imaginary) / 4;
  };
  for (int bin = 0; bin < kFrameBins; ++bin) {
    const Phasor &own = values[bin], &mirror = values[(kFrameSamples - bin) % kFrameSamples];
    powers[bin] = {power(own.real + mirror.real, own.imaginary - mirror.imaginary),
                   power(own.real - mirror.real, own.imaginary + mirror.imaginary)};
  }
  const int frames = std::min(kFramesAtOnce, int(features.rows) - first);
  for (size_t index = 0; index < bands_.size(); ++index) {
    const auto& [first_bin, weights] = bands_[index];
    std::array<FourierLanes, 2> sums{};
    for (size_t i = 0; i < weights.size(); ++i)
      for (int half = 0; half < 2; ++half) sums[half] += powers[first_bin + i][half] * weights[i];
    for (int frame = 0; frame < frames; ++frame)
      features.row(first + frame)[index] =
          std::max(std::log(sums[frame % 2][frame / 2]) * std::numbers::log10e_v<float>, kLeastLogPower);
  }
}

Matrix MelFeatures::operator()(std::span<const float> samples, int frames) const {
  Matrix features{frames, std::ssize(bands_), std::vector(frames * bands_.size(), kLeastLogPower)};
  const int heard = std::min(frames, ceil_div(int(samples.size()) + kFrameSamples / 2, kHopSamples));
  parallel_for(ceil_div(heard, kFramesPerTask), [&](int task) {
    const int end = std::min(heard, (task + 1) * kFramesPerTask);
    for (int first = task * kFramesPerTask; first < end; first += kFramesAtOnce)
      write_frames(samples, first, features);
  });
  const float floor = std::ranges::max(features.values) - kLogPowerRange;
  for (float& value : features.values) value = (std::max(value, floor) + 4) / 4;
  return features;
}

}  // namespace plancha::media

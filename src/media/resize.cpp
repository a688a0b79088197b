#include "media/resize.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <span>
#include <vector>

namespace plancha::media {
namespace {

int radius_of(ResizeFilter filter) {
  return filter == ResizeFilter::kBilinear ? 1 : filter == ResizeFilter::kBicubic ? 2 : 3;
}

double filter_weight(ResizeFilter filter, double distance) {
  const double x = std::abs(distance);
  if (x >= radius_of(filter)) return 0;
  if (filter == ResizeFilter::kBilinear) return 1 - x;
  if (filter == ResizeFilter::kBicubic)
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((2.5 - 0.5 * x) * x - 4) * x + 2;
  const auto sinc = [](double t) { return std::sin(std::numbers::pi * t) / (std::numbers::pi * t); };
  return x == 0 ? 1 : sinc(x) * sinc(x / 3);
}

// For each new line along one axis, the run of old lines that it mixes.
class Taps {
 public:
  Taps(int from, int to, ResizeFilter filter) {
    const double scale = double(from) / to, stretch = std::max(scale, 1.0),
                 reach = radius_of(filter) * stretch;
    for (int line = 0; line < to; ++line) {
      const double centre = scale * (line + 0.5);
      const int first = std::max(int(centre - reach + 0.5), 0),
                end = std::min(int(centre + reach + 0.5), from);
      runs_.push_back({first, end - first, weights_.size()});
      std::vector<double> exact;
      double sum = 0;
      for (int old = first; old < end; ++old)
        sum += exact.emplace_back(filter_weight(filter, (old - centre + 0.5) * (1 / stretch)));
      for (const double weight : exact)
        weights_.push_back(int32_t(std::lround(weight / sum * (1 << kPlaces))));
    }
  }

  /// Writes `size` bytes of a new line. The old ones lie `stride` apart.
  void mix(int line, const uint8_t* old, size_t stride, size_t size, uint8_t* out) const {
    const Run& run = runs_[line];
    const std::span weights(&weights_[run.weights], run.count);
    old += run.first * stride;
    size_t at = 0;
    for (; at + kBlock <= size; at += kBlock) mix_block(weights, old + at, stride, kBlock, out + at);
    if (at < size) mix_block(weights, old + at, stride, size - at, out + at);
  }

  static constexpr size_t kBlock = 3 * kBandRows;

 private:
  static constexpr int kPlaces = 22;  // binary ones of a weight, which leave a sum of bytes within 32 bits

  struct Run {
    int first, count;
    size_t weights;
  };

  // Inlined, so that a whole block's sums stay in vector registers.
  [[gnu::always_inline]] void mix_block(std::span<const int32_t> weights, const uint8_t* old, size_t stride,
                                        size_t size, uint8_t* __restrict out) const {
    int32_t sums[kBlock];
    for (size_t i = 0; i < size; ++i) sums[i] = 1 << (kPlaces - 1);
    for (size_t tap = 0; tap < weights.size(); ++tap)
      for (size_t i = 0; i < size; ++i) sums[i] += old[tap * stride + i] * weights[tap];
    for (size_t i = 0; i < size; ++i)
      out[i] = uint8_t(std::clamp<int16_t>(int16_t(sums[i] >> kPlaces), 0, 255));
  }

  std::vector<Run> runs_;
  std::vector<int32_t> weights_;
};

// A band is laid column after column, so that its rows fill the vectors.
Pixels with_width(const Pixels& image, int width, ResizeFilter filter) {
  constexpr size_t kColumn = Taps::kBlock;
  const Taps taps(image.width, width, filter);
  Pixels resized(width, image.height);
  for_each_band(image.height, image.area() + resized.area(), [&](int first, int end) {
    const size_t old_width = image.width, new_width = width;
    std::vector<uint8_t> band((old_width + new_width) * kColumn);
    uint8_t* const old = band.data();
    uint8_t* const mixed = old + old_width * kColumn;
    for (size_t y = 0; y < size_t(end - first); ++y) {
      const uint8_t* row = image.row(first + int(y));
      for (size_t x = 0; x < old_width; ++x) std::memcpy(old + x * kColumn + 3 * y, row + 3 * x, 3);
    }
    for (size_t x = 0; x < new_width; ++x) taps.mix(int(x), old, kColumn, kColumn, mixed + x * kColumn);
    for (size_t y = 0; y < size_t(end - first); ++y) {
      uint8_t* row = resized.row(first + int(y));
      for (size_t x = 0; x < new_width; ++x) std::memcpy(row + 3 * x, mixed + x * kColumn + 3 * y, 3);
    }
  });
  return resized;
}

Pixels with_height(const Pixels& image, int height, ResizeFilter filter) {
  const Taps taps(image.height, height, filter);
  Pixels resized(image.width, height);
  for_each_band(height, image.area() + resized.area(), [&](int first, int end) {
    for (int y = first; y < end; ++y)
      taps.mix(y, image.row(0), image.row_bytes(), image.row_bytes(), resized.row(y));
  });
  return resized;
}

}  // namespace

Pixels resize(const Pixels& image, ImageSize size, ResizeFilter filter) {
  if (size.width == image.width) return with_height(image, size.height, filter);
  if (size.height == image.height) return with_width(image, size.width, filter);
  // The order shows in the rounding.
  if (image.height - size.height > 2 * std::max(image.width - size.width, 0))
    return with_width(with_height(image, size.height, filter), size.width, filter);
  return with_height(with_width(image, size.width, filter), size.height, filter);
}

}  // namespace plancha::media

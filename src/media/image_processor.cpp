#include "media/image_processor.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <semaphore>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"
#include "media/image_file.h"

// The sizes are worked out in doubles and in transformers' order, since a last bit can cost a row of patches.
namespace plancha::media {
namespace {

// For processors that enlarge the shortest side, however long the other is.
void check_proportions(ImageSize size) {
  constexpr int kMostRatio = 200;
  const auto [shortest, longest] = std::minmax(size.width, size.height);
  if (longest > kMostRatio * shortest)
    fail(ErrorKind::kInvalidArgument,
         "the image is {} by {} pixels, and this model takes none that is more than {} times as long as wide",
         size.width, size.height, kMostRatio);
}

ImageSize each_side(ImageSize size, auto change) {
  return {int(change(size.width)), int(change(size.height))};
}

// The nearest whole cells, within a range of pixels.
ImageSize qwen_size(ImageSize size, int cell, int least, int most) {
  check_proportions(size);
  const auto area = double(size.area());
  const ImageSize nearest = each_side(size, [&](double side) { return std::nearbyint(side / cell) * cell; });
  if (nearest.area() > most)
    return each_side(size, [&](int side) {
      return std::max(std::floor(side / std::sqrt(area / most) / cell), 1.0) * cell;
    });
  if (nearest.area() < least)
    return each_side(size, [&](int side) { return std::ceil(side * std::sqrt(least / area) / cell) * cell; });
  return nearest;
}

// As many whole cells as fit in `most` pixels. A sliver gets one row of them.
ImageSize gemma4_size(ImageSize size, int cell, int most) {
  const double factor = std::sqrt(most / double(size.area()));
  const ImageSize cells = each_side(size, [&](int side) { return factor * side / cell; });
  const auto [shortest, longest] = std::minmax(size.width, size.height);
  const int length = std::min(longest / shortest, most / cell / cell) * cell;
  if (cells.height == 0) return {length, cell};
  if (cells.width == 0) return {cell, length};
  return {cells.width * cell, cells.height * cell};
}

ImageSize mistral_size(ImageSize size, int cell, int longest) {
  const double ratio = std::max(double(std::max(size.width, size.height)) / longest, 1.0);
  return each_side(size, [&](int side) { return round_up(std::max(int(side / ratio), 1), cell); });
}

// With the longest side at `length`, and the other in proportion and then rounded up to a multiple.
ImageSize with_longest_side(ImageSize size, int length, int multiple) {
  const double ratio = double(size.width) / size.height;
  const bool wide = size.width >= size.height;
  const int other = round_up(std::max(int(wide ? length / ratio : length * ratio), 1), multiple);
  return wide ? ImageSize{length, other} : ImageSize{other, length};
}

ImageSize with_shortest_side(ImageSize size, int length) {
  check_proportions(size);
  const int shortest = std::min(size.width, size.height);
  return each_side(size, [&](int64_t side) { return length * side / shortest; });
}

// A small file can decode to hundreds of megabytes, so few such are in memory at once. Others never wait.
class HugeImageTurn {
 public:
  explicit HugeImageTurn(ImageSize size) : held_(size.area() > kHugePixels) {
    if (held_) turns_.acquire();
  }
  ~HugeImageTurn() {
    if (held_) turns_.release();
  }
  HugeImageTurn(const HugeImageTurn&) = delete;
  HugeImageTurn& operator=(const HugeImageTurn&) = delete;

 private:
  static constexpr int64_t kHugePixels = 1 << 24;
  static inline std::counting_semaphore<> turns_{2};
  bool held_;
};

}  // namespace

std::vector<ImageSize> ImageProcessor::sizes(ImageSize size) const {
  switch (kind_) {
    case Kind::kQwen:
      return {qwen_size(size, cell_, least_, most_)};
    case Kind::kGemma4:
      return {gemma4_size(size, cell_, most_)};
    case Kind::kMistral:
      return {mistral_size(size, cell_, most_)};
    case Kind::kTiles: {
      const ImageSize first = with_longest_side(size, most_, 2);
      const int longest = round_up(std::max(first.width, first.height), side_);
      return {first, splits_ ? with_longest_side(first, longest, side_) : ImageSize{side_, side_}};
    }
    default:
      return {uncropped_.height == 0 ? with_shortest_side(size, uncropped_.width) : uncropped_};
  }
}

ImageTokens ImageProcessor::tokens() const {
  switch (kind_) {
    case Kind::kQwen:
      return {"<|vision_start|><|image_pad|><|vision_end|>", "<|image_pad|>", "<|image_pad|>"};
    case Kind::kGemma3:
      return {"<start_of_image>", "<start_of_image>", "<image_soft_token>"};
    case Kind::kGemma4:
      return {"<|image|>", "<|image|>", "<|image|>"};
    case Kind::kMistral:
      return {"[IMG]", "[IMG]", "[IMG]"};
    default:
      return {"<image>", "<image>", "<image>"};
  }
}

std::vector<ImageRun> ImageProcessor::runs(ImageSize size) const {
  const auto [width, height] = sizes(size).back();
  const auto cells = [&](int columns, int rows) { return (columns / cell_) * (rows / cell_); };
  std::vector<ImageRun> runs;
  switch (kind_) {
    case Kind::kGemma3:
      return {{"\n\n<start_of_image>", cells(side_, side_)}, {"<end_of_image>\n\n"}};
    case Kind::kGemma4:
      return {{"<|image>", cells(width, height)}, {"<image|>"}};
    case Kind::kMistral:
      for (int y = 0; y < height; y += cell_) runs.push_back({y > 0 ? "[IMG_BREAK]" : "", width / cell_});
      runs.push_back({"[IMG_END]"});
      return runs;
    case Kind::kTiles: {
      constexpr std::string_view kBorder = "<fake_token_around_image>";
      for (int row = 1; std::max(width, height) > side_ && row <= height / side_; ++row)
        for (int column = 1; column <= width / side_; ++column)
          runs.push_back(
              {formatted("{}{}<row_{}_col_{}>", row > 1 && column == 1 ? "\n" : "", kBorder, row, column),
               cells(side_, side_)});
      runs.push_back(
          {formatted("{}{}<global-img>", runs.empty() ? "" : "\n\n", kBorder), cells(side_, side_)});
      runs.push_back({std::string(kBorder)});
      return runs;
    }
    default:
      return {{"", cells(width, height)}};
  }
}

PreparedImage ImageProcessor::prepare(const Image& image, ImageSize size) const {
  std::vector<ImageSize> steps = sizes(size);
  steps.insert(steps.begin(), size);
  const HugeImageTurn turn(image_size(image));
  const auto start = std::chrono::steady_clock::now();
  Pixels pixels = decode_image(image);
  const auto decoded = std::chrono::steady_clock::now();
  for (const ImageSize step : steps)
    if (step != pixels.size()) pixels = resize(pixels, step, filter_);

  PreparedImage prepared{.patch = patch_, .levels = levels_};
  if (const ImageSize square{side_, side_}; side_ == 0 || pixels.size() == square) {
    prepared.views.push_back(std::move(pixels));
  } else if (kind_ == Kind::kTiles) {
    for (int top = 0; top < pixels.height; top += side_)
      for (int left = 0; left < pixels.width; left += side_)
        prepared.views.push_back(crop(pixels, left, top, square));
    prepared.views.push_back(resize(pixels, square, filter_));
  } else {
    prepared.views.push_back(crop(pixels, (pixels.width - side_) / 2, (pixels.height - side_) / 2, square));
  }
  constexpr std::chrono::milliseconds kUnit(1);
  log_debug("an image took {} ms to decode and {} ms to resize", (decoded - start) / kUnit,
            (std::chrono::steady_clock::now() - decoded) / kUnit);
  return prepared;
}

}  // namespace plancha::media

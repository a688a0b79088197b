#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace plancha::media {

struct ImageSize {
  int width = 0, height = 0;

  int64_t area() const { return int64_t(width) * height; }
  bool operator==(const ImageSize&) const = default;
};

/// Rows of red, green and blue bytes from the top. They start unwritten, so that the threads that fill a
/// large image also share its page faults.
class Pixels : public ImageSize {
 public:
  Pixels(int columns, int rows)
      : ImageSize{columns, rows}, bytes_(std::make_unique_for_overwrite<uint8_t[]>(area() * 3)) {}

  const ImageSize& size() const { return *this; }
  size_t row_bytes() const { return size_t(width) * 3; }
  uint8_t* row(int y) { return bytes_.get() + y * row_bytes(); }
  const uint8_t* row(int y) const { return bytes_.get() + y * row_bytes(); }

 private:
  std::unique_ptr<uint8_t[]> bytes_;
};

/// Bands of rows, which hold at most this many.
constexpr int kBandRows = 16;
/// Calls `work` with the first and the end row of each band, on several threads if `pixels` pay for them.
void for_each_band(int rows, int64_t pixels, const std::function<void(int first, int end)>& work);

Pixels crop(const Pixels& image, int left, int top, ImageSize size);

/// Whether an EXIF orientation, from 1 to 8, exchanges width and height.
constexpr bool lies_on_side(int orientation) { return orientation > 4; }
Pixels turn_upright(Pixels image, int orientation);

}  // namespace plancha::media

#include "media/pixels.h"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "base/parallel.h"

namespace plancha::media {

void for_each_band(int rows, int64_t pixels, const std::function<void(int, int)>& work) {
  constexpr int64_t kTaskPixels = 1 << 17;
  const int64_t bands = ceil_div(rows, kBandRows),
                tasks = std::clamp<int64_t>(pixels / kTaskPixels, 1, bands);
  parallel_for(tasks, [&](int64_t task) {
    for (int64_t band = bands * task / tasks; band < bands * (task + 1) / tasks; ++band)
      work(int(band * kBandRows), std::min(rows, int((band + 1) * kBandRows)));
  });
}

Pixels crop(const Pixels& image, int left, int top, ImageSize size) {
  Pixels part(size.width, size.height);
  for (int y = 0; y < size.height; ++y)
    std::memcpy(part.row(y), image.row(top + y) + size_t(left) * 3, part.row_bytes());
  return part;
}

Pixels turn_upright(Pixels image, int orientation) {
  if (orientation == 1) return image;
  // Where the upright image's first pixel lies, and the steps to the stored image's other sides.
  const bool from_right = orientation == 2 || orientation == 3 || orientation >= 7,
             from_bottom = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const uint8_t* corner =
      image.row(from_bottom ? image.height - 1 : 0) + (from_right ? image.row_bytes() - 3 : 0);
  ptrdiff_t across = from_right ? -3 : 3, down = ptrdiff_t(image.row_bytes()) * (from_bottom ? -1 : 1);
  ImageSize size = image.size();
  if (lies_on_side(orientation)) {
    std::swap(across, down);
    std::swap(size.width, size.height);
  }
  Pixels upright(size.width, size.height);
  for_each_band(size.height, size.area(), [&](int first, int end) {
    constexpr int kTile = 64;  // columns, whose stored rows stay in the cache for the band
    for (int left = 0; left < size.width; left += kTile) {
      const ptrdiff_t count = std::min(kTile, size.width - left), step = across;
      for (int y = first; y < end; ++y) {
        const uint8_t* from = corner + y * down + left * step;
        uint8_t* to = upright.row(y) + size_t(left) * 3;
        for (ptrdiff_t x = 0; x < count; ++x) std::memcpy(to + 3 * x, from + step * x, 3);
      }
    }
  });
  return upright;
}

}  // namespace plancha::media

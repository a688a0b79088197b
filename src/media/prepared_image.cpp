#include "media/prepared_image.h"

namespace plancha::media {

void PreparedImage::write_patch(int view, int row, int column, float* values) const {
  const size_t side = patch, plane = side * side;
  for (int y = 0; y < patch; ++y, values += side) {
    const uint8_t* bytes = views[view].row(row * patch + y) + column * side * 3;
    for (size_t x = 0; x < side; ++x, bytes += 3) {
      values[x] = levels[0][bytes[0]];
      values[plane + x] = levels[1][bytes[1]];
      values[2 * plane + x] = levels[2][bytes[2]];
    }
  }
}

}  // namespace plancha::media

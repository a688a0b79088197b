#include "media/prepared_image.h"

namespace plancha::media {

void PreparedImage::write_patch(int view, int row, int column, float* values) const {
  for (int channel = 0; channel < 3; ++channel) {
    for (int y = 0; y < patch; ++y) {
      const uint8_t* bytes = views[view].row(row * patch + y) + size_t(column) * patch * 3 + channel;
      for (int x = 0; x < patch; ++x) *values++ = levels[channel][bytes[size_t(x) * 3]];
    }
  }
}

}  // namespace plancha::media

#pragma once

#include "media/pixels.h"

namespace plancha::media {

/// Numbered as `resample` is in a processor's settings.
enum class ResizeFilter { kLanczos = 1, kBilinear = 2, kBicubic = 3 };

/// Equals Pillow 13: an axis at a time, in fixed point, rounding to bytes after each pass.
Pixels resize(const Pixels& image, ImageSize size, ResizeFilter filter);

}  // namespace plancha::media

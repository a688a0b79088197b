#pragma once

#include "base/error.h"
#include "media/prepared_image.h"
#include "plancha/image.h"

namespace plancha::media {

/// Once upright, from the header alone. An image past the limits is refused here.
ImageSize image_size(const Image& image);
/// Upright, over white, and in three channels.
Pixels decode_image(const Image& image);
/// Of the image's bytes, and the size that it is taken for.
Digest digest_of(const Image& image, ImageSize size, std::string_view salt);

/// Does some work on an image, and says in its errors which that was.
auto naming_errors(std::string_view name, auto work) {
  try {
    return work();
  } catch (const Error& error) {
    fail(error.kind(), "{}: {}", name, error.what());
  }
}

}  // namespace plancha::media

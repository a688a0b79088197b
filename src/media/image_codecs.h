#pragma once

#include <string_view>

#include "media/pixels.h"

// The libraries that read image files. Their errors are kInvalidArgument, since images are a caller's input.
namespace plancha::media {

struct ImageHeader {
  ImageSize size;       // as stored
  int orientation = 1;  // EXIF's
};

struct ImageCodec {
  ImageHeader (*read_header)(std::string_view file);
  /// Fills an image of the header's size. What is transparent lies over white.
  void (*decode)(std::string_view file, Pixels& image);
};

/// By the file's first bytes.
ImageCodec codec_of(std::string_view file);

/// From 1 to 8. It is 1 if the EXIF data does not say, or is damaged, as viewers have it.
int exif_orientation(std::string_view exif);

}  // namespace plancha::media

#include "media/image_codecs.h"
#include "media/image_file.h"
#include "support.h"

// An input is EXIF data, a data URL, or an image file.
void plancha::fuzz::test_input(std::string_view input) {
  constexpr int kMostPixels = 1 << 20;  // larger ones are valid, but would pass for findings
  const int orientation = media::exif_orientation(input);
  require(orientation >= 1 && orientation <= 8, "an orientation is one of eight");
  const Image image = input.starts_with("data") ? Image::from_data_url(input) : Image{input};
  const media::ImageSize size = media::image_size(image);
  if (size.area() <= kMostPixels)
    require(media::decode_image(image).size() == size, "an image has the size that its header gave");
}

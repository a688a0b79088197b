#include "media/image_codecs.h"

namespace plancha::media {

// EXIF is a TIFF file: a byte order, 42, and the offset of a count of entries. Each has a tag, a type, a
// count and a value.
int exif_orientation(std::string_view exif) {
  constexpr uint32_t kOrientationTag = 0x112, kShortType = 3, kEntryBytes = 12;
  if (exif.starts_with(std::string_view("Exif\0\0", 6))) exif.remove_prefix(6);
  const bool big_endian = exif.starts_with("MM");
  const auto number = [&](size_t at, size_t size) {
    uint32_t value = 0;
    for (size_t i = 0; i < size && at + size <= exif.size(); ++i)
      value = value << 8 | uint8_t(exif[at + (big_endian ? i : size - 1 - i)]);
    return value;
  };
  if ((!big_endian && !exif.starts_with("II")) || number(2, 2) != 42) return 1;
  const size_t directory = number(4, 4);
  for (size_t entry = 0; entry < number(directory, 2); ++entry) {
    const size_t at = directory + 2 + entry * kEntryBytes;
    if (number(at, 2) != kOrientationTag) continue;
    const uint32_t orientation = number(at + 8, number(at + 2, 2) == kShortType ? 2 : 4);
    return orientation >= 1 && orientation <= 8 ? int(orientation) : 1;
  }
  return 1;
}

}  // namespace plancha::media

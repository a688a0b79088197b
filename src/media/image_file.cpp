#include "media/image_file.h"

#include <openssl/evp.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/os.h"
#include "media/image_codecs.h"

namespace plancha {
namespace {

void check_image_bytes(int64_t bytes, std::string_view name) {
  if (bytes > kMostImageBytes)
    fail(ErrorKind::kInvalidArgument, "{} has {} bytes, and an image may have at most {}", name, bytes,
         kMostImageBytes);
}

bool is_raw(const Image& image) { return image.width != 0 || image.height != 0; }

media::ImageHeader checked_header(const Image& image) {
  if (!is_raw(image)) check_image_bytes(std::ssize(image.bytes), "the file");
  const media::ImageHeader header = is_raw(image) ? media::ImageHeader{{image.width, image.height}}
                                                  : media::codec_of(image.bytes).read_header(image.bytes);
  const auto [width, height] = header.size;
  if (std::min(width, height) < 1 || std::max(width, height) > kMostImageSide ||
      header.size.area() > kMostImagePixels)
    fail(ErrorKind::kInvalidArgument,
         "the image is {} by {} pixels, and may have at most {} in all, and from 1 to {} on a side", width,
         height, kMostImagePixels, kMostImageSide);
  if (is_raw(image) && std::ssize(image.bytes) != 3 * header.size.area())
    fail(ErrorKind::kInvalidArgument, "{} by {} pixels take {} bytes, not {}", width, height,
         3 * header.size.area(), image.bytes.size());
  return header;
}

}  // namespace

Image Image::from_file(const std::string& path) {
  const InputFile file(path);
  check_image_bytes(file.size(), path);
  return from_bytes(file.text());
}

Image Image::from_bytes(std::string file) {
  const auto held = std::make_shared<const std::string>(std::move(file));
  return {.bytes = *held, .owner = held};
}

// Line breaks are allowed, and the padding may be left out.
Image Image::from_base64(std::string_view text) {
  std::string letters(text);
  std::erase_if(letters, [](char c) { return c == '\n' || c == '\r' || c == ' '; });
  const size_t count = letters.find_last_not_of('=') + 1;
  check_image_bytes(int64_t(count / 4 * 3), "the file");
  letters.resize(count);
  const bool is_whole = count % 4 != 1 && !letters.contains('=') && !letters.contains('-');
  letters.append(-count % 4, 'A');
  std::string file(letters.size() / 4 * 3, '\0');
  if (!is_whole || EVP_DecodeBlock(reinterpret_cast<unsigned char*>(file.data()),
                                   reinterpret_cast<const unsigned char*>(letters.data()),
                                   int(letters.size())) != std::ssize(file))
    fail(ErrorKind::kInvalidArgument, "the image is not valid base64");
  file.resize(count * 3 / 4);
  return from_bytes(std::move(file));
}

// The media type is passed over: clients often give the wrong one.
Image Image::from_data_url(std::string_view url) {
  constexpr size_t kLongestHead = 256;
  const std::string head = lower_case(url.substr(0, std::min(url.find(','), kLongestHead)));
  if (!head.starts_with("data:") || !head.ends_with(";base64") || !url.substr(head.size()).starts_with(','))
    fail(ErrorKind::kInvalidArgument,
         "an image's URL must be a data URL, such as data:image/png;base64,...: nothing is fetched, and no "
         "path is read");
  return from_base64(url.substr(head.size() + 1));
}

namespace media {

ImageSize image_size(const Image& image) {
  const auto [size, orientation] = checked_header(image);
  return lies_on_side(orientation) ? ImageSize{size.height, size.width} : size;
}

Pixels decode_image(const Image& image) {
  const auto [size, orientation] = checked_header(image);
  Pixels pixels(size.width, size.height);
  if (is_raw(image)) {
    std::memcpy(pixels.row(0), image.bytes.data(), image.bytes.size());
  } else {
    codec_of(image.bytes).decode(image.bytes, pixels);
  }
  return turn_upright(std::move(pixels), orientation);
}

Digest digest_of(const Image& image, ImageSize size, std::string_view salt) {
  const auto sha256 = [](std::string_view bytes) {
    Digest digest{};
    EVP_Digest(bytes.data(), bytes.size(), digest.data(), nullptr, EVP_sha256(), nullptr);
    return digest;
  };
  return sha256(formatted("{} {}x{} {}x{} {}", join(sha256(image.bytes), "", "{:02x}"), image.width,
                          image.height, size.width, size.height, salt));
}

}  // namespace media
}  // namespace plancha

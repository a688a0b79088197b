#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace plancha {

/// A JPEG, PNG or WebP file's bytes or, if it has a size, rows of red, green and blue bytes from the top.
/// Cheap to copy. It is checked and decoded when a model is given it.
struct Image {
  std::string_view bytes;
  int width = 0, height = 0;
  std::shared_ptr<const void> owner;  // with none, the bytes must outlive the call that takes the image

  static Image from_file(const std::string& path);
  static Image from_bytes(std::string file);
  static Image from_base64(std::string_view text);
  /// Of "data:image/png;base64,..." or the like. Any other URL is refused: nothing is fetched.
  static Image from_data_url(std::string_view url);
};

inline constexpr int64_t kMostImageBytes = 64 << 20;      // of a file
inline constexpr int64_t kMostImagePixels = 128'000'000;  // before resizing
inline constexpr int kMostImageSide = 65'500;
inline constexpr int kMostImages = 256;  // in a conversation

}  // namespace plancha

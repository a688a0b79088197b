#pragma once

#include <cstdint>
#include <string>

namespace plancha {

/// A JPEG, PNG or WebP file's bytes or, if it has a size, rows of red, green and blue bytes from the top.
struct Image {
  std::string bytes;
  int width = 0, height = 0;
};

/// The file's bytes. They are decoded when a model is given them.
Image read_image(const std::string& path);

inline constexpr int64_t kMostImageBytes = 64 << 20;      // of a file
inline constexpr int64_t kMostImagePixels = 128'000'000;  // before resizing
inline constexpr int kMostImages = 256;                   // in a conversation

}  // namespace plancha

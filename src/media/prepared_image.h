#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "media/pixels.h"

namespace plancha::media {

/// A SHA-256.
using Digest = std::array<uint8_t, 32>;

/// An image at the size that a model's tower reads.
struct PreparedImage {
  Digest digest;              // of what it was made from
  std::vector<Pixels> views;  // a pass of the tower each: the image, or its tiles and then all of it
  int patch = 0;              // a patch's side, in pixels
  std::array<std::array<float, 256>, 3> levels;  // what each byte of each channel is to the model

  int patch_rows(int view) const { return views[view].height / patch; }
  int patch_columns(int view) const { return views[view].width / patch; }
  /// Writes 3 * patch * patch values, in a convolution kernel's order: channel, row, column.
  void write_patch(int view, int row, int column, float* values) const;
};

/// An image in a prompt.
struct PlacedImage {
  std::shared_ptr<const PreparedImage> image;
  /// For each row that the tower gives, view after view, the index of the token that it replaces. They
  /// rise, with gaps where a family marks rows or tiles with tokens of its own.
  std::vector<int> places;
};

}  // namespace plancha::media

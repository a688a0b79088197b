#pragma once

#include <optional>
#include <string>

#include "checkpoint/checkpoint.h"
#include "media/prepared_image.h"
#include "media/resize.h"
#include "plancha/image.h"

namespace plancha::media {

/// A folder's settings for images, from processor_config.json or preprocessor_config.json.
std::optional<Config> read_image_processor(const Checkpoint& checkpoint);
/// The same from an mmproj file's metadata.
Config image_processor_of_mmproj(const Config& metadata);

/// How a family spells an image.
struct ImageTokens {
  std::string_view marker;       // what a chat template writes for one
  std::string_view placeholder;  // the token in that which the image's runs replace
  std::string_view row;          // the token that a row of the tower's output replaces
};

/// Text, and then rows of the tower's output.
struct ImageRun {
  std::string text;
  int rows = 0;
};

/// Does to an image what a model's processor does in transformers.
class ImageProcessor {
 public:
  /// `model` is the whole config.json, with its vision_config.
  ImageProcessor(const Config& model, const Config& settings);

  ImageTokens tokens() const;
  /// What stands in a prompt for an image of this size.
  std::vector<ImageRun> runs(ImageSize size) const;
  /// With no digest. `size` is the image's own, or a smaller one that it is to be taken for.
  PreparedImage prepare(const Image& image, ImageSize size) const;

 private:
  enum class Kind { kQwen, kGemma3, kGemma4, kMistral, kTiles, kFixed };

  void read_geometry(const Config& model, const Config& settings);
  /// Those that an image goes through, in order.
  std::vector<ImageSize> sizes(ImageSize size) const;

  Kind kind_;
  ResizeFilter filter_;
  std::array<std::array<float, 256>, 3> levels_;
  int patch_ = 0;
  int cell_ = 0;              // the side in pixels of what makes one row of the output
  int side_ = 0;              // of a tower that reads only squares
  int least_ = 0, most_ = 0;  // pixels in all, or on the longest side for kMistral and kTiles
  bool splits_ = false;       // into tiles
  ImageSize uncropped_;       // for kFixed; with a height of 0, the width is that of the shortest side
};

}  // namespace plancha::media

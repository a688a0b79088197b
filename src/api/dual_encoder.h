#pragma once

#include "api/lazy.h"
#include "api/loading.h"
#include "media/image_processor.h"
#include "plancha/encoders.h"

namespace plancha {

/// What CLIP and SigLIP add to an embedder: the rule by which a text ends, and an encoder of images, which is
/// loaded when the first one comes.
class DualEncoder {
 public:
  DualEncoder(Checkpoint checkpoint, LoadOptions options, const TextModel& texts);

  /// Makes the last token the one at which the model was trained to be read.
  void end_text(Tokens& tokens) const;
  Encoded encode(std::span<const Image> images, const ProgressCallback& progress) const;

 private:
  struct Vision {
    media::ImageProcessor processor;
    std::unique_ptr<LoadedModel> model;
  };
  Vision load_vision() const;

  Checkpoint checkpoint_;
  LoadOptions options_;
  size_t padded_length_ = 0;  // SigLIP's
  int32_t last_token_;        // SigLIP's padding, or CLIP's end
  Lazy<Vision> vision_;
};

}  // namespace plancha

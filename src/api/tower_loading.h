#pragma once

#include "models/network.h"

namespace plancha {

/// What a chat needs to know to prepare images for a model.
struct ImageSettings {
  /// Gives a network its tower. A model whose tower cannot be read still serves for text, unless the options
  /// name its file.
  void load_tower(models::Network& network, const Checkpoint& checkpoint, const LoadOptions& options);

  Config vision_config;                   // the whole model's config.json, or its equal for an mmproj file
  std::optional<Config> image_processor;  // as in preprocessor_config.json; empty if it reads no images
  std::string no_images;                  // why not
};

}  // namespace plancha

#pragma once

#include "api/tower_loading.h"
#include "engine/engine.h"
#include "plancha/model.h"

namespace plancha {

/// What the handles to one model share.
struct LoadedModel : ImageSettings {
  LoadedModel(const Checkpoint& checkpoint, const models::BuildOptions& build, const LoadOptions& options);

  ModelInfo info;
  Config generation;  // the defaults
  std::unique_ptr<engine::Engine> engine;
};

void override_config(Checkpoint& checkpoint, const LoadOptions& options);

/// Throws for what is wrong whatever the model.
void check_options(LoadOptions options);

/// Checks the options first, so that a mistake in them costs no download.
Checkpoint open_model(const std::string& model, const LoadOptions& options,
                      const std::filesystem::path& outline = {});

/// As inspect(), but from the files alone, which it downloads: it opens no device.
ModelInfo describe_model(const std::string& model, const LoadOptions& options);

struct TextModel {
  Model model;
  std::shared_ptr<const text::Tokenizer> tokenizer;
};

/// Reads the tokenizer while the weights load.
TextModel load_with_tokenizer(const Checkpoint& checkpoint, const models::BuildOptions& build,
                              const LoadOptions& options);

/// For waits: reports the same progress at each call.
inline std::function<void()> ticker(const ProgressCallback& progress, const Progress& state) {
  return [&] {
    if (progress) progress(state);
  };
}

}  // namespace plancha

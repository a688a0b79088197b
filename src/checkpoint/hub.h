#pragma once

#include "checkpoint/checkpoint.h"

namespace plancha {

struct Location {
  std::filesystem::path path;
  std::function<void(std::string_view)> confirm_absent;  // see Checkpoint
  std::filesystem::path projector;                       // likewise
};

/// The folder or GGUF file that `model` names: itself if it is on the disk, else in the Hugging Face cache,
/// where what is missing is downloaded first. A cached model is used if the Hub does not answer promptly.
Location locate_model(const std::string& model, const OpenOptions& options);

}  // namespace plancha

#pragma once

#include "checkpoint/checkpoint.h"

namespace plancha {

/// The folder or GGUF file that `model` names: itself if it is on the disk, else in the Hugging Face cache,
/// where what is missing is downloaded first. A cached model is used if the Hub does not answer promptly.
std::filesystem::path locate_model(const std::string& model, const OpenOptions& options);

}  // namespace plancha

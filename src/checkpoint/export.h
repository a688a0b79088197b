#pragma once

#include "checkpoint/checkpoint.h"

namespace plancha {

/// The checkpoint's tensors, less the copies of its embedding table that a tied head or T5's stacks leave.
Tensors without_tied_copies(const Checkpoint& checkpoint);

/// A float format as PyTorch and numpy name it, such as "float16".
std::string_view dtype_name(Format format);

struct FolderOptions {
  std::optional<Format> format;  // a float format; by default as stored, and F32 for what is quantised
  bool tokenizer = true;
  FileProgress progress;
};

/// Writes model.safetensors, config.json, grilly_config.json and the side files. Nothing is put in place
/// until all is written, and no other file in the folder is touched.
void export_folder(const Checkpoint& checkpoint, const std::filesystem::path& folder,
                   const FolderOptions& options);

}  // namespace plancha

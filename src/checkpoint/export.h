#pragma once

#include "checkpoint/checkpoint.h"

namespace plancha {

/// The checkpoint's tensors, less the copies of its embedding table that a tied head or T5's stacks leave.
Tensors without_tied_copies(const Checkpoint& checkpoint);

/// A float format as PyTorch and numpy name it, such as "float16".
std::string_view dtype_name(Format format);

/// Whether `stored` is what an export of `source` gives, in whatever formats.
bool same_weights(const Tensors& stored, const Tensors& source);
/// Says that `output` holds `what`, and how to replace it.
[[noreturn]] void refuse_to_replace(const std::filesystem::path& output, std::string_view what);

struct FolderOptions {
  std::optional<Format> format;  // a float format; by default as stored, and F32 for what is quantised
  bool tokenizer = true;
  FileProgress progress;
  bool overwrite = false;
};

/// Writes model.safetensors, config.json, grilly_config.json and the side files. Nothing is put in place
/// until all is written. Another model in the folder is refused, or with `overwrite` removed.
void export_folder(const Checkpoint& checkpoint, const std::filesystem::path& folder,
                   const FolderOptions& options);

}  // namespace plancha

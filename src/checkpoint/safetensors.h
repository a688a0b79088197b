#pragma once

#include "checkpoint/storage.h"

namespace plancha {

/// The float tensors of one file, and with `integers` those that quantised weights are made of. Other index
/// and mask buffers, and empty tensors, are left out.
Tensors read_safetensors(const std::filesystem::path& path, bool integers = false);

/// The tensors are in float formats. The file appears whole or not at all.
void write_safetensors(const std::filesystem::path& path, const Tensors& tensors,
                       const FileProgress& progress = {});

}  // namespace plancha

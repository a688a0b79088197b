#pragma once

#include "checkpoint/config.h"
#include "checkpoint/storage.h"

// The GGUF container, versions 2 and 3. The families in src/models give its names their meaning.
namespace plancha {

struct GgufFile {
  Config metadata;  // a flat object; arrays of bytes are JSON binary values
  Tensors tensors;  // shapes have the fastest dimension last, as everywhere here
};

/// The files of the split that `path` is a part of, as its name tells, or else itself alone.
std::vector<std::string> gguf_parts(const std::string& path);

/// Given any part of a split, reads them all.
GgufFile read_gguf(const std::filesystem::path& path);

/// Of a file that will have `size` bytes, but so far has only its first. Empty if its header is not whole
/// yet.
std::optional<GgufFile> read_gguf_start(const std::filesystem::path& path, int64_t size);

/// All that precedes the data. Whole numbers are UINT32, and in arrays INT32; other numbers are FLOAT32.
std::string gguf_header(const GgufFile& content);

void write_gguf(const std::filesystem::path& path, const GgufFile& content,
                const FileProgress& progress = {});

}  // namespace plancha

#pragma once

#include <filesystem>
#include <functional>

#include "checkpoint/tensor.h"

// What safetensors and GGUF files share: a header, then tensors' bytes.
namespace plancha {

class AtomicFile;
class InputFile;

/// Called on the caller's thread as a file's bytes arrive or are written. It may throw to stop the work.
using FileProgress = std::function<void(std::string_view file, int64_t done, int64_t total)>;

constexpr int64_t kMaxHeaderBytes = 128 << 20;
constexpr size_t kMaxRank = 8;

/// Refuses the pointer that a clone without Git LFS leaves in place of a large file.
std::shared_ptr<const InputFile> open_model_file(const std::filesystem::path& path);

/// A header's word on a tensor, not yet checked. `tensor` has no source.
struct StoredTensor {
  Tensor tensor;
  int64_t offset = 0;  // from the start of the data
};

/// Checks that each tensor is whole, within bytes [start, end) of the file and clear of the others, and
/// points it at them.
Tensors locate_tensors(const std::shared_ptr<const InputFile>& file, int64_t start, int64_t end,
                       std::vector<StoredTensor> stored);

/// The rows of a tensor that lies in a file, from this one on. Null for any other source.
std::shared_ptr<const RowSource> file_rows_from(const RowSource* source, int64_t first);

/// Of a tensor as locate_tensors gave it.
int64_t offset_in_file(const Tensor& tensor);

/// Writes tensors in order, each padded to `alignment`. Views are worked out in parallel, a piece at a time.
void write_tensors(AtomicFile& file, std::string_view file_name, std::span<const Tensor> tensors,
                   int64_t alignment, const FileProgress& progress);

}  // namespace plancha

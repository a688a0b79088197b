#include "checkpoint/storage.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/os.h"
#include "base/parallel.h"

namespace plancha {
namespace {

class FileRows : public RowSource {
 public:
  FileRows(std::shared_ptr<const InputFile> file, int64_t offset, int64_t row_bytes)
      : file_(std::move(file)), offset_(offset), row_bytes_(row_bytes) {}
  const std::byte* read(int64_t first, int64_t count, std::vector<std::byte>& scratch) const override {
    scratch.resize(count * row_bytes_);
    file_->read(offset_ + first * row_bytes_, scratch);
    return scratch.data();
  }
  void read_columns(int64_t rows, int64_t start, std::span<std::byte> to) const override {
    file_->read(offset_ + start, to, rows, row_bytes_);
  }
  auto from(int64_t row) const {
    return std::make_shared<FileRows>(file_, offset_ + row * row_bytes_, row_bytes_);
  }
  int64_t offset() const { return offset_; }

 private:
  std::shared_ptr<const InputFile> file_;
  int64_t offset_, row_bytes_;
};

void check_shape(const Tensor& tensor, std::string_view file_name) {
  constexpr int64_t kMaxWeights = int64_t(1) << 48;
  int64_t weights = 1;
  for (const int64_t length : tensor.shape) {
    weights = checked_product(weights, length).value_or(0);
    if (length <= 0 || weights == 0 || weights > kMaxWeights || tensor.shape.size() > kMaxRank)
      fail(ErrorKind::kBadFile, "{}: tensor {} has an impossible shape", file_name, tensor.name);
  }
  if (tensor.columns() % info(tensor.format).file_block_weights != 0)
    fail(ErrorKind::kBadFile, "{}: tensor {} has rows of {}, which are not whole {} blocks", file_name,
         tensor.name, tensor.columns(), info(tensor.format).name);
}

}  // namespace

std::shared_ptr<const InputFile> open_model_file(const std::filesystem::path& path) {
  auto file = std::make_shared<const InputFile>(path);
  if (file->text(0, 64).starts_with("version https://git-lfs"))
    fail(ErrorKind::kBadFile, "{} is a Git LFS pointer, not the file itself: run 'git lfs pull'",
         path.string());
  return file;
}

Tensors locate_tensors(const std::shared_ptr<const InputFile>& file, int64_t start, int64_t end,
                       std::vector<StoredTensor> stored) {
  std::ranges::sort(stored, {}, &StoredTensor::offset);
  const std::string file_name = file->path().string();
  Tensors tensors;
  int64_t used = 0;
  for (auto& [tensor, offset] : stored) {
    check_shape(tensor, file_name);
    if (offset < 0 || offset > end - start - tensor.bytes())
      fail(ErrorKind::kBadFile, "{} is cut short: tensor {} lies past its end", file_name, tensor.name);
    if (offset < used) fail(ErrorKind::kBadFile, "{}: tensor {} overlaps another", file_name, tensor.name);
    used = offset + tensor.bytes();
    tensor.source = std::make_shared<FileRows>(file, start + offset, tensor.row_bytes());
    if (!tensors.emplace(tensor.name, tensor).second)
      fail(ErrorKind::kBadFile, "{}: tensor {} appears twice", file_name, tensor.name);
  }
  return tensors;
}

std::shared_ptr<const RowSource> file_rows_from(const RowSource* source, int64_t first) {
  const auto* rows = dynamic_cast<const FileRows*>(source);
  return rows ? rows->from(first) : nullptr;
}

int64_t offset_in_file(const Tensor& tensor) {
  return dynamic_cast<const FileRows&>(*tensor.source).offset();
}

void write_tensors(AtomicFile& file, std::string_view file_name, std::span<const Tensor> tensors,
                   int64_t alignment, const FileProgress& progress) {
  constexpr int64_t kPieceWeights = 1 << 19;
  int64_t done = 0, total = 0;
  for (const Tensor& tensor : tensors) total += tensor.bytes();
  std::vector<std::vector<std::byte>> scratch(usable_cores());
  std::vector<std::span<const std::byte>> pieces(scratch.size());
  for (const Tensor& tensor : tensors) {
    if (tensor.bytes() == 0) continue;
    const int64_t step = ceil_div(kPieceWeights, tensor.columns());
    for (int64_t first = 0; first < tensor.rows();) {
      const int64_t rows = std::min(step * std::ssize(pieces), tensor.rows() - first);
      parallel_for(ceil_div(rows, step), [&](int64_t i) {
        const int64_t count = std::min(step, rows - i * step);
        pieces[i] = {tensor.source->read(first + i * step, count, scratch[i]),
                     size_t(count * tensor.row_bytes())};
      });
      for (int64_t i = 0; i < ceil_div(rows, step); ++i) file.write(pieces[i]);
      first += rows;
      done += rows * tensor.row_bytes();
      if (progress) progress(file_name, done, total);
    }
    file.write(std::string(round_up(tensor.bytes(), alignment) - tensor.bytes(), '\0'));
  }
}

}  // namespace plancha

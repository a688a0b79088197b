#include "api/arrays.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "checkpoint/export.h"

namespace plancha {
namespace {

class BorrowedRows : public RowSource {
 public:
  BorrowedRows(const std::byte* data, int64_t row_bytes) : data_(data), row_bytes_(row_bytes) {}
  const std::byte* read(int64_t first, int64_t /*count*/,
                        std::vector<std::byte>& /*scratch*/) const override {
    return data_ + first * row_bytes_;
  }

 private:
  const std::byte* data_;
  int64_t row_bytes_;
};

}  // namespace

Format parse_float_format(std::string_view dtype) {
  for (const Format format : {Format::kF32, Format::kF16, Format::kBF16})
    if (dtype == dtype_name(format)) return format;
  fail(ErrorKind::kInvalidArgument, "unknown dtype '{}': use float32, float16 or bfloat16", dtype);
}

Tensors borrow_arrays(std::span<const Array> arrays) {
  Tensors tensors;
  for (const Array& array : arrays) {
    Tensor tensor{array.name, parse_float_format(array.dtype), array.shape};
    int64_t bytes = stored_bytes(tensor.format, 1);
    for (const int64_t length : array.shape)
      bytes = length > 0 ? checked_product(bytes, length).value_or(0) : 0;
    if (bytes == 0 || bytes != std::ssize(array.data))
      fail(ErrorKind::kInvalidArgument, "weight {} is empty, or its shape does not fit its {} bytes",
           array.name, array.data.size());
    tensor.source = std::make_shared<BorrowedRows>(array.data.data(), tensor.row_bytes());
    if (!tensors.emplace(array.name, tensor).second)
      fail(ErrorKind::kInvalidArgument, "weight {} is given twice", array.name);
  }
  return tensors;
}

FileProgress file_progress(const ProgressCallback& progress) {
  if (!progress) return {};
  return [progress](std::string_view file, int64_t done, int64_t total) {
    progress({std::string(file), done, total});
  };
}

}  // namespace plancha

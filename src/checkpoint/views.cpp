#include "checkpoint/views.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/error.h"

namespace plancha {
namespace {

class Slice : public RowSource {
 public:
  Slice(Tensor whole, int64_t offset) : whole_(std::move(whole)), offset_(offset) {}
  const std::byte* read(int64_t first, int64_t count, std::vector<std::byte>& scratch) const override {
    return whole_.source->read(offset_ + first, count, scratch);
  }

 private:
  Tensor whole_;
  int64_t offset_;
};

class Reordered : public RowSource {
 public:
  Reordered(Tensor original, std::function<int64_t(int64_t)> source_row)
      : original_(std::move(original)), source_row_(std::move(source_row)) {}
  const std::byte* read(int64_t first, int64_t count, std::vector<std::byte>& scratch) const override {
    int64_t low = original_.rows(), high = 0;
    for (int64_t row = first; row < first + count; ++row) {
      low = std::min(low, source_row_(row));
      high = std::max(high, source_row_(row) + 1);
    }
    const int64_t bytes = original_.row_bytes();
    std::vector<std::byte> rows;
    const std::byte* from = original_.source->read(low, high - low, rows);
    scratch.resize(count * bytes);
    for (int64_t i = 0; i < count; ++i)
      std::copy_n(from + (source_row_(first + i) - low) * bytes, bytes, &scratch[i * bytes]);
    return scratch.data();
  }

 private:
  Tensor original_;
  std::function<int64_t(int64_t)> source_row_;
};

class Transposed : public RowSource {
 public:
  explicit Transposed(Tensor original) : original_(std::move(original)) {}
  const Tensor& original() const { return original_; }

  const std::byte* read(int64_t first, int64_t count, std::vector<std::byte>& scratch) const override {
    const int64_t length = original_.rows(), block = info(original_.format).file_block_weights;
    const int64_t lead = first % block, span = (lead + count + block - 1) / block * block;
    const bool quantised = info(original_.format).quantised();
    const int64_t bytes = stored_bytes(format(), 1);
    std::vector<std::byte> columns(length * stored_bytes(original_.format, span));
    original_.source->read_columns(length, stored_bytes(original_.format, first - lead), columns);
    std::vector<float> floats(quantised ? length * span : 0);
    dequantise(original_.format, columns.data(), floats);
    const std::byte* from =
        quantised ? std::as_bytes(std::span(floats).subspan(lead)).data() : columns.data();
    scratch.resize(count * length * bytes);
    (bytes == 2 ? flip<2> : flip<4>)(from, span, length, count, scratch.data());
    return scratch.data();
  }
  Format format() const { return info(original_.format).quantised() ? Format::kF32 : original_.format; }

 private:
  // [rows][stride] to [columns][rows], a few rows at a time so that they stay in the cache.
  template <int kBytes>
  static void flip(const std::byte* from, int64_t stride, int64_t rows, int64_t columns, std::byte* to) {
    constexpr int64_t kBand = 64 / kBytes;
    for (int64_t band = 0; band < rows; band += kBand)
      for (int64_t column = 0; column < columns; ++column)
        for (int64_t row = band, end = std::min(band + kBand, rows); row < end; ++row)
          std::memcpy(to + (column * rows + row) * kBytes, from + (row * stride + column) * kBytes, kBytes);
  }

  Tensor original_;
};

class Converted : public RowSource {
 public:
  Converted(Tensor original, Format format) : original_(std::move(original)), format_(format) {}
  const std::byte* read(int64_t first, int64_t count, std::vector<std::byte>& scratch) const override {
    std::vector<std::byte> rows;
    const std::byte* from = original_.source->read(first, count, rows);
    std::vector<float> floats(original_.columns());
    const int64_t bytes = stored_bytes(format_, original_.columns());
    scratch.resize(count * bytes);
    if (info(original_.format).widened == format_) {
      if (!widen(original_.format, from, count * original_.columns(), scratch.data()))
        fail(ErrorKind::kUnsupported,
             "tensor {} has a scale beyond float16's range: export the model in bfloat16", original_.name);
      return scratch.data();
    }
    for (int64_t i = 0; i < count; ++i) {
      dequantise(original_.format, from + i * original_.row_bytes(), floats);
      if (!quantise(format_, floats, scratch.data() + i * bytes)) refuse(floats);
    }
    return scratch.data();
  }

 private:
  [[noreturn]] void refuse(std::span<const float> row) const {
    const float worst =
        std::ranges::max(row, {}, [](float value) { return std::isnan(value) ? INFINITY : std::abs(value); });
    fail(ErrorKind::kInvalidArgument, "tensor {} has a weight of {:g}, which {} cannot hold", original_.name,
         worst, info(format_).name);
  }

  Tensor original_;
  Format format_;
};

}  // namespace

Tensor slice_rows(const Tensor& tensor, int64_t first, int64_t count) {
  const size_t rank = tensor.shape.size();
  if (rank < 1 || rank > 2 || first < 0 || count < 0 || count > tensor.shape[0] - first)
    fail(ErrorKind::kBadFile, "tensor {} has no {} rows from row {}", tensor.name, count, first);
  if (rank == 1) {
    const std::vector<float> values = tensor.to_floats();
    return make_tensor(tensor.name, {count}, std::span(values).subspan(first, count));
  }
  return {tensor.name, tensor.format, {count, tensor.columns()}, std::make_shared<Slice>(tensor, first)};
}

Tensor reorder_rows(const Tensor& tensor, std::function<int64_t(int64_t)> source_row) {
  return {tensor.name, tensor.format, tensor.shape,
          std::make_shared<Reordered>(tensor, std::move(source_row))};
}

Tensor transpose(const Tensor& tensor) {
  if (tensor.shape.size() != 2) fail(ErrorKind::kBadFile, "tensor {} is not a matrix", tensor.name);
  if (const auto* view = dynamic_cast<const Transposed*>(tensor.source.get())) {
    Tensor original = view->original();
    original.name = tensor.name;
    return original;
  }
  const auto view = std::make_shared<Transposed>(tensor);
  return {tensor.name, view->format(), {tensor.shape[1], tensor.shape[0]}, view};
}

Tensor convert(const Tensor& tensor, Format format) {
  if (format == tensor.format) return tensor;
  if (tensor.columns() % info(format).file_block_weights != 0)
    fail(ErrorKind::kInvalidArgument, "tensor {} has rows of {}, which {} cannot store", tensor.name,
         tensor.columns(), info(format).name);
  return {tensor.name, format, tensor.shape, std::make_shared<Converted>(tensor, format)};
}

}  // namespace plancha

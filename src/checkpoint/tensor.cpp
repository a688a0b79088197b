#include "checkpoint/tensor.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "base/arithmetic.h"
#include "base/parallel.h"

namespace plancha {
namespace {

class OwnedRows : public RowSource {
 public:
  OwnedRows(std::vector<std::byte> data, int64_t row_bytes) : data_(std::move(data)), row_bytes_(row_bytes) {}
  const std::byte* read(int64_t first, int64_t /*count*/,
                        std::vector<std::byte>& /*scratch*/) const override {
    return data_.data() + first * row_bytes_;
  }

 private:
  std::vector<std::byte> data_;
  int64_t row_bytes_;
};

}  // namespace

void RowSource::read_columns(int64_t rows, int64_t start, std::span<std::byte> to) const {
  const int64_t length = std::ssize(to) / rows;
  std::vector<std::byte> scratch;
  for (int64_t row = 0; row < rows; ++row)
    std::copy_n(read(row, 1, scratch) + start, length, to.data() + row * length);
}

int64_t Tensor::rows() const {
  int64_t product = 1;
  for (size_t i = 0; i + 1 < shape.size(); ++i) product *= shape[i];
  return product;
}

std::vector<float> Tensor::to_floats() const {
  std::vector<float> values(rows() * columns());
  std::vector<std::byte> scratch;
  dequantise(format, source->read(0, rows(), scratch), values);
  return values;
}

bool same_bytes(const Tensor& a, const Tensor& b) {
  if (a.format != b.format || a.shape != b.shape) return false;
  const int64_t step = ceil_div<int64_t>(1 << 19, std::max<int64_t>(a.columns(), 1));
  std::atomic<bool> same = true;
  parallel_for(ceil_div(a.rows(), step), [&](int64_t i) {
    const int64_t first = i * step, count = std::min(step, a.rows() - first);
    std::vector<std::byte> scratch_a, scratch_b;
    if (same && std::memcmp(a.source->read(first, count, scratch_a), b.source->read(first, count, scratch_b),
                            count * a.row_bytes()) != 0)
      same = false;
  });
  return same;
}

Tensor make_tensor(std::string name, Format format, std::vector<int64_t> shape, std::vector<std::byte> data) {
  Tensor tensor{std::move(name), format, std::move(shape)};
  tensor.source = std::make_shared<OwnedRows>(std::move(data), tensor.row_bytes());
  return tensor;
}

Tensor make_tensor(std::string name, std::vector<int64_t> shape, std::span<const float> values) {
  const auto bytes = std::as_bytes(values);
  return make_tensor(std::move(name), Format::kF32, std::move(shape), {bytes.begin(), bytes.end()});
}

}  // namespace plancha

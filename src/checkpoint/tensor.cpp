#include "checkpoint/tensor.h"

#include <algorithm>
#include <cstring>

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
  constexpr int64_t kRows = 1024;
  std::vector<std::byte> scratch_a, scratch_b;
  for (int64_t first = 0; first < a.rows(); first += kRows) {
    const int64_t count = std::min(kRows, a.rows() - first);
    const bool same = std::memcmp(a.source->read(first, count, scratch_a),
                                  b.source->read(first, count, scratch_b), count * a.row_bytes()) == 0;
    b.source->evict(first, count);
    if (!same) return false;
  }
  return true;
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

#include "checkpoint/bit_fields.h"

#include <cstring>

namespace plancha {
namespace {

class FieldsAcross : public RowSource {
 public:
  FieldsAcross(Tensor words, int bits, int64_t count)
      : words_(std::move(words)), bits_(bits), count_(count) {}
  const std::byte* read(int64_t first, int64_t count, std::vector<std::byte>& scratch) const override {
    std::vector<std::byte> rows;
    const std::byte* from = words_.source->read(first, count, rows);
    scratch.resize(count * count_);
    for (int64_t row = 0; row < count; ++row, from += words_.row_bytes())
      bits_ == 4 ? split(from, 4, count_, &scratch[row * count_])
                 : split(from, bits_, count_, &scratch[row * count_]);
    return scratch.data();
  }

 private:
  // Eight fields fill `bits` bytes.
  [[gnu::always_inline]] static void split(const std::byte* from, int bits, int64_t count, std::byte* to) {
    const auto spread = [&](int64_t first, int fields) {
      uint64_t packed = 0;
      std::memcpy(&packed, from + first / 8 * bits, (fields * bits + 7) / 8);
      for (int i = 0; i < fields; ++i) to[first + i] = std::byte(packed >> i * bits & ((1 << bits) - 1));
    };
    for (int64_t first = 0; first + 8 <= count; first += 8) spread(first, 8);
    spread(count / 8 * 8, int(count % 8));
  }

  Tensor words_;
  int bits_;
  int64_t count_;
};

class FieldsDown : public RowSource {
 public:
  FieldsDown(Tensor words, int bits, bool interleaved)
      : words_(std::move(words)), bits_(bits), interleaved_(interleaved) {}
  const std::byte* read(int64_t first, int64_t count, std::vector<std::byte>& scratch) const override {
    const int64_t columns = words_.columns(), top = first * bits_ / 32;
    const int64_t end = ((first + count) * bits_ + 31) / 32;
    std::vector<std::byte> rows;
    std::vector<uint32_t> words((end - top + 1) * columns);  // a field may run on into the next row
    std::memcpy(words.data(), words_.source->read(top, end - top, rows), (end - top) * columns * 4);
    scratch.resize(count * columns);
    for (int64_t row = first; row < first + count; ++row) {
      const int64_t bit = (interleaved_ ? row / 8 * 8 + row % 2 * 4 + row % 8 / 2 : row) * bits_;
      const uint32_t *low = &words[(bit / 32 - top) * columns], *high = low + columns;
      const uint32_t shift = bit % 32, mask = (1 << bits_) - 1;
      std::byte* to = &scratch[(row - first) * columns];
      for (int64_t i = 0; i < columns; ++i)
        to[i] = std::byte((low[i] >> shift | high[i] << 1 << (31 - shift)) & mask);
    }
    return scratch.data();
  }

 private:
  Tensor words_;
  int bits_;
  bool interleaved_;
};

}  // namespace

Tensor fields_across(const Tensor& words, int bits, int64_t count) {
  return {words.name, Format::kU8, {words.rows(), count}, std::make_shared<FieldsAcross>(words, bits, count)};
}

Tensor fields_down(const Tensor& words, int bits, int64_t count, bool interleaved) {
  return {words.name,
          Format::kU8,
          {count, words.columns()},
          std::make_shared<FieldsDown>(words, bits, interleaved)};
}

}  // namespace plancha

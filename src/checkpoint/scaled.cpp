#include "checkpoint/scaled.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/half.h"
#include "checkpoint/stacks.h"
#include "checkpoint/views.h"

namespace plancha {
namespace {

using enum Format;

std::vector<uint8_t> bytes_of(const Tensor& tensor, int64_t first, int64_t count) {
  std::vector<std::byte> scratch;
  const auto* data = reinterpret_cast<const uint8_t*>(tensor.source->read(first, count, scratch));
  return {data, data + count * tensor.row_bytes()};
}

[[noreturn]] void refuse_number(const Tensor& tensor) {
  fail(ErrorKind::kBadFile, "tensor {} holds a number that is not finite", tensor.name);
}

// Some rows of the scales and zero points.
struct Groups {
  std::vector<uint8_t> stored;
  std::vector<float> scales;
  std::vector<uint8_t> zeros;

  Groups(const ScaledMatrix& matrix, int64_t first, int64_t count)
      : stored(bytes_of(matrix.scales, first, count)), scales(count * matrix.scales.columns()) {
    dequantise(matrix.scales.format, std::as_bytes(std::span(stored)).data(), scales);
    const bool powers = matrix.scales.format == kU8;
    for (float& scale : scales) scale = (powers ? std::ldexp(1.0F, int(scale) - 127) : scale) * matrix.factor;
    if (std::ranges::count_if(scales, [](float it) { return !std::isfinite(it); }) > 0)
      refuse_number(matrix.scales);
    zeros = matrix.zeros ? bytes_of(*matrix.zeros, first, count) : std::vector<uint8_t>(scales.size());
    for (uint8_t& zero : zeros) zero = (zero + matrix.zero) & ((1 << matrix.bits) - 1);
  }
};

Format smallest_format(const ScaledMatrix& matrix) {
  const int64_t columns = matrix.codes.columns(), group = matrix.group_columns;
  const auto whole = [&](int weights) {
    return matrix.group_of.empty() && std::gcd(columns, group) % weights == 0;
  };
  if (matrix.kind == ScaledMatrix::kFloat8) return whole(128) ? kFP8 : kF32;
  if (matrix.kind == ScaledMatrix::kFloat4) {
    if (matrix.scales.format == kU8) return whole(32) && matrix.factor == 1 ? kMXFP4 : kF32;
    return whole(16) && matrix.scales.format == kF8_E4M3 && columns % 256 == 0 ? kFP4 : kF32;
  }
  if (!whole(32)) return kF32;
  const Groups all(matrix, 0, matrix.scales.rows());
  if (std::ranges::count_if(all.scales, [](float it) { return f16_to_float(float_to_f16(it)) != it; }) > 0)
    return kF32;
  const auto zeros = std::ranges::minmax(all.zeros);
  const auto holds = [&](Format format) {
    return zeros.max <= info(format).zero && (1 << matrix.bits) - zeros.min <= info(format).zero;
  };
  if (holds(kQ4_0)) return kQ4_0;
  if (matrix.bits == 4 && whole(128)) return kINT4;
  return holds(kQ5_0) ? kQ5_0 : holds(kQ8_0) ? kQ8_0 : kF32;
}

class ScaledRows : public RowSource {
 public:
  const ScaledMatrix& matrix() const { return matrix_; }

  ScaledRows(ScaledMatrix matrix, Format format) : matrix_(std::move(matrix)), format_(format) {
    std::array<uint8_t, 256> codes;
    std::iota(codes.begin(), codes.end(), 0);
    dequantise(matrix_.kind == ScaledMatrix::kFloat8 ? kF8_E4M3 : kU8, std::as_bytes(std::span(codes)).data(),
               levels_);
    for (int code = 0; code < 16 && matrix_.kind == ScaledMatrix::kFloat4; ++code)
      levels_[code] = float((*info(kFP4).codebook)[code]) / 2;
    if (format == kF32)
      for (int64_t i = std::ssize(matrix_.group_of); i < matrix_.codes.columns(); ++i)
        matrix_.group_of.push_back(i / matrix_.group_columns);
  }

  const std::byte* read(int64_t first, int64_t count, std::vector<std::byte>& scratch) const override {
    const int64_t columns = matrix_.codes.columns(), row_bytes = stored_bytes(format_, columns);
    const int64_t top = first / matrix_.block_rows;
    const Groups groups(matrix_, top, (first + count - 1) / matrix_.block_rows + 1 - top);
    std::vector<uint8_t> codes = bytes_of(matrix_.codes, first, count);
    if (matrix_.codes.format == kI8)
      for (uint8_t& code : codes) code ^= 128;
    if (matrix_.kind == ScaledMatrix::kFloat8 &&
        std::ranges::count_if(codes, [](uint8_t code) { return (code & 127) == 127; }) > 0)
      refuse_number(matrix_.codes);
    scratch.resize(count * row_bytes);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t start = ((first + i) / matrix_.block_rows - top) * matrix_.scales.columns();
      (this->*(format_ == kF32 ? &ScaledRows::write_floats : &ScaledRows::write_blocks))(
          std::span(codes).subspan(i * columns, columns), groups, start, &scratch[i * row_bytes]);
    }
    return scratch.data();
  }

 private:
  // Each writes one row, whose groups begin at `start`.
  void write_floats(std::span<const uint8_t> codes, const Groups& groups, int64_t start,
                    std::byte* to) const {
    std::vector<float> weights(codes.size());
    for (size_t i = 0; i < codes.size(); ++i) {
      const int64_t group = start + matrix_.group_of[i];
      weights[i] = (levels_[codes[i]] - float(groups.zeros[group])) * groups.scales[group];
    }
    std::ranges::copy(std::as_bytes(std::span(weights)), to);
  }

  void write_blocks(std::span<const uint8_t> codes, const Groups& groups, int64_t start,
                    std::byte* to) const {
    std::vector<Block> blocks(codes.size() / kBlockWeights);
    const int zero = info(format_).zero;
    for (int64_t b = 0; b < std::ssize(blocks); ++b) {
      Block& block = blocks[b];
      const auto group = [&](int half) {
        return start + (b * kBlockWeights + 16 * half) / matrix_.group_columns;
      };
      const int64_t at = group(0);
      std::copy_n(&codes[b * kBlockWeights], kBlockWeights, block.codes.begin());
      if (format_ == kFP8) {
        block.float_scale = groups.scales[at];
      } else if (format_ == kFP4) {
        block.float_scale = matrix_.factor / 2;
        block.sub_scale = {int8_t(groups.stored[at]), int8_t(groups.stored[group(1)])};
      } else if (format_ == kMXFP4) {
        block.scale = groups.stored[at];
      } else {
        block.scale = float_to_f16(groups.scales[at]);
        block.offset = float_to_f16(-float(groups.zeros[at]));
        const int shift = format_ == kINT4 ? 0 : zero - groups.zeros[at];
        for (uint8_t& code : block.codes) code += shift;
      }
    }
    pack(format_, blocks, to);
  }

  ScaledMatrix matrix_;
  Format format_;
  std::array<float, 256> levels_;
};

// Of a matrix of bytes.
class GatheredColumns : public RowSource {
 public:
  GatheredColumns(Tensor whole, std::vector<int> columns)
      : whole_(std::move(whole)), columns_(std::move(columns)) {}

  const std::byte* read(int64_t first, int64_t count, std::vector<std::byte>& scratch) const override {
    std::vector<std::byte> rows;
    const std::byte* from = whole_.source->read(first, count, rows);
    scratch.resize(count * columns_.size());
    for (std::byte* to = scratch.data(); count-- > 0; from += columns_.size())
      for (const int column : columns_) *to++ = from[column];
    return scratch.data();
  }

 private:
  Tensor whole_;
  std::vector<int> columns_;
};

// A matrix times one number, or times 1. NVFP4 becomes FP4 where that fits, and any other matrix F32.
class TimesScale : public RowSource {
 public:
  TimesScale(Tensor matrix, std::optional<Tensor> scale)
      : matrix_(std::move(matrix)), scale_(std::move(scale)) {}
  Format format() const { return matrix_.format == kNVFP4 && matrix_.columns() % 256 == 0 ? kFP4 : kF32; }

  const std::byte* read(int64_t first, int64_t count, std::vector<std::byte>& scratch) const override {
    const float scale = scale_ ? scale_->to_floats().front() : 1;
    if (!std::isfinite(scale)) refuse_number(*scale_);
    std::vector<std::byte> rows;
    const std::byte* from = matrix_.source->read(first, count, rows);
    const int64_t weights = count * matrix_.columns();
    scratch.resize(stored_bytes(format(), weights));
    if (format() == kFP4) {
      std::vector<Block> blocks(weights / kBlockWeights);
      unpack(kNVFP4, from, blocks);
      for (Block& block : blocks) block.float_scale *= scale;
      pack(kFP4, blocks, scratch.data());
    } else {
      std::vector<float> floats(weights);
      dequantise(matrix_.format, from, floats);
      for (float& weight : floats) weight *= scale;
      std::ranges::copy(std::as_bytes(std::span(floats)), scratch.begin());
    }
    return scratch.data();
  }

 private:
  Tensor matrix_;
  std::optional<Tensor> scale_;
};

Tensor with_scale(const Tensor& matrix, const std::optional<Tensor>& scale) {
  if (scale && matrix.format == kF8_E4M3)
    return scaled({matrix.name, ScaledMatrix::kFloat8, 8, matrix, *scale, matrix.rows(), matrix.columns()});
  const auto view = std::make_shared<TimesScale>(matrix, scale);
  return scale || view->format() == kFP4 ? Tensor{matrix.name, view->format(), matrix.shape, view} : matrix;
}

}  // namespace

Tensor scaled(ScaledMatrix matrix) {
  Tensor tensor{matrix.name, smallest_format(matrix), matrix.codes.shape};
  tensor.source = std::make_shared<ScaledRows>(std::move(matrix), tensor.format);
  return tensor;
}

std::optional<SortedMatrix> sorted_by_group(const Tensor& tensor) {
  const auto* rows = dynamic_cast<const ScaledRows*>(tensor.source.get());
  if (!rows || std::ranges::is_sorted(rows->matrix().group_of)) return std::nullopt;
  ScaledMatrix matrix = rows->matrix();
  std::vector<int> columns(tensor.columns());
  std::iota(columns.begin(), columns.end(), 0);
  std::ranges::stable_sort(columns, {}, [&](int column) { return matrix.group_of[column]; });
  for (int64_t i = 0; i < tensor.columns(); ++i)
    if (matrix.group_of[columns[i]] != i / matrix.group_columns) return std::nullopt;
  matrix.group_of.clear();
  matrix.codes.source = std::make_shared<GatheredColumns>(matrix.codes, columns);
  SortedMatrix sorted{scaled(std::move(matrix)), {columns.begin(), columns.end()}};
  return sorted.matrix.format == kF32 ? std::nullopt : std::optional(sorted);
}

Tensors with_gguf_scales(Tensors tensors) {
  // These round a product's inputs, which we do not.
  std::erase_if(tensors, [](const auto& entry) { return entry.first.ends_with(".input_scale"); });
  for (auto& [name, tensor] : tensors) {
    // Beside other experts, a scale is the model's own.
    const bool stack = tensor.shape.size() == 3 && (tensor.format == kNVFP4 || tensor.format == kF8_E4M3);
    if (!name.ends_with(".weight") || (tensor.shape.size() != 2 && !stack)) continue;
    std::vector<Tensor> matrices = stack ? unstack_matrices(tensor) : std::vector{tensor};
    std::optional<Tensor> scales;
    if (const auto found = tensors.find(name.substr(0, name.rfind('.')) + ".scale");
        found != tensors.end() && found->second.rows() == 1 &&
        found->second.columns() == std::ssize(matrices))
      scales = tensors.extract(found).mapped();
    for (int64_t i = 0; i < std::ssize(matrices); ++i)
      matrices[i] = with_scale(matrices[i], scales ? slice_columns(*scales, i, 1) : scales);
    tensor = stack ? stack_matrices(matrices) : matrices.front();
  }
  return tensors;
}

}  // namespace plancha

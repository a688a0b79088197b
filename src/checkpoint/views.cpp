#include "checkpoint/views.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/error.h"
#include "checkpoint/storage.h"

namespace plancha {
namespace {

using IndexMap = std::function<int64_t(int64_t)>;

// Of a view whose row or column i is the tensor's index(i), or not the tensor's if that is negative.
std::vector<Provenance> trace_through(const Tensor& tensor, std::vector<int64_t> Provenance::* axis,
                                      int64_t count, const IndexMap& index) {
  std::vector<Provenance> all = trace(tensor);
  for (Provenance& each : all) {
    std::vector<int64_t> picked(count);
    for (int64_t i = 0; i < count; ++i) picked[i] = index(i) < 0 ? -1 : (each.*axis)[index(i)];
    each.*axis = std::move(picked);
  }
  return all;
}

class View : public RowSource {
 public:
  /// `self` is the tensor that has this source.
  virtual std::vector<Provenance> provenance(const Tensor& self) const = 0;
};

class Slice : public View {
 public:
  Slice(Tensor whole, int64_t offset) : whole_(std::move(whole)), offset_(offset) {
    const auto* outer = dynamic_cast<const Slice*>(whole_.source.get());
    in_file_ = file_rows_from((outer ? outer->in_file_ : whole_.source).get(), offset);
  }
  // A file's own rows can be read a few columns at a time, as transposing them does.
  void read_columns(int64_t rows, int64_t start, std::span<std::byte> to) const override {
    in_file_ ? in_file_->read_columns(rows, start, to) : RowSource::read_columns(rows, start, to);
  }
  const std::byte* read(int64_t first, int64_t count, std::vector<std::byte>& scratch) const override {
    return whole_.source->read(offset_ + first, count, scratch);
  }
  std::vector<Provenance> provenance(const Tensor& self) const override {
    return trace_through(whole_, &Provenance::rows, self.rows(), [&](int64_t row) { return offset_ + row; });
  }

 private:
  Tensor whole_;
  int64_t offset_;
  std::shared_ptr<const RowSource> in_file_;
};

class Reordered : public View {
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
  std::vector<Provenance> provenance(const Tensor& self) const override {
    return trace_through(original_, &Provenance::rows, self.rows(), source_row_);
  }

 private:
  Tensor original_;
  std::function<int64_t(int64_t)> source_row_;
};

// The same stretches of each row, side by side.
class Columns : public View {
 public:
  struct Stretch {
    int64_t first, count;
  };
  Columns(const Tensor& whole, std::vector<Stretch> stretches)
      : whole_(whole), stretches_(std::move(stretches)) {
    const int block = info(whole.format).file_block_weights;
    if (std::ranges::any_of(stretches_, [&](Stretch it) { return it.first % block || it.count % block; }))
      whole_ = convert(whole, Format::kF32);
  }
  Format format() const { return whole_.format; }

  const std::byte* read(int64_t first, int64_t count, std::vector<std::byte>& scratch) const override {
    std::vector<std::byte> rows;
    const std::byte* from = whole_.source->read(first, count, rows);
    scratch.clear();
    for (int64_t row = 0; row < count; ++row, from += whole_.row_bytes())
      for (const auto [start, length] : stretches_)
        scratch.insert(scratch.end(), from + stored_bytes(format(), start),
                       from + stored_bytes(format(), start + length));
    return scratch.data();
  }
  std::vector<Provenance> provenance(const Tensor& self) const override {
    std::vector<int64_t> columns;
    for (const auto [first, count] : stretches_)
      for (int64_t i = 0; i < count; ++i) columns.push_back(first + i);
    return trace_through(whole_, &Provenance::columns, self.columns(), [&](int64_t i) { return columns[i]; });
  }

 private:
  Tensor whole_;
  std::vector<Stretch> stretches_;
};

class Joined : public View {
 public:
  Joined(Tensor upper, Tensor lower) : upper_(std::move(upper)), lower_(std::move(lower)) {}
  const std::byte* read(int64_t first, int64_t count, std::vector<std::byte>& scratch) const override {
    std::vector<std::byte> rows;
    scratch.clear();
    const auto append = [&](const Tensor& part, int64_t start, int64_t taken) {
      const std::byte* from = taken > 0 ? part.source->read(start, taken, rows) : nullptr;
      scratch.insert(scratch.end(), from, from + taken * part.row_bytes());
    };
    const int64_t above = std::clamp<int64_t>(upper_.rows() - first, 0, count);
    append(upper_, first, above);
    append(lower_, first + above - upper_.rows(), count - above);
    return scratch.data();
  }
  std::vector<Provenance> provenance(const Tensor& self) const override {
    const int64_t seam = upper_.rows();
    std::vector<Provenance> all = trace_through(upper_, &Provenance::rows, self.rows(),
                                                [&](int64_t row) { return row < seam ? row : -1; });
    std::ranges::move(
        trace_through(lower_, &Provenance::rows, self.rows(), [&](int64_t row) { return row - seam; }),
        std::back_inserter(all));
    return all;
  }

 private:
  Tensor upper_, lower_;
};

class Dealt : public View {
 public:
  Dealt(const Tensor& original, Runs runs, int64_t length)
      : original_(original), runs_(runs), length_(length) {
    if (!runs.columns) return;
    std::vector<Columns::Stretch> stretches = {{0, runs.first}};
    for (int64_t column = runs.first; column < original.columns(); column += length)
      stretches.push_back({source_of(column), length});
    columns_.emplace(original, std::move(stretches));
  }
  const Tensor& original() const { return original_; }
  Format format() const { return columns_ ? columns_->format() : original_.format; }
  bool is_undone_by(const Runs& other) const {
    return other.groups == runs_.members && other.members == runs_.groups && other.first == runs_.first &&
           other.columns == runs_.columns;
  }

  const std::byte* read(int64_t first, int64_t count, std::vector<std::byte>& scratch) const override {
    if (columns_) return columns_->read(first, count, scratch);
    std::vector<std::byte> rows;
    scratch.clear();
    for (int64_t row = first, taken = 0; row < first + count; row += taken) {
      const int64_t left = row < runs_.first ? runs_.first - row : length_ - (row - runs_.first) % length_;
      taken = std::min(left, first + count - row);
      const std::byte* from = original_.source->read(source_of(row), taken, rows);
      scratch.insert(scratch.end(), from, from + taken * original_.row_bytes());
    }
    return scratch.data();
  }
  std::vector<Provenance> provenance(const Tensor& self) const override {
    if (columns_) return columns_->provenance(self);
    return trace_through(original_, &Provenance::rows, self.rows(),
                         [&](int64_t row) { return source_of(row); });
  }

 private:
  int64_t source_of(int64_t index) const {
    if (index < runs_.first) return index;
    const int64_t run = (index - runs_.first) / length_;
    return index + (run % runs_.groups * runs_.members + run / runs_.groups - run) * length_;
  }

  Tensor original_;
  Runs runs_;
  int64_t length_;  // of a run
  std::optional<Columns> columns_;
};

class Transposed : public View {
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
  std::vector<Provenance> provenance(const Tensor& /*self*/) const override {
    std::vector<Provenance> all = trace(original_);
    for (Provenance& each : all) std::swap(each.rows, each.columns), each.transposed ^= true;
    return all;
  }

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

class Converted : public View {
 public:
  Converted(Tensor original, Format format) : original_(std::move(original)), format_(format) {}
  const std::byte* read(int64_t first, int64_t count, std::vector<std::byte>& scratch) const override {
    std::vector<std::byte> rows;
    const std::byte* from = original_.source->read(first, count, rows);
    std::vector<float> floats(original_.columns());
    const int64_t bytes = stored_bytes(format_, original_.columns());
    scratch.resize(count * bytes);
    if (original_.format == Format::kINT4 && format_ == Format::kQ5_0) {
      widen_int4(from, count * original_.columns(), scratch.data());
      return scratch.data();
    }
    for (int64_t i = 0; i < count; ++i) {
      dequantise(original_.format, from + i * original_.row_bytes(), floats);
      if (!quantise(format_, floats, scratch.data() + i * bytes)) refuse(floats);
    }
    return scratch.data();
  }
  std::vector<Provenance> provenance(const Tensor& /*self*/) const override { return trace(original_); }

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

Tensor slice_columns(const Tensor& tensor, int64_t first, int64_t count) {
  const auto view = std::make_shared<Columns>(tensor, std::vector<Columns::Stretch>{{first, count}});
  return {tensor.name, view->format(), {tensor.rows(), count}, view};
}

Tensor join_rows(const Tensor& upper, const Tensor& lower) {
  const Format format = upper.format == lower.format ? upper.format : Format::kF32;
  return {upper.name,
          format,
          {upper.rows() + lower.rows(), upper.columns()},
          std::make_shared<Joined>(convert(upper, format), convert(lower, format))};
}

Tensor deal_runs(const Tensor& tensor, Runs runs) {
  if (runs.groups == 1 || runs.members == 1) return tensor;
  runs.columns |= tensor.shape.size() == 1;
  const auto* dealt = dynamic_cast<const Dealt*>(tensor.source.get());
  if (dealt && dealt->is_undone_by(runs))
    return {tensor.name, dealt->original().format, tensor.shape, dealt->original().source};
  const int64_t size = (runs.columns ? tensor.columns() : tensor.rows()) - runs.first,
                count = runs.groups * runs.members;
  if (size <= 0 || size % count != 0)
    fail(ErrorKind::kBadFile, "tensor {} does not divide into {} heads", tensor.name, count);
  const auto view = std::make_shared<Dealt>(tensor, runs, size / count);
  return {tensor.name, view->format(), tensor.shape, view};
}

bool is_dealt(const Tensor& tensor) { return dynamic_cast<const Dealt*>(tensor.source.get()) != nullptr; }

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

std::vector<Provenance> trace(const Tensor& matrix) {
  if (const auto* view = dynamic_cast<const View*>(matrix.source.get())) return view->provenance(matrix);
  Provenance own{matrix, std::vector<int64_t>(matrix.rows()), std::vector<int64_t>(matrix.columns())};
  std::iota(own.rows.begin(), own.rows.end(), 0);
  std::iota(own.columns.begin(), own.columns.end(), 0);
  return {std::move(own)};
}

}  // namespace plancha

#include "checkpoint/stacks.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/views.h"

namespace plancha {
namespace {

// Rows that lie in stretches of other tensors.
class Stretches : public RowSource {
 public:
  const std::byte* read(int64_t first, int64_t count, std::vector<std::byte>& scratch) const override {
    if (const auto [tensor, row, rows] = stretch_from(first); count <= rows)
      return tensor->source->read(row, count, scratch);
    std::vector<std::byte> piece;
    scratch.clear();
    for (int64_t done = 0, taken = 0; done < count; done += taken) {
      const auto [tensor, row, rows] = stretch_from(first + done);
      taken = std::min(rows, count - done);
      const std::byte* from = tensor->source->read(row, taken, piece);
      scratch.insert(scratch.end(), from, from + taken * tensor->row_bytes());
    }
    return scratch.data();
  }

 protected:
  struct Stretch {
    const Tensor* tensor;
    int64_t first, rows;
  };
  /// Where this row is, and how many lie there in order.
  virtual Stretch stretch_from(int64_t row) const = 0;
};

class Woven : public Stretches {
 public:
  Woven(const std::vector<Tensor>& parts, int64_t rounds, Format format) : originals_(parts) {
    for (const Tensor& part : parts) {
      parts_.push_back(convert(part, format));
      runs_.push_back(part.rows() / rounds);
      starts_.push_back(starts_.back() + runs_.back());
    }
  }
  const std::vector<Tensor>& originals() const { return originals_; }
  const std::vector<int64_t>& runs() const { return runs_; }

 private:
  Stretch stretch_from(int64_t row) const override {
    const int64_t place = row % starts_.back();
    const auto part = std::ranges::upper_bound(starts_, place) - starts_.begin() - 1;
    return {&parts_[part], row / starts_.back() * runs_[part] + place - starts_[part],
            starts_[part + 1] - place};
  }

  std::vector<Tensor> originals_, parts_;
  std::vector<int64_t> runs_, starts_ = {0};  // within a round
};

class Strand : public Stretches {
 public:
  Strand(Tensor whole, int64_t round, int64_t start, int64_t run)
      : whole_(std::move(whole)), round_(round), start_(start), run_(run) {}

 private:
  Stretch stretch_from(int64_t row) const override {
    return {&whole_, row / run_ * round_ + start_ + row % run_, run_ - row % run_};
  }

  Tensor whole_;
  int64_t round_, start_, run_;
};

class EachTransposed : public Stretches {
 public:
  explicit EachTransposed(const Tensor& stack) : original_(stack), matrices_(unstack_matrices(stack)) {
    for (Tensor& matrix : matrices_) matrix = transpose(matrix);
  }
  const Tensor& original() const { return original_; }
  Format format() const { return matrices_.front().format; }

 private:
  Stretch stretch_from(int64_t row) const override {
    const int64_t rows = original_.columns();
    return {&matrices_[row / rows], row % rows, rows - row % rows};
  }

  Tensor original_;
  std::vector<Tensor> matrices_;
};

class LongerRows : public RowSource {
 public:
  LongerRows(std::shared_ptr<const RowSource> source, int64_t factor)
      : source_(std::move(source)), factor_(factor) {}
  const std::byte* read(int64_t first, int64_t count, std::vector<std::byte>& scratch) const override {
    return source_->read(first * factor_, count * factor_, scratch);
  }

 private:
  std::shared_ptr<const RowSource> source_;
  int64_t factor_;
};

[[noreturn]] void refuse_to_fit(const Tensor& tensor, const Tensor& other) {
  fail(ErrorKind::kBadFile, "tensor {} has shape [{}], which does not go with the [{}] of {}", tensor.name,
       join(tensor.shape, ", "), join(other.shape, ", "), other.name);
}

}  // namespace

Tensor as_matrix(Tensor tensor) {
  tensor.shape = {tensor.rows(), tensor.columns()};
  return tensor;
}

Tensor weave(const std::vector<Tensor>& parts, int64_t rounds) {
  Tensor woven{parts.front().name, parts.front().format, {0, parts.front().columns()}};
  for (const Tensor& part : parts) {
    if (part.columns() != woven.columns()) refuse_to_fit(part, parts.front());
    if (part.rows() == 0 || part.rows() % rounds != 0)
      fail(ErrorKind::kBadFile, "tensor {} does not divide into {} runs of rows", part.name, rounds);
    if (part.format != woven.format) woven.format = Format::kF32;
    woven.shape[0] += part.rows();
  }
  woven.source = std::make_shared<Woven>(parts, rounds, woven.format);
  return woven;
}

std::vector<Tensor> unweave(const Tensor& tensor, const std::vector<int64_t>& runs) {
  constexpr int64_t kShortRun = 8;  // reading past the other parts' rows costs less than reading each run
  std::vector<Tensor> parts;
  if (const auto* woven = dynamic_cast<const Woven*>(tensor.source.get()); woven && woven->runs() == runs) {
    std::ranges::transform(woven->originals(), std::back_inserter(parts), as_matrix);
    return parts;
  }
  const int64_t round = std::reduce(runs.begin(), runs.end());
  int64_t start = 0;
  for (const int64_t run : runs) {
    Tensor& part = parts.emplace_back(
        reorder_rows(tensor, [=](int64_t row) { return row / run * round + start + row % run; }));
    if (run > kShortRun) part.source = std::make_shared<Strand>(tensor, round, start, run);
    part.shape = {tensor.rows() / round * run, tensor.columns()};
    start += run;
  }
  return parts;
}

Tensor stack_matrices(const std::vector<Tensor>& matrices) {
  const Tensor& first = matrices.front();
  for (const Tensor& matrix : matrices)
    if (matrix.shape != first.shape) refuse_to_fit(matrix, first);
  Tensor stack = weave(matrices, 1);
  stack.shape = {std::ssize(matrices), first.rows(), first.columns()};
  return stack;
}

std::vector<Tensor> unstack_matrices(const Tensor& stack) {
  constexpr int64_t kMostMatrices = 1 << 16;
  if (stack.shape.size() != 3 || stack.shape[0] > kMostMatrices)
    fail(ErrorKind::kBadFile, "tensor {} is not a stack of matrices", stack.name);
  const Tensor all = as_matrix(stack);
  std::vector<Tensor> matrices;
  for (int64_t first = 0; first < all.rows(); first += stack.shape[1])
    matrices.push_back(slice_rows(all, first, stack.shape[1]));
  return matrices;
}

Tensor transpose_each(const Tensor& stack) {
  if (const auto* view = dynamic_cast<const EachTransposed*>(stack.source.get())) return view->original();
  const auto view = std::make_shared<EachTransposed>(stack);
  return {stack.name, view->format(), {stack.shape[0], stack.shape[2], stack.shape[1]}, view};
}

Tensor join_last_dimensions(const Tensor& tensor) {
  Tensor joined = tensor;
  joined.shape.pop_back();
  joined.source = std::make_shared<LongerRows>(tensor.source, joined.columns());
  joined.shape.back() *= tensor.columns();
  return joined;
}

}  // namespace plancha

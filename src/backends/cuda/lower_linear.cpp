#include <algorithm>
#include <span>

#include "backends/cuda/lowering.h"
#include "base/arithmetic.h"
#include "base/strings.h"

namespace plancha::cuda {
namespace {

constexpr int kMostFloatMatvecRows = 8;
// Past these, unpacking the weights for cuBLASLt pays.
constexpr int kMostMatmulRows = 128, kMostTeamRows = 512;
constexpr int64_t kMostUnpackedBytes = 128 << 20;
constexpr int64_t kMostActivatedBytes = 16 << 20;  // that kernel counts on finding the weights in the cache

bool is_rms(const Norm* norm) { return !norm || (!norm->centred && !norm->bias); }

}  // namespace

Matrix Lowering::matrix_of(const gpu::Product& product) {
  const gpu::Matrix& from = product.matrix;
  Matrix matrix{.points = pointer<uint32_t>(from.address + from.layout.bytes(from.groups)),
                .bias = pointer<float>(product.bias),
                .format = from.layout.format,
                .codec = codec_of(from.layout.format),
                .groups = from.groups,
                .row_items = from.layout.row_items,
                .first_column = from.first_column,
                .columns = from.columns};
  for (int plane = 0; plane < gpu::kPlanes; ++plane)
    matrix.planes[plane] = pointer<char>(from.address + from.layout.plane_start(plane, from.groups));
  return matrix;
}

NormArguments Lowering::arguments_of(const Norm* norm) const {
  if (!norm) return {};
  return {pointer<float>(target_.weights.vector(norm->weight)),
          pointer<float>(target_.weights.vector(norm->bias)), norm->epsilon, norm->centred};
}

int Lowering::plain(Value value) {
  State& state = values_[value];
  if (!state.buffer && state.norm) normalise(value, false);
  if (!state.buffer && sums_[value]) finish(value, false);
  if (unscored_ && unscored_->out == value) score_route();
  if (!state.buffer && logits_.contains(value)) choose(value);
  if (!state.buffer) state.buffer = scratch(int64_t(4) * rows(value) * stride(value));
  return *state.buffer;
}

Lowering::Operand Lowering::halves(Value value) {
  if (!halves_[value] && sums_[value] && narrows() && only_feeds_products(value)) finish(value, true);
  if (!halves_[value]) normalise(value, true);
  return *halves_[value];
}

Lowering::Operand Lowering::any_form(Value value) {
  const std::optional<Sums>& sums = sums_[value];
  if (!values_[value].buffer && sums && !sums->activates() && !sums->residual()) return sums->operand;
  return {plain(value), {.stride = stride(value)}};
}

Lowering::Unnormed Lowering::unnormed(Value value) {
  const State& state = values_[value];
  const Norm* norm = state.buffer ? nullptr : state.norm;
  if (norm && rows(value) == 1 && norm->is_plain() && is_rms(norm)) return {plain(norm->in), norm};
  // One launch then makes both forms.
  if (norm && rows(value) > 1 && state.readers.size() > 1 && target_.precision == Precision::kAuto)
    halves(value);
  return {plain(value), nullptr};
}

Lowering::Operand Lowering::new_halves(Value value) {
  const int padded = round_up(width(value), 8);
  return {scratch(int64_t(2) * rows(value) * padded), {.stride = padded, .halves = true}};
}

void Lowering::finish(Value value, bool as_halves) {
  const Sums sums = *sums_[value];
  const int residual = sums.residual() ? plain(*sums.residual()) : kAbsent;
  if (!as_halves) values_[value].buffer = scratch(int64_t(4) * rows(value) * stride(value));
  const Operand result = as_halves ? halves_[value].emplace(new_halves(value)) : any_form(value);
  emit("finish", width(value),
       FinishKernel{target_.control, source(sums.operand), reads(residual), sink(result), rows(value),
                    width(value), sums.op ? sums.op->activation : Activation::kNone, sums.up_offset,
                    sums.interleaved});
}

void Lowering::lower(const Norm& op) {
  values_[op.out].norm = &op;
  const bool suits_matvec = target_.precision == Precision::kAuto && rows(op.out) == 1 && op.residual &&
                            op.parts == 1 && is_rms(&op) && width(op.out) % 4 == 0;
  if (!op.is_plain() && !suits_matvec) plain(op.out);
}

// Runs the value's norm if that is still to do, adding the residual of the product before it on the way.
void Lowering::normalise(Value value, bool as_halves) {
  State& state = values_[value];
  const Norm* norm = state.buffer ? nullptr : state.norm;
  const Value in = norm ? norm->in : value;
  const std::optional<Sums>& sums = sums_[in];
  const int parts = norm ? norm->parts : 1;
  Unnormed addend{kAbsent};
  if (norm && norm->residual)
    addend = parts == 1 ? unnormed(*norm->residual) : Unnormed{plain(*norm->residual)};
  const bool finishes = parts == 1 && sums && !sums->activates() && !values_[in].buffer;
  const int residual = finishes && sums->residual() ? plain(*sums->residual()) : kAbsent;
  const Operand input = finishes     ? sums->operand
                        : parts == 1 ? any_form(in)
                                     : Operand{plain(in), {.stride = width(in) / parts}};

  const int64_t bytes = int64_t(4) * rows(value) * stride(value);
  const bool keeps_sum = finishes && (values_[in].wanted || values_[in].readers.size() > 1);
  const int sum = keeps_sum ? values_[in].buffer.emplace(scratch(bytes)) : kAbsent;
  const bool as_floats = norm && (!as_halves || !only_feeds_products(value));
  const int floats = as_floats ? state.buffer.emplace(scratch(bytes)) : kAbsent;
  Operand narrowed{kAbsent};
  if (as_halves) {
    narrowed = new_halves(value);
    if (!target_.narrow) narrowed.row_scales = scratch(int64_t(4) * rows(value));
    halves_[value] = narrowed;
  }
  emit(norm ? "norm" : "narrow", width(value),
       AddingNormKernel{
           {target_.control, source(input), reads(residual), arguments_of(norm), writes(sum), writes(floats),
            sink(narrowed), writes(narrowed.row_scales), rows(value) * parts, width(value) / parts},
           reads(addend.buffer),
           norm ? norm->scale : 1,
           arguments_of(addend.norm)});
}

bool Lowering::matvec(const Linear& op, const Matrices& matrices) {
  const bool bytes = target_.precision == Precision::kAuto;
  MatvecKernel kernel{.matrices = matrices,
                      .tokens = rows(op.in),
                      .stride = stride(op.out),
                      .activation = op.activation,
                      .gated = op.gated,
                      .bytes = bytes,
                      .among_post_norms = has_post_norms_};
  if (kernel.tokens > (bytes ? 1 : kMostFloatMatvecRows) || (op.gated && matrices.count > 1) ||
      !fit(target_.card, kernel))
    return false;
  const int residual = op.residual ? plain(*op.residual) : kAbsent;
  // It can take up to two norms that are still to do: one that adds a residual, and a plain one after that.
  const auto pending = [&](Value value) { return values_[value].buffer ? nullptr : values_[value].norm; };
  const Norm* norm = pending(op.in) && pending(op.in)->is_plain() ? pending(op.in) : nullptr;
  const Value from = norm ? norm->in : op.in;
  const Norm* before = pending(from) && !pending(from)->is_plain() && is_rms(norm) ? pending(from) : nullptr;
  const int input = plain(before ? before->in : from);
  kernel.norm = arguments_of(norm);
  if (before) {
    const int addend = plain(*before->residual);
    const int kept = values_[from].buffer.emplace(scratch(int64_t(4) * stride(from)));
    kernel.before = {arguments_of(before).weight, reads(addend), writes(kept), before->epsilon,
                     before->scale};
  }
  kernel.result = writes(plain(op.out));
  kernel.source = reads(input);
  kernel.residual = reads(residual);
  kernel.admits_late = awaits_experts_ && !before;
  emit(formatted("matvec {} {} to", info(matrices.each[0].format).name, matrices.width), width(op.out),
       kernel);
  if (kernel.admits_late) unsettled_ = plain(op.out);
  score_route();
  return true;
}

bool Lowering::is_large(const Linear& op, const Matrices& matrices) const {
  return target_.precision == Precision::kFloat32 ||
         rows(op.in) > (suits_teams(target_.card, matrices) ? kMostTeamRows : kMostMatmulRows);
}

std::optional<Lowering::Operand> Lowering::matmul(const Linear& op, const Matrices& matrices, int columns) {
  const Source input = source(halves(op.in));
  MatmulKernel kernel{.control = target_.control,
                      .matrices = matrices,
                      .source = input.data,
                      .row_scales = input.row_scales,
                      .tokens = rows(op.in),
                      .source_stride = input.stride};
  fit(target_.card, kernel);
  kernel.gates = op.gated && matrices.count == 1 && op.activation == Activation::kSilu && !op.residual &&
                 kernel.parts == 1 && width(op.out) % 8 == 0 && narrows() && only_feeds_products(op.out);
  kernel.stride = kernel.gates ? width(op.out) : round_up(columns, 4);
  const int part_stride = kernel.tokens * kernel.stride;
  const int result = kernel.gates ? halves_[op.out].emplace(new_halves(op.out)).buffer
                                  : scratch(int64_t(4) * kernel.parts * part_stride);
  kernel.result = writes(result);
  if (kernel.arranged_bytes != 0) kernel.arranged = writes(scratch(kernel.arranged_bytes));
  emit(formatted("matmul {} {} to", info(matrices.each[0].format).name, matrices.width), columns, kernel);
  if (kernel.gates) return std::nullopt;
  return Operand{result, {.stride = kernel.stride, .parts = kernel.parts, .part_stride = part_stride}};
}

// Unpacks the weights into plain rows, a slice at a time, for cuBLASLt.
Lowering::Operand Lowering::large_matmul(const Linear& op, const Matrices& matrices, int columns) {
  const bool in_halves = target_.precision == Precision::kAuto;
  const Operand input = in_halves ? halves(op.in) : Operand{plain(op.in), {.stride = stride(op.in)}};
  const State& out = values_[op.out];
  // Logits, results and what users' kernels read keep all their digits.
  const bool out_halves =
      narrows() && !out.wanted && std::none_of(out.readers.begin(), out.readers.end(), [](const Op* reader) {
        return std::holds_alternative<Sample>(*reader) || std::holds_alternative<Custom>(*reader) ||
               std::holds_alternative<Map>(*reader);
      });
  const int padded = round_up(columns, out_halves ? 8 : 4), number_bytes = out_halves ? 2 : 4;
  Operand sums{scratch(int64_t(number_bytes) * rows(op.in) * padded),
               {.stride = padded, .halves = out_halves},
               input.row_scales};
  const std::span all(matrices.each, matrices.count);
  if (all.size() == 1)
    sums.source.bias = all[0].bias;
  else if (std::any_of(all.begin(), all.end(), [](const Matrix& it) { return it.bias; }))
    sums.bias = scratch(int64_t(4) * padded);

  const int64_t row_bytes = int64_t(in_halves ? 2 : 4) * input.source.stride;
  const int slice = round_up(ceil_div(padded, int(ceil_div(padded * row_bytes, kMostUnpackedBytes))), 256);
  const Operand unpacked{scratch(std::min(slice, padded) * row_bytes), input.source};
  const int workspace = scratch(Blas::kWorkspaceBytes);
  for (int first = 0; first < padded; first += slice) {
    const int end = std::min(first + slice, padded);
    for (const Matrix& matrix : all)
      if (matrix.first_column < end && matrix.first_column + matrix.columns > first)
        emit(formatted("unpack {} {} to", info(matrix.format).name, matrices.width), columns,
             UnpackKernel{matrix, sink(unpacked), writes(sums.bias), first, end});
    Blas::Product product{sink(unpacked),
                          source(input),
                          sink(sums),
                          writes(workspace),
                          rows(op.in),
                          end - first,
                          in_halves ? input.source.stride : matrices.width};
    if (run_) {
      product.result.data = static_cast<char*>(product.result.data) + int64_t(first) * number_bytes;
      run_->blas.multiply(run_->stream, product);
    }
    launched(formatted("cuBLASLt {} to", matrices.width), columns);
  }
  return sums;
}

bool Lowering::activated_matmul(const Linear& op, const Matrices& matrices) {
  const int columns = width(op.out);
  const int64_t bytes = int64_t(2) * columns * matrices.width;
  if (!target_.card.teams || !narrows() || !is_large(op, matrices) || op.segments.size() > 1 || op.residual ||
      matrices.width % 8 != 0 || columns % 8 != 0 || bytes > kMostActivatedBytes ||
      !only_feeds_products(op.out) || !fuses(op.activation))
    return false;
  const Matrix& matrix = matrices.each[0];
  const Operand input = halves(op.in), unpacked{scratch(bytes), input.source};
  emit(formatted("unpack {} {} to", info(matrix.format).name, matrices.width), columns,
       UnpackKernel{matrix, sink(unpacked), nullptr, 0, columns});
  const int result = halves_[op.out].emplace(new_halves(op.out)).buffer;
  emit(formatted("activated matmul {} to", matrices.width), columns,
       ActivatedKernel{target_.control, reads(input.buffer), reads(unpacked.buffer), matrix.bias,
                       writes(result), rows(op.in), matrices.width, columns, op.activation});
  return true;
}

void Lowering::lower(const Linear& op) {
  Matrices matrices{.width = width(op.in)};
  for (const gpu::Product& product : target_.weights.products(op))
    matrices.each[matrices.count++] = matrix_of(product);
  if (matvec(op, matrices) || activated_matmul(op, matrices)) return;

  // The sums of a gate and its partner alternate as the matrix's rows do, or lie in two halves.
  Sums sums{.op = &op, .interleaved = op.gated && matrices.count == 1};
  if (sums.interleaved) {
    sums.up_offset = gpu::kGroupRows;
    matrices.each[0].columns = matrices.each[0].groups * gpu::kGroupRows;
  } else if (op.gated) {
    sums.up_offset = matrices.each[1].first_column = round_up(width(op.out), 8);
  }
  const Matrix& last = matrices.each[matrices.count - 1];
  const int columns = last.first_column + last.columns;
  if (op.residual) plain(*op.residual);  // or unfinished values would pile up along the layers
  const std::optional<Operand> unfinished =
      is_large(op, matrices) ? large_matmul(op, matrices, columns) : matmul(op, matrices, columns);
  if (!unfinished) return;
  const Operand& operand = sums.operand = *unfinished;

  const Source& bare = operand.source;
  const bool is_finished = !sums.activates() && !op.residual && !bare.halves && bare.parts == 1 &&
                           !bare.bias && operand.bias == kAbsent && operand.row_scales == kAbsent;
  if (is_finished)
    values_[op.out].buffer = operand.buffer;
  else
    sums_[op.out] = sums;
}

}  // namespace plancha::cuda

// Norm, linear and epilogue for one token, at the speed of memory. A block takes consecutive groups of eight
// rows, and fills its rings while the kernel before is still running.
#include "backends/cuda/kernels/matvec.cuh"

namespace plancha::cuda {
namespace {

// Writes the input to shared memory. Returns this thread's share of its squares, if the RMS is left to the
// end.
template <bool kBefore>
INLINE float stage_input(const MatvecKernel& in, Codec codec, int padded_width, bool bytes, char* input) {
  const int width = in.matrices.width;
  const float* source = in.source + size_t(blockIdx.y) * round_up(width, 4);
  const auto read = [&](const float* from, int column) {
    return column < width ? at(from + column) : splat(0);
  };
  float mean = 0, factor = 1;
  const bool measures = in.norm.centred || in.norm.bias;
  if (measures) {
    float sum = 0, spread = 0;
    for (int i = threadIdx.x * 4; i < width; i += blockDim.x * 4)
      sum += sum_of(first(at(source + i), width - i));
    if (in.norm.centred) mean = over_block<Sum>(sum) / width;
    for (int i = threadIdx.x * 4; i < width; i += blockDim.x * 4) {
      const float4 x = first(at(source + i) + -mean, width - i);
      spread = dot(x, x, spread);
    }
    factor = rsqrtf(over_block<Sum>(spread) / width + in.norm.epsilon);
  }
  float squares = 0;
  const auto put = [&](const float4(&x)[2], int column) {
    if (column < padded_width) stage_eight(codec, bytes, x, column / 8, input);
  };
  const int step = 8 * blockDim.x;
  if (const PostNorm& before = in.before; kBefore && before.weight) {
    // Every block makes the whole row, and one that is sure to have work keeps it.
    const bool keeps = blockIdx.x + 1 == in.matrices.each[0].blocks;
    float4 x[2], gains[2], addends[2];
    const auto fetch = [&](int column) {
      UNROLLED (i, 2) {
        x[i] = read(source, column + 4 * i);
        gains[i] = read(before.weight, column + 4 * i), addends[i] = read(before.residual, column + 4 * i);
      }
    };
    fetch(8 * threadIdx.x);
    float spread = dot(x[0], x[0], dot(x[1], x[1]));
    for (int column = step + 4 * threadIdx.x; column < width; column += step / 2)
      spread = dot(at(source + column), at(source + column), spread);
    factor = rsqrtf(over_block<Sum>(spread) / width + before.epsilon);
    for (int column = 8 * threadIdx.x; column < padded_width; column += step) {
      if (column >= step) fetch(column);
      UNROLLED (i, 2) {
        x[i] = (x[i] * factor * gains[i] + addends[i]) * before.scale;
        if (keeps && column + 4 * i < width) at(before.result + column, i) = x[i];
        squares = dot(x[i], x[i], squares);
        if (in.norm.weight) x[i] = x[i] * read(in.norm.weight, column + 4 * i);
      }
      put(x, column);
    }
    return squares;
  }
  if (in.norm.weight || width % 4 != 0) {
    for (int column = 8 * threadIdx.x; column < padded_width; column += step) {
      float4 x[2], gains[2], biases[2];
      UNROLLED (i, 2) {
        x[i] = read(source, column + 4 * i);
        gains[i] = in.norm.weight ? read(in.norm.weight, column + 4 * i) : splat(1);
        biases[i] = in.norm.bias ? read(in.norm.bias, column + 4 * i) : splat(0);
      }
      UNROLLED (i, 2) {
        x[i] = first(x[i], width - column - 4 * i);
        squares = dot(x[i], x[i], squares);
        x[i] = (x[i] + -mean) * factor * gains[i] + biases[i];
      }
      put(x, column);
    }
    return squares;
  }
  for (int column = 8 * threadIdx.x; column < padded_width; column += 4 * step) {
    float4 x[4][2];
    UNROLLED (j, 4)
      UNROLLED (i, 2) x[j][i] = read(source, column + j * step + 4 * i);
    UNROLLED (j, 4) put(x[j], column + j * step);
  }
  return 0;
}

template <bool kBytes, bool kBefore>
__global__ void __launch_bounds__(32 * kMostWarps, 2) matvec(const __grid_constant__ MatvecKernel in) {
  extern __shared__ uint4 shared[];
  __shared__ float squares[kMostWarps];

  if (!in.admits_late) admit_next();
  const Matrix& matrix = matrix_of(in.matrices, blockIdx.x);
  const Codec& any_codec = matrix.codec;
  const int lane = threadIdx.x % 32;
  const auto group_at = [&](uint32_t block) {
    return int((matrix.groups >> in.gated) * block / matrix.blocks) << in.gated;
  };
  const int first_group = group_at(blockIdx.x - matrix.first_block);
  const int groups = group_at(blockIdx.x - matrix.first_block + 1) - first_group;
  if (groups == 0) return await_inputs();
  char* input = reinterpret_cast<char*>(shared);
  Share share(in, matrix, groups, input);
  Feed feed(any_codec, matrix, first_group + share.group, share.column);
  for (int i = threadIdx.x * 8; in.norm.weight && i < in.matrices.width; i += blockDim.x * 8) {
    prefetch(in.norm.weight + i);
    if (in.norm.bias) prefetch(in.norm.bias + i);
    if (kBefore && in.before.weight) prefetch(in.before.weight + i);
  }
  share.fill_ring(any_codec, feed);

  // An output's first row, its place in the result, and what is added to its sums and to it.
  const int outputs =
      min(in.gated ? groups * 4 : groups * 8, matrix.columns - first_group * (in.gated ? 4 : 8));
  const auto row_of = [&](int output) { return in.gated ? output / 8 * 16 + output % 8 : output; };
  const size_t start =
      size_t(blockIdx.y) * in.stride + matrix.first_column + first_group * (in.gated ? 4 : 8);
  const auto load_addends = [&](int output) {
    const float* bias = matrix.bias + first_group * 8 + row_of(output);
    return float3{matrix.bias ? bias[0] : 0, matrix.bias && in.gated ? bias[8] : 0,
                  in.residual ? in.residual[start + output] : 0};
  };

  await_inputs();
  if (in.admits_late) admit_next();
  const float own_squares = over_team<Sum>(
      stage_input<kBefore>(in, any_codec, share.chunks * 8 * any_codec.item_weights(), kBytes, input));
  if (lane == 0) squares[share.warp] = own_squares;
  float3 addends = int(threadIdx.x) < outputs ? load_addends(threadIdx.x) : float3{};
  __syncthreads();

  share.multiply<kBytes>(feed, [&](int) { return input; });

  float scale = 1;
  if (in.norm.weight && !in.norm.centred && !in.norm.bias)
    scale = rsqrtf(over_team<Sum>(lane < in.warps ? squares[lane] : 0) / in.matrices.width + in.norm.epsilon);
  const auto row_sum = [&](int local_row) { return share.row_sum(local_row) * scale; };
  __syncthreads();
#pragma unroll 1
  for (int output = threadIdx.x; output < outputs; output += blockDim.x) {
    if (output != threadIdx.x) addends = load_addends(output);
    float value = activate(in.activation, row_sum(row_of(output)) + addends.x);
    if (in.gated) value *= row_sum(row_of(output) + 8) + addends.y;
    in.result[start + output] = value + addends.z;
  }
}

}  // namespace

bool fit(const Card& card, MatvecKernel& kernel) {
  const std::span matrices(kernel.matrices.each, kernel.matrices.count);
  const auto bytes_of = [](const Matrix& it) {
    return int64_t(it.groups) * ceil_div(it.row_items, 8) * stage_bytes(it.codec);
  };
  int64_t bytes = 0;
  kernel.input_bytes = 0;
  for (const Matrix& matrix : matrices) {
    bytes += bytes_of(matrix);
    kernel.input_bytes =
        std::max(kernel.input_bytes, round_up(matrix.row_items, 8) * input_bytes(matrix.codec, kernel.bytes));
  }
  // One block a core stages the input least often. Where kernels overlap, that leaves room for the next
  // one's, and every core must have exactly one: two on a core would finish long after the others.
  const int step = kernel.gated ? 2 : 1;
  kernel.blocks = std::max(card.cores * (card.overlaps ? 1 : 2), kernel.matrices.count);
  int first_block = 0, block_groups = 0;
  for (Matrix& matrix : matrices) {
    const int left = kernel.blocks - first_block, others = int(&matrices.back() - &matrix);
    matrix.first_block = first_block;
    first_block += matrix.blocks =
        std::clamp(int((left * bytes_of(matrix) + bytes / 2) / bytes), 1, left - others);
    bytes -= bytes_of(matrix);
    block_groups = std::max(block_groups, ceil_div(matrix.groups / step, matrix.blocks) * step);
  }
  return fit_rings(card, matrices, block_groups, kernel);
}

void launch(Stream& stream, const MatvecKernel& kernel) {
  run(stream,
      !kernel.bytes             ? matvec<false, false>
      : kernel.among_post_norms ? matvec<true, true>
                                : matvec<true, false>,
      dim3(kernel.blocks, kernel.tokens), 32 * kernel.warps, in_halves(stream.card, kernel.shared_bytes),
      kernel);
}

}  // namespace plancha::cuda

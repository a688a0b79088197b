// Norm, linear and epilogue for one token, at the speed of memory. A block takes consecutive groups of eight
// rows, which are one run of *chunks* of two tiles. Each warp streams an equal share of that run through a
// ring in shared memory, which it fills while the kernel before is still running.
#include "backends/cuda/kernels/weights.cuh"

namespace plancha::cuda {
namespace {

constexpr int kMostWarps = 16, kFewestSharingWarps = 10;
constexpr int kChunkItems = 64;
constexpr int kByteItem = 48;  // an item's input: 32 bytes, then both halves' scales and sums

constexpr int stage_offset(Codec codec, int plane) {
  int bytes = 0;
  for (int i = 0; i < plane; ++i) bytes += codec.bytes(i) * (i == gpu::kSupers ? 8 : kChunkItems);
  return bytes;
}

constexpr int stage_bytes(Codec codec) { return stage_offset(codec, gpu::kPlanes); }
// Two blocks' rings fit in a Hopper core.
constexpr int stages(Codec codec) {
  return stage_bytes(codec) <= 1280 ? 4 : stage_bytes(codec) <= 1700 ? 3 : 2;
}

// Such codes are multiplied where they lie, so the second half of an item counts 16 times.
constexpr bool is_in_place(Codec codec) { return codec.bits == 4 && !codec.codebook; }

// A warp's copies. A short chunk at the end of a row is copied whole, and the excess ignored.
struct Feed {
  INLINE Feed(Codec codec, const Matrix& matrix, int group, int column)
      : eighth(uint32_t(group) * matrix.row_items + column * 8), items_left(matrix.row_items - column * 8) {
    const int lane = threadIdx.x % 32, scale_lanes = 4 * codec.bytes(gpu::kScales);
    const int plane = lane < scale_lanes ? gpu::kScales : gpu::kSupers;
    starts[2] = matrix.planes[plane] + 16 * (lane < scale_lanes ? lane : lane - scale_lanes);
    scale_step = lane < scale_lanes ? 8 * codec.bytes(gpu::kScales) : codec.bytes(gpu::kSupers);
    UNROLLED (i, 2) starts[i] = matrix.planes[i] + 16 * lane;
    UNROLLED (i, 3) keep(starts[i]);
    keep(scale_step);
  }

  INLINE void copy(Codec codec, const Matrix& matrix, char* stage) {
    const int own = threadIdx.x % 32 * 16;
    UNROLLED (plane, 3) {
      const int start = stage_offset(codec, plane),
                bytes = stage_offset(codec, plane < 2 ? plane + 1 : 4) - start;
      const char* from =
          starts[plane] + size_t(eighth) * uint32_t(plane < 2 ? 8 * codec.bytes(plane) : scale_step);
      if (bytes >= 512 || own < bytes) start_copy(stage + start + own, from);
      if (bytes > 512) start_copy(stage + start + own + 512, from + 512);
    }
    eighth += min(items_left, 8);
    items_left = items_left > 8 ? items_left - 8 : matrix.row_items;
  }

  uint32_t eighth;        // the next chunk's first item, over eight
  int items_left;         // in its row
  const char* starts[3];  // this lane's, in the planes of codes and in one of the planes of scales
  int scale_step;
};

INLINE int dot_bytes(bool is_signed, uint32_t weights, uint32_t x, int sum) {
  if (is_signed) return __dp4a(int(weights), int(x), sum);
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(weights), "r"(x));
  return sum;
}

INLINE float add_bytes(Codec codec, const Item& item, const char* input, float sum) {
  const float4 about = at(input, 2);
  float products[2];
  UNROLLED (h, 2) {
    const uint4 x = at<uint4>(input, h);
    int product = 0;
    UNROLLED (i, 4) {
      const uint32_t weights = is_in_place(codec) && h == 1 ? element(item.low, i) & 0xf0f0f0f0
                                                            : item_bytes(codec, item, 4 * h + i);
      product = dot_bytes(codec.is_signed(), weights, element(x, i), product);
    }
    products[h] = float(product) * element(about, 2 * h);
    if (codec.zero != 0) products[h] -= codec.zero * element(about, 2 * h + 1);
  }
  const float2 low = item_scale(codec, item, 0), high = item_scale(codec, item, 1);
  sum = codec.split ? sum + low.x * products[0] + high.x * products[1]
                    : sum + low.x * (products[0] + products[1]);
  if (!codec.offset) return sum;
  return codec.split ? sum + low.y * about.y + high.y * about.w : sum + low.y * (about.y + about.w);
}

INLINE float add_floats(Codec codec, const Item& item, const char* input, float sum) {
  UNROLLED (i, 8)
    if (i < codec.item_weights() / 4) sum = dot(item_floats(codec, item, i), at(input, i), sum);
  return sum;
}

// Two neighbouring threads quantise 16 numbers.
INLINE void stage_bytes(const float4 (&x)[2], int eight, bool in_place, char* input) {
  // max() and the rounding would drop a NaN, which has to reach the logits. It is the largest as an integer.
  const int own = as<int>(peak_of(x[0], peak_of(x[1])) + 0 * sum_of(x[0] + x[1]));
  const float peak = as<float>(max(own, __shfl_xor_sync(kWarp, own, 1)));
  const float factor = peak > 1e-30F ? __fdividef(127, peak) : 0;
  uint32_t words[2];
  UNROLLED (i, 2) {
    const uint4 levels =
        as<uint4>(x[i] * factor + 12582912.0F);  // 1.5 * 2^23 leaves integers in the low bits
    words[i] =
        __byte_perm(__byte_perm(levels.x, levels.z, 0x40), __byte_perm(levels.y, levels.w, 0x40), 0x5410);
  }
  int sum = __dp4a(int(words[0]), 0x01010101, __dp4a(int(words[1]), 0x01010101, 0));
  sum += __shfl_xor_sync(kWarp, sum, 1);
  char* item = input + eight / 4 * kByteItem;
  at<uint2>(item, eight % 4) = {words[0], words[1]};
  at<float>(item, 8 + eight % 4) = peak * (1.0F / 127) *
                                   (eight % 2                    ? sum
                                    : in_place && eight % 4 == 2 ? 0.0625F
                                                                 : 1);
}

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
    if (column >= padded_width) return;
    if (bytes) return stage_bytes(x, column / 8, is_in_place(codec), input);
    UNROLLED (i, 2) at(input, column / 4 + i) = x[i];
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

  admit_next();
  const Matrix& matrix = matrix_of(in.matrices, blockIdx.x);
  const Codec any_codec = codec_of(matrix.format);
  // The shuffle tells the compiler that a warp agrees on it.
  const int warp = __shfl_sync(kWarp, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const auto group_at = [&](uint32_t block) {
    return int((matrix.groups >> in.gated) * block / matrix.blocks) << in.gated;
  };
  const int first_group = group_at(blockIdx.x - matrix.first_block);
  const int groups = group_at(blockIdx.x - matrix.first_block + 1) - first_group,
            chunks = (matrix.row_items + 7) / 8;
  const int run = ceil_div(groups * chunks, in.warps), count = min(run, groups * chunks - warp * run);
  if (groups == 0) return await_inputs();
  int group = warp * run / chunks, column = warp * run % chunks;

  char* input = reinterpret_cast<char*>(shared);
  char* ring = input + in.input_bytes + warp * in.ring_bytes;
  // A warp's sums for a group are at warp + group: both only rise along the run, so no two meet.
  auto* partial_sums = reinterpret_cast<float (*)[8]>(input + in.input_bytes + in.warps * in.ring_bytes);

  Feed feed(any_codec, matrix, first_group + group, column);
  for (int i = threadIdx.x * 8; in.norm.weight && i < in.matrices.width; i += blockDim.x * 8) {
    prefetch(in.norm.weight + i);
    if (in.norm.bias) prefetch(in.norm.bias + i);
    if (kBefore && in.before.weight) prefetch(in.before.weight + i);
  }
#pragma unroll 1
  for (int stage = 0; stage < stages(any_codec); ++stage) {
    if (stage < count) feed.copy(any_codec, matrix, ring + stage * stage_bytes(any_codec));
    end_copy_group();
  }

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

  // Neighbouring lanes have one item of two rows, so that they read the same input.
  const int row = lane / 8 * 2 + lane % 2, across = lane / 2 % 4;
  int last_indices[2];  // in a row's last chunk
  UNROLLED (j, 2)
    keep(last_indices[j] = item_index(matrix.row_items - (chunks - 1) * 8, row, j * 4 + across));

  await_inputs();
  const float own_squares = over_team<Sum>(stage_input<kBefore>(
      in, any_codec, chunks * 8 * any_codec.item_weights(), kBytes && any_codec.quantised(), input));
  if (lane == 0) squares[warp] = own_squares;
  float3 addends = int(threadIdx.x) < outputs ? load_addends(threadIdx.x) : float3{};
  __syncthreads();

  const auto stream = [&](Codec codec) {
    const bool bytes = kBytes && codec.quantised();
    const int item_input = bytes ? kByteItem : 4 * codec.item_weights();
    float sum = 0;
#pragma unroll 1
    for (int i = 0, stage = 0; i < count; ++i) {
      char* own = ring + stage * stage_bytes(codec);
      const char* planes[] = {own, own + stage_offset(codec, 1), own + stage_offset(codec, 2),
                              own + stage_offset(codec, 3)};
      const bool ends_row = column == chunks - 1;
      await_copies(stages(codec) - 1);
      __syncwarp();
      Item items[2];
      UNROLLED (j, 2)
        items[j] = load_item(codec, planes, ends_row ? last_indices[j] : j * 32 + row * 4 + across, row);
      UNROLLED (j, 2) {
        const char* x = input + (column * 8 + j * 4 + across) * item_input;
        sum = bytes ? add_bytes(codec, items[j], x, sum) : add_floats(codec, items[j], x, sum);
      }
      __syncwarp();
      if (i + stages(codec) < count) feed.copy(codec, matrix, own);
      end_copy_group();

      stage = stage + 1 == stages(codec) ? 0 : stage + 1;
      ++column;
      if (ends_row || i + 1 == count) {
        sum += __shfl_xor_sync(kWarp, sum, 2);
        sum += __shfl_xor_sync(kWarp, sum, 4);
        if (across == 0) partial_sums[warp + group][row] = sum;
        sum = 0, column = 0, ++group;
      }
    }
  };
  if constexpr (kBytes)
    with_format(matrix.format, [&](auto format) { stream(codec_of(format.value)); });
  else if (matrix.format == Format::kF32)
    stream(codec_of(Format::kF32));
  else
    stream(any_codec);

  float scale = 1;
  if (in.norm.weight && !in.norm.centred && !in.norm.bias)
    scale = rsqrtf(over_team<Sum>(lane < in.warps ? squares[lane] : 0) / in.matrices.width + in.norm.epsilon);
  const float per_run = __fdividef(1, run);
  const auto row_sum = [&](int local_row) {
    const int own = local_row / 8, last = int((own * chunks + chunks - 0.5F) * per_run);
    float sum = 0;
    for (int i = int((own * chunks + 0.5F) * per_run); i <= last; ++i)
      sum += partial_sums[i + own][local_row % 8];
    return sum * scale;
  };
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
    return int64_t(it.groups) * ceil_div(it.row_items, 8) * stage_bytes(codec_of(it.format));
  };
  int64_t bytes = 0;
  int chunks = 0;
  kernel.input_bytes = 0;
  for (const Matrix& matrix : matrices) {
    const Codec codec = codec_of(matrix.format);
    const int item_input = kernel.bytes && codec.quantised() ? kByteItem : 4 * codec.item_weights();
    bytes += bytes_of(matrix);
    chunks = std::max(chunks, ceil_div(matrix.row_items, 8));
    kernel.input_bytes = std::max(kernel.input_bytes, round_up(matrix.row_items, 8) * item_input);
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

  const int all_chunks = block_groups * chunks;
  for (kernel.warps = std::clamp(all_chunks, 4, kMostWarps); kernel.warps >= 4; --kernel.warps) {
    kernel.ring_bytes = 0;
    for (const Matrix& matrix : matrices) {
      const Codec codec = codec_of(matrix.format);
      const int used = std::min(stages(codec), ceil_div(all_chunks, kernel.warps));
      kernel.ring_bytes = std::max(kernel.ring_bytes, used * stage_bytes(codec));
    }
    kernel.shared_bytes = kernel.input_bytes + kernel.warps * (kernel.ring_bytes + 32) + block_groups * 32;
    // A few warps are worth giving up, to leave the next kernel its half of the core.
    const bool shares =
        card.overlaps &&
        kernel.shared_bytes - (kernel.warps - kFewestSharingWarps) * kernel.ring_bytes <= in_halves(card, 0);
    if (kernel.shared_bytes <= (shares ? in_halves(card, 0) : card.shared_bytes)) return true;
  }
  return false;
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

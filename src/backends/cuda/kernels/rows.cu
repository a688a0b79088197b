// The kernels that work a row at a time, and those that only move memory.
#include <bit>

#include "backends/cuda/kernels/source.cuh"
#include "backends/cuda/kernels/weights.cuh"

namespace plancha::cuda {
namespace {

constexpr int kThreads = 256;

INLINE int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }
INLINE int thread_count() { return gridDim.x * blockDim.x; }

__global__ void begin(BeginKernel in) {
  const uint4 header = in.source[0];  // the vectors in use, and the step's serial number
  // Each read crosses the bus, so the part whose size is known does not wait for the header.
  int i = thread_index();
  for (; i < in.fixed_vectors; i += thread_count()) in.tables[i] = in.source[i];
  for (; i < header.x; i += thread_count()) in.tables[i] = in.source[i];
  if (thread_index() == 0) in.control->serial = header.y;
}

__global__ void copy_pages(CopyPagesKernel in) {
  if (is_void(in.control)) return;
  for (int copy = 0; copy < in.count; ++copy) {
    const auto* from = reinterpret_cast<const uint4*>(in.pairs[copy].x);
    auto* to = reinterpret_cast<uint4*>(in.pairs[copy].y);
    for (int i = thread_index(); i < in.vectors; i += thread_count()) to[i] = from[i];
  }
}

__global__ void stream_through(StreamKernel in) {
  uint32_t bits = 0;
#pragma unroll 4
  for (int i = thread_index(); i < in.vectors; i += thread_count()) {
    const uint4 words = in.source[i];
    bits ^= words.x ^ words.y ^ words.z ^ words.w;
  }
  if (bits == 0x12345678) in.source->x = bits;  // keeps the loads alive
}

// A thread for four columns of a token.
__global__ void embed(const __grid_constant__ EmbedKernel in) {
  admit_next();
  const int vectors = in.stride / 4, token = thread_index() / vectors, vector = thread_index() % vectors;
  const gpu::RowEntry about = in.rows[min(token, in.tokens - 1)];
  await_inputs();
  if (token >= in.tokens) return;
  float4 sum = splat(0);
#pragma unroll 1
  for (int kind = 0; kind < 3; ++kind) {
    const Matrix& table = in.tables.each[kind];
    if (table.groups == 0) continue;
    int row = kind == 0 ? about.token : kind == 1 ? about.position : about.token_type;
    if (row < 0) row = in.control->sampled[-1 - row];
    const int item_vectors = table.codec.item_weights() / 4;
    const float4 x = load_floats(table, row / 8, row % 8, vector / item_vectors, vector % item_vectors);
    sum = sum + x * (kind == 0 ? in.scale : 1);
  }
  at(in.result, thread_index()) = sum;
}

// A block for 32 columns of an output; its warps divide the rows.
__global__ void select(SelectKernel in) {
  __shared__ float pooled[kThreads / 32][32];
  admit_next();
  const Output output = in.outputs[blockIdx.x];
  const int lane = threadIdx.x % 32, column = min(int(blockIdx.y) * 32 + lane, in.stride - 1);
  const auto pool = [&](float a, float b) { return in.maximum ? fmaxf(a, b) : a + b; };
  float own = in.maximum ? -INFINITY : 0;
  await_inputs();
#pragma unroll 4
  for (int row = threadIdx.x / 32; row < output.rows; row += kThreads / 32)
    own = pool(own, in.source[size_t(output.first_row + row) * in.stride + column]);
  pooled[threadIdx.x / 32][lane] = own;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  for (int warp = 1; warp < kThreads / 32; ++warp) own = pool(own, pooled[warp][lane]);
  in.result[size_t(blockIdx.x) * in.stride + column] = in.maximum ? own : own / output.rows;
}

// A block for an output.
__global__ void join_rows(SelectKernel in) {
  admit_next();
  const Output output = in.outputs[blockIdx.x];
  const int source_stride = round_up(in.joined_width, 4);
  await_inputs();
#pragma unroll 4
  for (int column = threadIdx.x; column < in.stride; column += kThreads) {
    const int row = column / in.joined_width;
    const size_t from = size_t(output.first_row + row) * source_stride + column % in.joined_width;
    in.result[size_t(blockIdx.x) * in.stride + column] = row < output.rows ? in.source[from] : 0;
  }
}

// A thread for four columns.
__global__ void map(MapKernel in) {
  admit_next();
  const int row = thread_index() / (in.stride / 4), column = thread_index() % (in.stride / 4) * 4;
  await_inputs();
  if (row >= in.rows) return;
  const auto banned = [&](float value) { return in.bans && value == -INFINITY ? kBannedLogit : value; };
  const auto gathered = [&](int i) {
    return in.source[size_t(row) * in.stride + int(in.columns[column + i])];
  };
  const float4 read =
      in.columns ? float4{gathered(0), gathered(1), gathered(2), gathered(3)} : at(in.source, thread_index());
  float4 x[] = {float4{banned(read.x), banned(read.y), banned(read.z), banned(read.w)} * in.in_scale};
  activate_all(in.activation, x);
  float4 y = x[0] * in.scale;
  if (in.vector) y = y * at(in.vector + column);
  if (in.factor) y = y * at(in.factor + size_t(row) * in.factor_stride + column);
  at(in.result, thread_index()) = in.addend ? y + at(in.addend, thread_index()) : y;
}

// From one large product's f16 to the next one's. A thread has eight columns of kRows rows; the last rows
// come first, as they may still be in the cache.
template <int kRows, bool kGated>
__global__ void __launch_bounds__(kThreads, 4) finish_halves(FinishKernel in) {
  admit_next();
  const unsigned eights = in.width / 8;
  const int last = in.rows - 1 - int(thread_index() / eights) * kRows, column = thread_index() % eights * 8;
  const auto row_of = [&](int i) { return max(last - i, 0); };
  await_inputs();
  const int start = in.interleaved ? 2 * column : column;
  const Eights<kRows> sums(in.source, start, row_of),
      ups(in.source, start + (kGated ? in.up_offset : 0), row_of);
  float peak = fmaxf(sums.peak(), kGated ? ups.peak() : 0);
  UNROLLED (i, kRows) {
    float4 x[] = {sums.four(i, 0), sums.four(i, 1)};
    activate_all(in.activation, x);
    if (kGated)
      UNROLLED (side, 2) x[side] = x[side] * ups.four(i, side);
    peak = peak_of(x[0], peak_of(x[1], peak));
    if (i <= last) at<uint4>(in.result.data, size_t(last - i) * eights + column / 8) = to_halves(x[0], x[1]);
  }
  check_range(in.control, peak);
}

// A thread for eight columns.
template <bool kRagged>
__global__ void finish(FinishKernel in) {
  admit_next();
  const unsigned eights = (in.width + 7) / 8;
  const int row = thread_index() / eights, column = thread_index() % eights * 8, count = in.width - column;
  await_inputs();
  if (row >= in.rows) return;
  const auto load_eight = [&](const Source& source, int start, float4(&x)[2]) {
    load(source, {{row, start, count}, {row, start + 4, count - 4}}, kRagged, x, in.control);
  };
  const int start = in.interleaved ? 2 * column : column;
  float4 x[2], other[2];
  load_eight(in.source, start, x);
  if (in.up_offset != 0) load_eight(in.source, start + in.up_offset, other);
  activate_all(in.activation, x);
  if (in.up_offset != 0)
    UNROLLED (i, 2) x[i] = x[i] * other[i];
  if (in.residual) {
    load_eight({in.residual, round_up(in.width, 4)}, column, other);
    UNROLLED (i, 2) x[i] = x[i] + other[i];
  }
  if (in.result.halves) {
    check_range(in.control, peak_of(x[0], peak_of(x[1])));
    at<uint4>(in.result.data, thread_index()) = to_halves(x[0], x[1]);
  } else {
    UNROLLED (i, 2) store(in.result, {row, column + 4 * i, count - 4 * i}, false, x[i]);
  }
}

// The last rows come first here too. The threads along x share a row, and hold kHeld vectors each. Unless
// `kUsual`, a longer row is read again for each pass, and rows may be ragged or scaled.
template <int kHeld, bool kUsual, class Arguments>
__global__ void __launch_bounds__(1024) norm(Arguments in) {
  admit_next();
  const int row = max(in.rows - 1 - int(blockIdx.x * blockDim.y + threadIdx.y), 0),
            stride = round_up(in.width, 4);
  const bool ragged = !kUsual && in.width % 4 != 0;
  const auto place = [&](int i) {
    const int column = 4 * (i * blockDim.x + threadIdx.x);
    return Place{row, column, in.width - column};
  };
  if (in.norm.weight && place(0).count > 0) prefetch(in.norm.weight + place(0).column);
  constexpr bool kAdds = std::is_same_v<Arguments, AddingNormKernel>;
  if constexpr (kAdds)
    if (in.addend_norm.weight && place(0).count > 0) prefetch(in.addend_norm.weight + place(0).column);
  await_inputs();

  float4 x[kHeld];
  const auto fetch = [&](int start) {
    Place places[kHeld];
    float4 residual[kHeld];
    UNROLLED (i, kHeld) {
      places[i] = place(start + i);
      const bool adds = in.residual && places[i].count > 0;
      residual[i] = adds ? at(in.residual + size_t(row) * stride + places[i].column) : splat(0);
    }
    load(in.source, places, ragged, x, in.control);
    UNROLLED (i, kHeld) x[i] = x[i] + (ragged ? first(residual[i], places[i].count) : residual[i]);
  };
  const int rounds = kUsual ? 1 : ceil_div(in.width, 4 * kHeld * blockDim.x);
  float mean = 0, factor = 1, shrink = 1;
  const auto normed = [&](float4 value, Place it) {
    if (!in.norm.weight || it.count <= 0) return value;
    value = (value + -mean) * factor * at(in.norm.weight + it.column);
    return in.norm.bias ? value + at(in.norm.bias + it.column) : value;  // both are padded with zeros
  };
  enum Pass { kMean, kSpread, kPeak, kWrite };
  if (rounds == 1) fetch(0);
  [[maybe_unused]] float addend_factor = 1;
  if constexpr (kAdds) {
    if (in.addend_norm.weight) {
      float squares = 0;
#pragma unroll 1
      for (int i = 0; place(i).count > 0; ++i) {
        const float4 addend = first(at(in.addend + size_t(row) * stride + place(i).column), place(i).count);
        squares = dot(addend, addend, squares);
      }
      addend_factor = rsqrtf(over_block<Sum>(squares) / in.width + in.addend_norm.epsilon);
    }
  }
  UNROLLED (pass, kWrite + 1) {
    if (pass == kMean     ? !in.norm.centred
        : pass == kSpread ? !in.norm.weight
                          : pass == kPeak && (kUsual || !in.row_scales))
      continue;
    float total = 0;
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
      if (rounds > 1) fetch(round * kHeld);
      const auto own = [&](int i) { return place(round * kHeld + i); };
      if (pass == kMean) {
        UNROLLED (i, kHeld) total += sum_of(x[i]);
      } else if (pass == kSpread) {
        UNROLLED (i, kHeld) {
          const float4 centred = ragged ? first(x[i] + -mean, own(i).count) : x[i] + -mean;
          if (own(i).count > 0) total = dot(centred, centred, total);
        }
      } else {
        float4 y[kHeld];
        UNROLLED (i, kHeld) {
          y[i] = normed(x[i], own(i));
          if constexpr (kAdds) {
            if (in.addend && own(i).count > 0) {
              float4 addend = first(at(in.addend + size_t(row) * stride + own(i).column), own(i).count);
              if (in.addend_norm.weight)
                addend = addend * addend_factor * at(in.addend_norm.weight + own(i).column);
              y[i] = y[i] + addend;
            }
            y[i] = y[i] * in.scale;
          }
          total = peak_of(y[i], total);
        }
        if (pass == kPeak) continue;
        UNROLLED (i, kHeld) {
          const Place it = own(i);
          if (in.sum) store({in.sum, stride}, it, false, x[i]);
          if (in.floats) store({in.floats, stride}, it, false, y[i]);
          const Place padded{row, it.column, in.halves.stride - it.column};
          if (in.halves.data) store({in.halves.data, in.halves.stride, true}, padded, false, y[i] * shrink);
        }
      }
    }
    if (pass <= kSpread) total = over_block<Sum>(total) * reciprocal(in.width);
    if (pass == kMean) mean = total;
    if (pass == kSpread) factor = rsqrtf(total + in.norm.epsilon);
    if (pass == kPeak) {
      const float scale = as<float>(as<uint32_t>(fmaxf(over_block<Max>(total), 1e-20F)) & 0x7f800000) / 1024;
      if (threadIdx.x == 0) in.row_scales[row] = scale;
      shrink = 1 / scale;
    }
    if (pass == kWrite && in.halves.data) check_range(in.control, total * shrink);
  }
}

// A warp for each tile.
__global__ void __launch_bounds__(kThreads) unpack(const __grid_constant__ UnpackKernel in) {
  __shared__ uint4 turned[kThreads / 32][8][17];
  admit_next();
  const Matrix& matrix = in.matrix;
  const int lane = threadIdx.x % 32, tiles = ceil_div(matrix.row_items, 4),
            tile = thread_index() / 32 % tiles;
  const int group =
      min(max(in.first - matrix.first_column, 0) / 8 + thread_index() / 32 / tiles, matrix.groups - 1);
  const int index = tile * 4 + lane % 4;
  // Where a row of the group goes, if it is wanted. `count` is 0 if not.
  const auto place = [&](int row, int column) {
    const int own = group * 8 + row, target = matrix.first_column + own;
    const bool wanted = own < matrix.columns && target >= in.first && target < in.end;
    return Place{target - in.first, column, wanted ? in.result.stride - column : 0};
  };
  const auto put = [&](Place it, uint4 halves) {
    if (it.count > 0) at<uint4>(in.result.data, (size_t(it.row) * in.result.stride + it.column) / 8) = halves;
  };
  if (in.result.halves) {
    with_format(matrix.format, [&](auto format) {
      constexpr Codec kCodec = codec_of(format.value);
      const Item item = load_item(format, matrix, group, lane / 4, index, matrix.points);
      await_inputs();
      if constexpr (!kCodec.quantised())
        put(place(lane / 4, index * 8), item_halves(format, item, 0));
      else
        UNROLLED (i, 4) turned[threadIdx.x / 32][lane / 4][lane % 4 * 4 + i] = item_halves(format, item, i);
    });
    __syncwarp();
    if (matrix.format > Format::kBF16)
      UNROLLED (i, 4) {  // sixteen lanes write a row's 256 bytes together
        const int row = 2 * i + lane / 16;
        put(place(row, tile * 128 + lane % 16 * 8), turned[threadIdx.x / 32][row][lane % 16]);
      }
  } else {
    await_inputs();
    const int weights = matrix.codec.item_weights();
#pragma unroll 1
    for (int i = 0; i < weights / 4; ++i)
      store(in.result, place(lane / 4, index * weights + 4 * i), false,
            load_floats(matrix, group, lane / 4, index, i));
  }
  if (in.bias && tile == 0 && lane < 8 && place(lane, 0).count > 0)
    in.bias[matrix.first_column + group * 8 + lane] = matrix.bias ? matrix.bias[group * 8 + lane] : 0;
}

int blocks_for(int64_t threads) { return int(ceil_div(threads, kThreads)); }

}  // namespace

// Kernels read the tables and older pages before they wait, so nothing starts early behind these two.
void launch(Stream& stream, const BeginKernel& kernel) {
  stream.chained = false;
  run(stream, begin, std::min(blocks_for(kernel.fixed_vectors) + 4, stream.card.cores), kThreads, 0, kernel);
  stream.chained = false;
}

void launch(Stream& stream, const CopyPagesKernel& kernel) {
  run(stream, copy_pages, 4 * stream.card.cores, kThreads, 0, kernel);
  stream.chained = false;
}

void launch(Stream& stream, const StreamKernel& kernel) {
  stream.chained = false;
  run(stream, stream_through, 8 * stream.card.cores, kThreads, 0, kernel);
}

void launch(Stream& stream, const MapKernel& kernel) {
  run(stream, map, blocks_for(int64_t(kernel.rows) * kernel.stride / 4), kThreads, 0, kernel);
}

void launch(Stream& stream, const EmbedKernel& kernel) {
  run(stream, embed, blocks_for(int64_t(kernel.tokens) * kernel.stride / 4), kThreads, 0, kernel);
}

void launch(Stream& stream, const SelectKernel& kernel) {
  if (kernel.joined_width != 0) return run(stream, join_rows, kernel.count, kThreads, 0, kernel);
  run(stream, select, dim3(kernel.count, ceil_div(kernel.stride, 32)), kThreads, 0, kernel);
}

void launch(Stream& stream, const FinishKernel& kernel) {
  if (kernel.source.halves && kernel.result.halves && !kernel.residual && kernel.width % 8 == 0) {
    const bool gated = kernel.up_offset != 0;
    return run(stream, gated ? finish_halves<2, true> : finish_halves<4, false>,
               blocks_for(int64_t(ceil_div(kernel.rows, gated ? 2 : 4)) * kernel.width / 8), kThreads, 0,
               kernel);
  }
  run(stream, kernel.width % 4 != 0 ? finish<true> : finish<false>,
      blocks_for(int64_t(kernel.rows) * ceil_div(kernel.width, 8)), kThreads, 0, kernel);
}

void launch(Stream& stream, const AddingNormKernel& kernel) {
  // Few rows get all the threads that they can use, which shortens the wait.
  const int vectors = round_up(kernel.width, 8) / 4;
  const bool usual = kernel.width % 4 == 0 && !kernel.row_scales && vectors <= 3 * 1024;
  const bool few = !usual || (kernel.rows <= stream.card.cores && vectors <= 1024);
  const int threads = std::min(round_up(ceil_div(vectors, few ? 1 : 3), 32), 1024),
            rows = threads == 32 ? 4 : 1;
  const auto start = [&]<class Arguments>(const Arguments& arguments) {
    run(stream,
        !usual ? norm<1, false, Arguments>
        : few  ? norm<1, true, Arguments>
               : norm<3, true, Arguments>,
        ceil_div(kernel.rows, rows), dim3(threads, rows), 0, arguments);
  };
  kernel.addend || kernel.scale != 1 ? start(kernel) : start(static_cast<const NormKernel&>(kernel));
}

void launch(Stream& stream, const UnpackKernel& kernel) {
  const Matrix& matrix = kernel.matrix;
  const int first = std::max(kernel.first - matrix.first_column, 0) / 8;
  const int end = ceil_div(std::min(kernel.end - matrix.first_column, matrix.columns), 8);
  run(stream, unpack, blocks_for(int64_t(end - first) * ceil_div(matrix.row_items, 4) * 32), kThreads, 0,
      kernel);
}

int kernel_architecture() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, begin), "loading kernels");
  return attributes.ptxVersion;
}

}  // namespace plancha::cuda

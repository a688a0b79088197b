// A grouped product whose experts have a few pairs each, so that it is bound by memory. Warps work apart.
// Each streams *couples* of groups through a ring, as the matvec does, and reads its input through the first
// cache.
#include <bit>

#include "backends/cuda/expert_kernels.h"
#include "backends/cuda/kernels/matvec.cuh"

namespace plancha::cuda {
namespace {

constexpr int kWarps = 4, kWarpChunks = 8;

__device__ const uint4 kZeros[4] = {};  // the input past the end of a row

constexpr int couple_stages(Codec codec) { return stage_bytes(codec) <= 1280 ? 3 : 2; }
constexpr int ring_bytes(Codec codec) { return 2 * stage_bytes(codec) * couple_stages(codec); }

// `sums` are laid out as multiply_add() has them, for this lane's two `pairs`, which are -1 if absent.
INLINE void store_couple(const MatmulKernel& in, int expert, int group, int2 pairs, float4 sums) {
  const Matrix& matrix = in.matrices.each[0];
  const Gating& gating = in.grouping.gating;
  const int row = threadIdx.x % 32 / 4, column = (group * 8 >> gating.interleaved) + row;
  const auto pair_of = [&](int i) { return i % 2 == 0 ? pairs.x : pairs.y; };
  const auto exists = [&](int i) {
    return pair_of(i) >= 0 && column + i / 2 * 8 < in.stride && (i < 2 || !gating.interleaved);
  };
  const auto place = [&](int i) { return size_t(pair_of(i)) * in.stride + column + i / 2 * 8; };
  if (in.row_scales) {
    const auto scale = [&](int pair) { return in.row_scales[max(pair, 0) / in.grouping.row_pairs]; };
    sums = sums * float4{scale(pairs.x), scale(pairs.y), scale(pairs.x), scale(pairs.y)};
  }
  if (matrix.bias) {
    const float* bias = matrix.bias + (expert * matrix.groups + group) * 8 + row;
    sums = sums + float4{bias[0], bias[0], bias[8], bias[8]};
  }
  float4 x[] = {sums};
  if (gating.gates) {
    const auto gate = [&](int i) { return exists(i) ? gating.gates[place(i)] : 0; };
    x[0] = {gate(0), gate(1), gate(2), gate(3)};
  }
  apply(gating, x, {gating.interleaved ? float4{sums.z, sums.w} : sums});
  float peak = 0;
  UNROLLED (i, 4) {
    if (!exists(i)) continue;
    if (in.grouping.halves)
      at<half>(in.result, place(i)) = half(element(x[0], i)), peak = fmaxf(peak, fabsf(element(x[0], i)));
    else
      at<float>(in.result, place(i)) = element(x[0], i);
  }
  check_range(in.control, peak);
}

__global__ void __launch_bounds__(32 * kWarps, 5)
    narrow_matmul(const __grid_constant__ NarrowMatmulKernel in) {
  extern __shared__ uint4 shared[];  // a grid's table, then the rings
  const Matrix& matrix = in.matrices.each[0];
  const int warp = __shfl_sync(kWarp, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int chunks = ceil_div(matrix.row_items, 8), first = (blockIdx.x * kWarps + warp) * in.warp_couples;
  const int couples = min(in.warp_couples, matrix.groups / 2 - first);
  char* ring = reinterpret_cast<char*>(shared) + matrix.codec.grid.table_bytes() + warp * in.ring_bytes;
  admit_next();
  await_inputs();
  const Tile tile = in.grouping.tiles[blockIdx.y];
  const int listed = in.grouping.pairs[blockIdx.y * kNarrowTilePairs + lane / 4];
  if (tile.pairs == 0) return;

  Feed feed(matrix.codec, matrix, 2 * first, 0);
  feed.move(tile.expert * in.grouping.expert_bytes);
  int uncopied = couples * chunks;
  const auto copy = [&](Codec codec, char* stage) {
    if (uncopied-- > 0) {
      Feed lower = feed;
      lower.eighth += matrix.row_items;
      feed.copy(codec, matrix, stage), lower.copy(codec, matrix, stage + stage_bytes(codec));
      if (feed.items_left == matrix.row_items) feed.eighth = lower.eighth;
    }
    end_copy_group();
  };
#pragma unroll 1
  for (int stage = 0; stage < couple_stages(matrix.codec); ++stage)
    copy(matrix.codec, ring + 2 * stage * stage_bytes(matrix.codec));
  if (matrix.codec.grid) stage_table(matrix, shared), __syncthreads();

  // The tile's empty places repeat its first pair's input.
  const int own = lane / 4 < tile.pairs ? listed : -1, lead = __shfl_sync(kWarp, own, 0);
  const int2 pairs = {__shfl_sync(kWarp, own, lane % 4 * 8), __shfl_sync(kWarp, own, lane % 4 * 8 + 4)};
  const uint4* input =
      &at<uint4>(in.source, size_t((own < 0 ? lead : own) / in.grouping.row_pairs) * (in.source_stride / 8));
  int last_indices[2];  // in a row's last chunk
  UNROLLED (j, 2)
    keep(last_indices[j] = item_index(matrix.row_items - (chunks - 1) * 8, lane / 4, j * 4 + lane % 4));

#pragma unroll 1
  for (int couple = 0, stage = 0; couple < couples; ++couple) {
    float sums[2][4] = {};
    with_format(matrix.format, [&](auto format) {
      constexpr Codec kCodec = codec_of(format.value);
      constexpr int kSlabs = kCodec.item_weights() / 8, kBytes = stage_bytes(kCodec);
#pragma unroll 1
      for (int chunk = 0; chunk < chunks; ++chunk) {
        char* staged = ring + 2 * stage * kBytes;
        uint4 x[2][kSlabs];
        UNROLLED (j, 2) {
          const int item = chunk * 8 + j * 4 + lane % 4;
          const uint4* from = item < matrix.row_items ? input + item * kSlabs : kZeros;
          UNROLLED (slab, kSlabs) x[j][slab] = __ldca(from + slab);
        }
        await_copies(couple_stages(kCodec) - 1);
        __syncwarp();
        UNROLLED (j, 2) {
          Item items[2];
          UNROLLED (side, 2) {
            const char* start = staged + side * kBytes;
            const char* planes[] = {start, start + stage_offset(kCodec, 1), start + stage_offset(kCodec, 2),
                                    start + stage_offset(kCodec, 3)};
            items[side] = load_item(format, planes, chunk == chunks - 1 ? last_indices[j] : j * 32 + lane,
                                    lane / 4, &shared->x);
          }
          UNROLLED (slab, kSlabs) {
            const uint4 upper = item_halves(format, items[0], slab),
                        lower = item_halves(format, items[1], slab);
            multiply_add({upper.x, lower.x, upper.y, lower.y}, {x[j][slab].x, x[j][slab].y}, sums[0]);
            multiply_add({upper.z, lower.z, upper.w, lower.w}, {x[j][slab].z, x[j][slab].w}, sums[1]);
          }
        }
        __syncwarp();
        copy(kCodec, staged);
        stage = stage + 1 == couple_stages(kCodec) ? 0 : stage + 1;
      }
    });
    store_couple(
        in, tile.expert, 2 * (first + couple), pairs,
        {sums[0][0] + sums[1][0], sums[0][1] + sums[1][1], sums[0][2] + sums[1][2], sums[0][3] + sums[1][3]});
  }
}

}  // namespace

void launch(Stream& stream, NarrowMatmulKernel kernel) {
  const Matrix& matrix = kernel.matrices.each[0];
  // A warp with short rows takes several couples, so that its start counts for less.
  kernel.warp_couples = std::bit_floor(unsigned(std::max(kWarpChunks / ceil_div(matrix.row_items, 8), 1)));
  kernel.ring_bytes = ring_bytes(matrix.codec);
  run(stream, narrow_matmul,
      dim3(ceil_div(matrix.groups / 2, kWarps * kernel.warp_couples), kernel.grouping.tile_count),
      32 * kWarps, table_bytes(kernel.matrices) + kWarps * kernel.ring_bytes, kernel);
}

}  // namespace plancha::cuda

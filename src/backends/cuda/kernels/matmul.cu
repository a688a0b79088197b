// Products of a few rows, on any card's tensor cores.
#include "backends/cuda/expert_kernels.h"
#include "backends/cuda/kernels/matmul.cuh"

namespace plancha::cuda {
namespace {

constexpr int kThreads = 128, kMostParts = 8, kBlockGroups = kThreads / 32 * kWarpGroups;
constexpr int kPitch = 20;  // pieces of eight numbers from token to token, which spreads them over the banks

int tile_tokens(const MatmulKernel& in) {
  return in.tokens <= 16 ? 16 : in.tokens <= 32 || !has_every_tile(in.matrices) ? 32 : 64;
}

template <int kTokens>
__global__ void __launch_bounds__(kThreads, kTokens == 16 ? 4 : 3)
    matmul(const __grid_constant__ MatmulKernel in) {
  __shared__ uint4 staged[2][kTokens][kPitch];  // [slab][lane % 4]
  __shared__ Members<kTokens> members;
  extern __shared__ uint4 table[];
  Matrix matrix = matrix_of(in.matrices, blockIdx.x);
  const Tile tile = take_tile(in, blockIdx.y, members, matrix);
  if (tile.pairs == 0) return;
  const int lane = threadIdx.x % 32;
  const int first_group = (blockIdx.x - matrix.first_block) * kBlockGroups + threadIdx.x / 32 * kWarpGroups;
  const int steps = ceil_div(in.matrices.width, step_columns(matrix.codec));
  const int begin = steps * blockIdx.z / gridDim.z, end = steps * (blockIdx.z + 1) / gridDim.z;

  float4 sums[kWarpGroups / 2][kTokens / 8] = {};
  stage_table(matrix, table);
  with_format<kTokens == 64>(matrix.format, [&](auto format) {
    constexpr Codec kCodec = codec_of(format.value);
    constexpr int kTiles = kCodec.quantised() ? 1 : 2, kSlabs = step_columns(kCodec) / 32,
                  kPieces = 4 * kSlabs;
    const auto copy_input = [&](int step) {
      const int piece = threadIdx.x % kPieces, column = (step * kPieces + piece) * 8;
      UNROLLED (i, kTokens * kPieces / kThreads) {
        const int token = (i * kThreads + threadIdx.x) / kPieces;
        start_copy(
            &staged[step % 2][token][kCodec.quantised() ? piece % 4 * 4 + piece / 4 : piece],
            static_cast<const half*>(in.source) + size_t(members.rows[token]) * in.source_stride + column,
            token < tile.pairs && column < in.source_stride);
      }
      end_copy_group();
    };
    Item next[kTiles][kWarpGroups];
    const auto load_weights = [&](int step) {
      UNROLLED (t, kTiles)
        UNROLLED (g, kWarpGroups) {
          const int group = min(first_group + g, matrix.groups - 1);
          next[t][g] =
              load_item(format, matrix, group, lane / 4, (step * kTiles + t) * 4 + lane % 4, &table->x);
        }
    };
    load_weights(begin);
    __syncthreads();
    await_inputs();
    copy_input(begin);
#pragma unroll 1
    for (int step = begin; step < end; ++step) {
      Item items[kTiles][kWarpGroups];
      UNROLLED (t, kTiles)
        UNROLLED (g, kWarpGroups) items[t][g] = next[t][g];
      await_copies(0);
      __syncthreads();
      if (step + 1 < end) copy_input(step + 1), load_weights(step + 1);
      UNROLLED (slab, kSlabs) {
        uint4 w[kWarpGroups];
        UNROLLED (g, kWarpGroups) w[g] = item_halves(format, items[slab % kTiles][g], slab);
        UNROLLED (e, kTokens / 8) {
          const uint4 x = staged[step % 2][e * 8 + lane / 4][slab * 4 + lane % 4];
          UNROLLED (r, kWarpGroups / 2) {
            const uint4 upper = w[2 * r], lower = w[2 * r + 1];
            auto& four = reinterpret_cast<float (&)[4]>(sums[r][e]);
            multiply_add({upper.x, lower.x, upper.y, lower.y}, {x.x, x.y}, four);
            multiply_add({upper.z, lower.z, upper.w, lower.w}, {x.z, x.w}, four);
          }
        }
      }
    }
  });
  admit_next();
  await_copies(0);

  static_assert(sizeof staged >= kThreads / 32 * kTokens * sizeof(TokenSums));
  __syncthreads();
  store_sums(in, matrix, first_group, tile, members, sums, reinterpret_cast<TokenSums*>(staged));
}

// A grouped product in float32. The four lanes of a row divide its items.
__global__ void __launch_bounds__(kThreads) float_matmul(const __grid_constant__ MatmulKernel in) {
  __shared__ Members<kNarrowTilePairs> members;
  __shared__ __align__(16) TokenSums turned[kThreads / 32][kNarrowTilePairs];
  Matrix matrix = in.matrices.each[0];
  const Tile tile = take_tile(in, blockIdx.x, members, matrix);
  if (tile.pairs == 0) return;
  __syncthreads();
  const Codec codec = matrix.codec;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, width = in.matrices.width;
  const int first_group = blockIdx.y * kBlockGroups + warp * kWarpGroups;
  float sums[kNarrowTilePairs][kWarpGroups] = {};
  for (int index = lane % 4; index < matrix.row_items; index += 4) {
#pragma unroll 1
    for (int i = 0, column = index * codec.item_weights(); i < codec.item_weights() / 4 && column < width;
         ++i, column += 4) {
      float4 weights[kWarpGroups];
      UNROLLED (g, kWarpGroups)
        weights[g] = load_floats(matrix, min(first_group + g, matrix.groups - 1), lane / 4, index, i);
      UNROLLED (token, kNarrowTilePairs) {
        float4 x = at(in.source, (size_t(members.rows[token]) * in.source_stride + column) / 4);
        if (width % 4 != 0) x = first(x, width - column);
        UNROLLED (g, kWarpGroups) sums[token][g] = dot(weights[g], x, sums[token][g]);
      }
    }
  }
  UNROLLED (token, kNarrowTilePairs)
    UNROLLED (g, kWarpGroups) turned[warp][token][g * 8 + lane / 4] = over_team<Sum>(sums[token][g], 4);
  __syncwarp();
  store_pairs(in, first_group, tile, members, turned[warp]);
}

}  // namespace

void fit(const Card& card, MatmulKernel& kernel) {
  if (fit_teams(card, kernel)) return;
  kernel.blocks = assign_blocks(kernel.matrices, kThreads);
  kernel.parts = 1;
  if (is_grouped(kernel)) return;
  const int tile = tile_tokens(kernel), blocks = kernel.blocks * ceil_div(kernel.tokens, tile);
  const int resident = card.cores * (tile == 16 ? 4 : 3);
  kernel.parts = std::clamp(std::min(resident / blocks, kernel.matrices.width / 128), 1, kMostParts);
}

void launch(Stream& stream, const MatmulKernel& kernel) {
  if (kernel.arranged_bytes != 0) return launch_teams(stream, kernel);
  const int tile = is_grouped(kernel) ? kernel.grouping.tile_pairs : tile_tokens(kernel);
  run(stream,
      tile == 16   ? matmul<16>
      : tile == 32 ? matmul<32>
                   : matmul<64>,
      dim3(kernel.blocks, ceil_div(kernel.tokens, tile), kernel.parts), kThreads,
      table_bytes(kernel.matrices), kernel);
}

void launch(Stream& stream, const FloatMatmulKernel& kernel) {
  run<MatmulKernel>(stream, float_matmul,
                    dim3(kernel.grouping.tile_count, ceil_div(kernel.matrices.each[0].groups, kBlockGroups)),
                    kThreads, 0, kernel);
}

}  // namespace plancha::cuda

#pragma once

#include <span>

#include "backends/cuda/kernels/weights.cuh"

// What the two products that decode their own weights share. Each warp decodes 32 rows straight into operand
// registers; only the input passes through shared memory. A *slab* is the 32 columns that the four lanes of a
// row decode at one time. Blocks along z divide the width.
namespace plancha::cuda {

constexpr int kWarpGroups = 4;

constexpr int step_columns(Codec codec) { return codec.quantised() ? 128 : 64; }

/// Returns how many blocks it takes to cover the matrices' rows.
inline int assign_blocks(Matrices& matrices, int threads) {
  int blocks = 0;
  for (Matrix& matrix : std::span(matrices.each, matrices.count)) {
    matrix.first_block = blocks;
    blocks += ceil_div(matrix.groups, threads / 32 * kWarpGroups);
  }
  return blocks;
}

constexpr bool is_grouped(const MatmulKernel& in) { return in.grouping.tile_count != 0; }

/// For each of a tile's tokens, its row of the input, and in a grouped product its row of the result.
template <int kTokens>
struct Members {
  int rows[kTokens], pairs[kTokens];
};

/// Notes the tile's members, which the block may read after a barrier, and makes `matrix` its expert's.
template <int kTokens>
INLINE Tile take_tile(const MatmulKernel& in, int index, Members<kTokens>& members, Matrix& matrix) {
  const int place = index * kTokens + threadIdx.x;
  if (!is_grouped(in)) {
    if (threadIdx.x < kTokens) members.rows[threadIdx.x] = place;
    return {0, min(kTokens, in.tokens - index * kTokens)};
  }
  await_inputs();
  const Tile tile = in.grouping.tiles[index];
  if (threadIdx.x < kTokens) {
    const int pair = members.pairs[threadIdx.x] = in.grouping.pairs[place];
    members.rows[threadIdx.x] = threadIdx.x < tile.pairs ? pair / in.grouping.row_pairs : 0;
  }
  for (const char*& plane : matrix.planes) plane += tile.expert * in.grouping.expert_bytes;
  return tile;
}

/// A token's sums in a warp's shared memory, padded to spread them over the banks.
using TokenSums = float[8 * kWarpGroups + 4];

/// A grouped product's ending, for a warp's sums. A lane has eight columns of a pair.
template <int kTokens>
INLINE void store_pairs(const MatmulKernel& in, int first_group, Tile tile, const Members<kTokens>& members,
                        const TokenSums* turned) {
  const Matrix& matrix = in.matrices.each[0];
  const Gating& gating = in.grouping.gating;
  const int lane = threadIdx.x % 32, lanes = gating.interleaved ? 2 : 4;
  const int own = gating.interleaved ? lane % 2 * 16 : lane % 4 * 8;
  const int column = (first_group * 8 + own) >> gating.interleaved;
  if (column >= matrix.columns) return;
  float4 biases[4] = {};
  UNROLLED (i, 4)
    if (matrix.bias && (i < 2 || gating.interleaved))
      biases[i] = at(matrix.bias + (tile.expert * matrix.groups + first_group) * 8 + own, i);
  float peak = 0;
#pragma unroll 1
  for (int token = lane / lanes; token < tile.pairs; token += 32 / lanes) {
    const size_t eight = (size_t(members.pairs[token]) * in.stride + column) / 8;
    const float scale = in.row_scales ? in.row_scales[members.rows[token]] : 1;
    const auto sum = [&](int i) { return at(turned[token] + own, i) * scale + biases[i]; };
    float4 x[2], ups[2];
    UNROLLED (i, 2) {
      x[i] = ups[i] = sum(i);
      if (gating.interleaved) ups[i] = sum(2 + i);
      if (gating.gates) x[i] = at(gating.gates, 2 * eight + i);
    }
    apply(gating, x, ups);
    if (in.grouping.halves) {
      peak = peak_of(x[0], peak_of(x[1], peak));
      at<uint4>(in.result, eight) = to_halves(x[0], x[1]);
    } else {
      UNROLLED (i, 2) at(in.result, 2 * eight + i) = x[i];
    }
  }
  check_range(in.control, peak);
}

/// `sums` are by pair of groups, then by eight tokens, each four laid out as multiply_add() has them. They
/// pass through `turned`, which all warps are done with, so that they are stored in whole lines.
template <int kEights>
INLINE void store_sums(const MatmulKernel& in, const Matrix& matrix, int first_group, Tile tile,
                       const Members<8 * kEights>& members, const float4 (&sums)[kWarpGroups / 2][kEights],
                       TokenSums* turned) {
  const int lane = threadIdx.x % 32, tokens = tile.pairs, first_token = members.rows[0];
  turned += threadIdx.x / 32 * 8 * kEights;
  UNROLLED (i, 2 * kEights)
    UNROLLED (g, kWarpGroups)
      turned[i / 2 * 8 + lane % 4 * 2 + i % 2][g * 8 + lane / 4] =
          element(sums[g / 2][i / 2], g % 2 * 2 + i % 2);
  __syncwarp();
  if (is_grouped(in)) return store_pairs(in, first_group, tile, members, turned);
  const int own = in.gates ? lane & ~8 : lane, row = first_group * 8 + own;
  if (row >= matrix.columns) return;
  const float bias = matrix.bias && blockIdx.z == 0 ? matrix.bias[row] : 0;
  const size_t start = (size_t(blockIdx.z) * in.tokens + first_token) * in.stride + matrix.first_column;
  if (in.gates) {  // there are no row scales, and half the lanes take the odd tokens
    const float up_bias = matrix.bias ? matrix.bias[row + 8] : 0;
    half* result = static_cast<half*>(in.result) + start + row / 16 * 8 + lane % 8;
    float peak = 0;
#pragma unroll 4
    for (int token = lane / 8 % 2; token < tokens; token += 2) {
      const float x =
          activate(Activation::kSilu, turned[token][own] + bias) * (turned[token][own + 8] + up_bias);
      peak = fmaxf(peak, fabsf(x));
      result[token * in.stride] = half(x);
    }
    return check_range(in.control, peak);
  }
  float* result = static_cast<float*>(in.result) + start + row;
#pragma unroll 8
  for (int token = 0; token < tokens; ++token)
    result[token * in.stride] =
        turned[token][own] * (in.row_scales ? in.row_scales[first_token + token] : 1) + bias;
}

/// team_matmul.cu. False if the matrices or their rows do not suit it.
bool fit_teams(const Card& card, MatmulKernel& kernel);
void launch_teams(Stream& stream, const MatmulKernel& kernel);

}  // namespace plancha::cuda

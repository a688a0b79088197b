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

/// A token's sums in a warp's shared memory, padded to spread them over the banks.
using TokenSums = float[8 * kWarpGroups + 4];

/// `sums` are by pair of groups, then by eight tokens, each four laid out as multiply_add() has them. They
/// pass through `turned`, which all warps are done with, so that they are stored in whole lines.
template <int kEights>
INLINE void store_sums(const MatmulKernel& in, const Matrix& matrix, int first_group, int first_token,
                       const float4 (&sums)[kWarpGroups / 2][kEights], TokenSums* turned) {
  const int lane = threadIdx.x % 32, tokens = min(8 * kEights, in.tokens - first_token);
  turned += threadIdx.x / 32 * 8 * kEights;
  UNROLLED (i, 2 * kEights)
    UNROLLED (g, kWarpGroups)
      turned[i / 2 * 8 + lane % 4 * 2 + i % 2][g * 8 + lane / 4] =
          element(sums[g / 2][i / 2], g % 2 * 2 + i % 2);
  __syncwarp();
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

#pragma once

#include <span>

#include "backends/cuda/kernels/weights.cuh"

// What the two products that decode their own weights share. Each warp decodes 32 rows straight into operand
// registers; only the input passes through shared memory. A *slab* is the 32 columns that the four lanes of a
// row decode at one time. Blocks along z divide the width.
namespace plancha::cuda {

constexpr int kWarpGroups = 4, kMostParts = 8;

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

/// `sums` are by pair of groups, then by eight tokens, each four laid out as multiply_add() has them.
template <int kEights>
INLINE void store_sums(const MatmulKernel& in, const Matrix& matrix, int first_group, int first_token,
                       const float4 (&sums)[kWarpGroups / 2][kEights]) {
  const int lane = threadIdx.x % 32;
  const auto row_of = [&](int g) { return (first_group + g) * 8 + lane / 4; };
  float biases[kWarpGroups], peak = 0;
  UNROLLED (g, kWarpGroups)
    biases[g] = matrix.bias && blockIdx.z == 0 && row_of(g) < matrix.columns ? matrix.bias[row_of(g)] : 0;
  UNROLLED (i, 2 * kEights) {
    const int token = first_token + i / 2 * 8 + lane % 4 * 2 + i % 2;
    if (token >= in.tokens) break;
    const float scale = in.row_scales ? in.row_scales[token] : 1;
    const auto sum = [&](int g) {
      return element(sums[g / 2][i / 2], g % 2 * 2 + i % 2) * scale + biases[g];
    };
    const size_t start = (size_t(blockIdx.z) * in.tokens + token) * in.stride + matrix.first_column;
    if (in.gates) {
      UNROLLED (r, kWarpGroups / 2) {
        if (row_of(2 * r) >= matrix.columns) continue;
        const float x = activate(Activation::kSilu, sum(2 * r)) * sum(2 * r + 1);
        peak = fmaxf(peak, fabsf(x));
        at<half>(in.result, start + (first_group / 2 + r) * 8 + lane / 4) = half(x);
      }
    } else {
      UNROLLED (g, kWarpGroups)
        if (row_of(g) < matrix.columns) at<float>(in.result, start + row_of(g)) = sum(g);
    }
  }
  check_range(in.control, peak);
}

/// team_matmul.cu. False if the matrices or their rows do not suit it.
bool fit_teams(const Card& card, MatmulKernel& kernel);
void launch_teams(Stream& stream, const MatmulKernel& kernel);

}  // namespace plancha::cuda

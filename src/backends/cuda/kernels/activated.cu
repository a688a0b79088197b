// A large product with its bias and activation, on Hopper. cuBLASLt cannot fuse the exact GELU, and a pass of
// its own would take half as long again as a narrow product does.
//
// One warp has the copy engine fill a ring in shared memory. Two teams of four warps take tiles in turn, so
// that one activates and stores while the other has the tensor cores.
#include <cuda.h>

#include "backends/cuda/kernels/hopper.cuh"
#include "base/os.h"

namespace plancha::cuda {
namespace {

constexpr int kTileRows = 128, kTileColumns = 192, kStepWidth = kOperandWidth, kStages = 5;
constexpr int kPair = 2;  // blocks that share their weights, each fetching a part for both

struct alignas(kOperandAlignment) Stage {
  half input[kTileRows][kStepWidth], weights[kTileColumns][kStepWidth];
};
using Turned = uint4[16][9];  // a warp's
constexpr int kSharedBytes = alignof(Stage) + kStages * sizeof(Stage) + 8 * sizeof(Turned);

struct Arguments {
  CUtensorMap input, weights;
  ActivatedKernel op;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

INLINE void meet_pair() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

/// Copies a box of a matrix, with zeros past its edges, to the blocks in `mask`.
INLINE void fetch(const CUtensorMap& map, int row, int column, void* target, Barrier done, uint16_t mask) {
  if (mask == 0)
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], "
        "[%4];" ::"r"(shared_address(target)),
        "l"(&map), "r"(column), "r"(row), "r"(done.address)
        : "memory");
  else
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(target)),
        "l"(&map), "r"(column), "r"(row), "r"(done.address), "h"(mask)
        : "memory");
}

/// Starts adding a 64 x kTileColumns x 16 product to `sums`, each four laid out as multiply_add() has them.
INLINE void start_product(const half* input, const half* weights, float4 (&sums)[kTileColumns / 8]) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n192k16.f32.f16.f16 {" TEN() TEN(1) TEN(2) TEN(3) TEN(4)
                   TEN(5) TEN(6) TEN(7) TEN(8) "%90,%91,%92,%93,%94,%95}, %96, %97, 1, 1, 1, 0, 0;"
               : SIXTEEN(0), SIXTEEN(4), SIXTEEN(8), SIXTEEN(12), SIXTEEN(16), SIXTEEN(20)
               : "l"(operand_at(shared_address(input))), "l"(operand_at(shared_address(weights))));
}

/// A warp's 16 rows pass through `turned`, 64 columns at a time, so that they are stored in whole lines.
template <Activation kActivation>
INLINE float store_rows(const ActivatedKernel& op, const float4 (&sums)[kTileColumns / 8], int first_row,
                        int first_column, Turned& turned) {
  const int lane = threadIdx.x % 32;
  half2 peak{};
  UNROLLED (part, kTileColumns / 64) {
    UNROLLED (n, 8) {
      const float4 x = sums[8 * part + n];
      const auto put = [&](int row, float a, float b) {
        const uint32_t pair = to_halves(activate(kActivation, a), activate(kActivation, b));
        at<uint32_t>(&turned[row][n], lane % 4) = pair;
        peak = __hmax2(peak, __habs2(as<half2>(pair)));
      };
      put(lane / 4, x.x, x.y), put(lane / 4 + 8, x.z, x.w);
    }
    __syncwarp();
    UNROLLED (i, 4) {
      const int row = first_row + 4 * i + lane / 8, column = first_column + 64 * part + lane % 8 * 8;
      if (row < op.tokens && column < op.columns)
        at<uint4>(op.result, (size_t(row) * op.columns + column) / 8) = turned[4 * i + lane / 8][lane % 8];
    }
    __syncwarp();
  }
  return fmaxf(float(peak.x), float(peak.y));
}

#endif

template <Activation kActivation>
__global__ void __launch_bounds__(3 * kTeamThreads, 1)
#if __CUDA_ARCH__ >= 900
    __cluster_dims__(kPair)
#endif
        activated(const __grid_constant__ Arguments in) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ char shared[];
  __shared__ uint64_t states[2][kStages];
  const Barriers filled(states[0]), emptied(states[1]);
  Stage* ring = aligned_for_operands<Stage>(shared);
  auto* turned = reinterpret_cast<Turned*>(ring + kStages);
  const ActivatedKernel& op = in.op;
  const int warp = __shfl_sync(kWarp, threadIdx.x / 32, 0), lane = threadIdx.x % 32,
            rank = blockIdx.x % kPair;
  const int across = ceil_div(op.columns, kTileColumns), steps = ceil_div(op.width, kStepWidth);
  const int tiles = across * ceil_div(op.tokens, kPair * kTileRows), pairs = gridDim.x / kPair;
  const auto first_row = [&](int tile) { return (tile / across * kPair + rank) * kTileRows; };
  const auto first_column = [&](int tile) { return tile % across * kTileColumns; };

  admit_next();
  if (threadIdx.x < kStages)
    filled[threadIdx.x].expect_arrivals(1), emptied[threadIdx.x].expect_arrivals(4 * kPair);
  asm volatile("fence.mbarrier_init.release.cluster;");
  meet_pair();
  await_inputs();
  if (warp >= 8) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    for (int tile = blockIdx.x / kPair, turn = 0; threadIdx.x == 8 * 32 && tile < tiles; tile += pairs) {
      for (int step = 0; step < steps; ++step, ++turn) {
        constexpr int kShare = kTileColumns / kPair;
        const int slot = turn % kStages;
        emptied[slot].await(turn / kStages + 1);  // the round before the first counts as past
        filled[slot].arrive_expecting(sizeof(Stage));
        fetch(in.input, first_row(tile), step * kStepWidth, ring[slot].input, filled[slot], 0);
        fetch(in.weights, first_column(tile) + rank * kShare, step * kStepWidth,
              ring[slot].weights[rank * kShare], filled[slot], 0b11);
      }
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    const int team = warp / 4;
    for (int own = team, tile; (tile = blockIdx.x / kPair + own * pairs) < tiles; own += 2) {
      float4 sums[2][kTileColumns / 8];
      UNROLLED (n, kTileColumns / 8) {
        const int column = min(first_column(tile) + 8 * n, op.columns - 8) + lane % 4 * 2;
        const float2 bias = op.bias ? __ldg(&at<float2>(op.bias + column)) : float2{};
        sums[0][n] = sums[1][n] = {bias.x, bias.y, bias.x, bias.y};
      }
      pin(sums);
      if (own > 0) asm volatile("bar.sync %0, 256;" ::"r"(1 + team) : "memory");
      const auto release = [&](unsigned turn) {
        if (lane < kPair) emptied[turn % kStages].arrive_in(lane);
      };
      unsigned turn = own * steps;
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ++turn) {
        const Stage& stage = ring[turn % kStages];
        filled[turn % kStages].await(turn / kStages);
        begin_products();
        UNROLLED (k, kStepWidth / 16)
          UNROLLED (side, 2)
            start_product(&stage.input[64 * side][16 * k], &stage.weights[0][16 * k], sums[side]);
        end_products();
        await_products<1>();
        if (step > 0) release(turn - 1);
      }
      if (tile + pairs < tiles) asm volatile("bar.arrive %0, 256;" ::"r"(2 - team) : "memory");
      await_products<0>();
      pin(sums);
      release(turn - 1);
      float peak = 0;
      UNROLLED (side, 2)
        peak =
            fmaxf(peak, store_rows<kActivation>(op, sums[side], first_row(tile) + 64 * side + warp % 4 * 16,
                                                first_column(tile), turned[warp]));
      check_range(op.control, peak);
    }
  }
  meet_pair();  // each writes to the other's memory
#endif
}

using Kernel = void (*)(Arguments);

Kernel kernel_for(Activation activation) {
  return activation == Activation::kGelu       ? activated<Activation::kGelu>
         : activation == Activation::kGeluTanh ? activated<Activation::kGeluTanh>
         : activation == Activation::kRelu     ? activated<Activation::kRelu>
                                               : nullptr;
}

// f16 [rows, width], fetched `box_rows` at a time.
CUtensorMap map_of(const void* data, int rows, int width, int box_rows) {
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      library_function("libcuda.so.1", "cuTensorMapEncodeTiled"));
  const cuuint64_t sizes[] = {cuuint64_t(width), cuuint64_t(rows)}, row_bytes = 2 * sizes[0];
  const cuuint32_t box[] = {kStepWidth, cuuint32_t(box_rows)}, steps[] = {1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, const_cast<void*>(data), sizes, &row_bytes, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(cudaError_t(status), "describing a matrix");
  return map;
}

}  // namespace

bool fuses(Activation activation) { return kernel_for(activation) != nullptr; }

void launch(Stream& stream, const ActivatedKernel& kernel) {
  const int tiles = ceil_div(kernel.columns, kTileColumns) * ceil_div(kernel.tokens, kPair * kTileRows);
  run(stream, kernel_for(kernel.activation), kPair * std::min(tiles, stream.card.cores / kPair),
      3 * kTeamThreads, kSharedBytes,
      Arguments{map_of(kernel.source, kernel.tokens, kernel.width, kTileRows),
                map_of(kernel.weights, kernel.columns, kernel.width, kTileColumns / kPair), kernel});
}

}  // namespace plancha::cuda

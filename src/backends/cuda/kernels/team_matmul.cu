// Products of tens to hundreds of rows on Hopper, whose teams of warps take decoded weights from registers.
//
// A lane decodes eight neighbouring weights, but a product wants two from each lane in turn. So a small
// kernel first arranges the input to match, as the very bytes that shared memory is to hold.
#include "backends/cuda/kernels/hopper.cuh"
#include "backends/cuda/kernels/matmul.cuh"

namespace plancha::cuda {
namespace {

constexpr int kThreads = 2 * kTeamThreads, kBlockGroups = kThreads / 32 * kWarpGroups, kStages = 4;
constexpr int kFewestTokens = 17, kMostTileTokens = 128, kArrangeThreads = 128;

// The sums take more shared memory than the ring that they replace.
static_assert(32 * kThreads / 32 * sizeof(TokenSums) >=
              kOperandAlignment + 32 * kStages * 2 * kOperandWidth * sizeof(half));

constexpr int tile_tokens(int tokens) {
  return round_up(ceil_div(tokens, ceil_div(tokens, kMostTileTokens)), 32);
}
constexpr int blocks_in_core(int tile) { return tile == 32 ? 2 : 1; }
constexpr int step_of(const MatmulKernel& in) { return step_columns(codec_of(in.matrices.each[0].format)); }
constexpr int padded_width(const MatmulKernel& in) { return round_up(in.matrices.width, step_of(in)); }

// A thread for a slab of a token. The result is [tile][operand][token][piece].
__global__ void arrange(const __grid_constant__ MatmulKernel in) {
  admit_next();
  const int tile = tile_tokens(in.tokens), slabs = padded_width(in) / 32;
  const int index = blockIdx.x * blockDim.x + threadIdx.x, token = index / slabs, slab = index % slabs;
  await_inputs();
  if (token >= round_up(in.tokens, tile)) return;
  uint4 x[4];
  UNROLLED (lane, 4) {
    const int column = step_of(in) == 128 ? slab / 4 * 128 + lane * 32 + slab % 4 * 8 : slab * 32 + lane * 8;
    const bool exists = token < in.tokens && column < in.source_stride;
    x[lane] = exists ? at<uint4>(in.source, (size_t(token) * in.source_stride + column) / 8) : uint4{};
  }
  const size_t row = (size_t(token / tile) * (slabs / 2) + slab / 2) * tile + token % tile;
  UNROLLED (i, 4)
    at<uint4>(in.arranged, row * 8 + ((slab % 2 * 4 + i) ^ token % 8)) = {element(x[0], i), element(x[1], i),
                                                                          element(x[2], i), element(x[3], i)};
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

INLINE void fetch(void* target, const void* source, int bytes, Barrier& done) {
  done.arrive_expecting(bytes);
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(target)),
      "l"(source), "r"(bytes), "r"(shared_address(&done))
      : "memory");
}

/// Starts adding the product of 64 x 16 weights and 8 * kEights tokens.
template <int kEights>
INLINE void start_product(uint4 weights, uint64_t input, float4 (&sums)[kEights]) {
#define PRODUCT(tokens, names, ...)                                                                  \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #tokens "k16.f32.f16.f16 {" names ", 1, 1, 1, 0;" \
               : __VA_ARGS__                                                                         \
               : "r"(weights.x), "r"(weights.y), "r"(weights.z), "r"(weights.w), "l"(input))
  if constexpr (kEights == 4)
    PRODUCT(32, TEN() "%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20", SIXTEEN(0));
  else if constexpr (kEights == 8)
    PRODUCT(64, TEN() TEN(1) TEN(2) "%30,%31}, {%32,%33,%34,%35}, %36", SIXTEEN(0), SIXTEEN(4));
  else if constexpr (kEights == 12)
    PRODUCT(96, TEN() TEN(1) TEN(2) TEN(3) "%40,%41,%42,%43,%44,%45,%46,%47}, {%48,%49,%50,%51}, %52",
            SIXTEEN(0), SIXTEEN(4), SIXTEEN(8));
  else
    PRODUCT(128, TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60,%61,%62,%63}, {%64,%65,%66,%67}, %68",
            SIXTEEN(0), SIXTEEN(4), SIXTEEN(8), SIXTEEN(12));
}

/// Brings a step of a warp's weights into the second-level cache: eight lanes for each group.
INLINE void prefetch_step(Codec codec, const Matrix& matrix, int first_group, int step) {
  const int lane = threadIdx.x % 8, items = step_columns(codec) / codec.item_weights();
  const uint32_t group = min(first_group + int(threadIdx.x) % 32 / 8, matrix.groups - 1);
  const uint32_t item = group * matrix.row_items + min(step * items, matrix.row_items - 1);
  UNROLLED (plane, gpu::kPlanes) {
    const int bytes = codec.bytes(plane) * (plane == gpu::kSupers ? 1 : 8);  // of an item in eight rows
    if (lane * 128 < items * bytes) prefetch(matrix.planes[plane] + size_t(item) * bytes + lane * 128);
  }
}

#endif

template <int kTokens>
__global__ void __launch_bounds__(kThreads, blocks_in_core(kTokens))
    team_matmul(const __grid_constant__ MatmulKernel in) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Operand = half[kTokens][kOperandWidth];
  extern __shared__ char shared[];
  __shared__ Barrier filled[kStages], emptied[kStages];
  auto* ring = aligned_for_operands<Operand[2]>(shared);
  const Matrix& matrix = matrix_of(in.matrices, blockIdx.y);
  const int warp = __shfl_sync(kWarp, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int first_group = (blockIdx.y - matrix.first_block) * kBlockGroups + warp * kWarpGroups;
  const int steps = ceil_div(in.matrices.width, step_of(in)), step_operands = step_of(in) / kOperandWidth;
  const int begin = steps * blockIdx.z / gridDim.z, count = steps * (blockIdx.z + 1) / gridDim.z - begin;
  const Operand* input =
      static_cast<const Operand*>(in.arranged) + (blockIdx.x * steps + begin) * step_operands;
  const auto fill = [&](int turn) {
    if (threadIdx.x == 0 && turn < count) {
      const int slot = turn % kStages;
      emptied[slot].await(turn / kStages + 1);  // the round before the first counts as past
      fetch(ring[slot], input + turn * step_operands, step_operands * sizeof(Operand), filled[slot]);
    }
    __syncwarp();
  };
  if (in.tune[1]) admit_next();
  if (threadIdx.x < kStages)
    filled[threadIdx.x].expect_arrivals(1), emptied[threadIdx.x].expect_arrivals(kThreads / 32);
  asm volatile("fence.mbarrier_init.release.cluster;");
  __syncthreads();

  float4 sums[kWarpGroups / 2][kTokens / 8] = {};
  with_format(matrix.format, [&](auto format) {
    constexpr Codec kCodec = codec_of(format.value);
    constexpr int kTiles = kCodec.quantised() ? 1 : 2, kSlabs = step_columns(kCodec) / 32;
    struct Pair {
      Item upper[kTiles], lower[kTiles];
    } next[kWarpGroups / 2];
    const auto load_pair = [&](int r, int turn) {
      UNROLLED (t, kTiles) {
        const auto load = [&](int g) {
          const int item = ((begin + turn) * kTiles + t) * 4 + lane % 4;
          return load_item(kCodec, matrix, min(first_group + g, matrix.groups - 1), lane / 4, item);
        };
        next[r].upper[t] = load(2 * r), next[r].lower[t] = load(2 * r + 1);
      }
    };
    UNROLLED (r, kWarpGroups / 2) load_pair(r, 0);
    for (int turn = 1; turn < min(in.tune[0], count); ++turn)
      prefetch_step(kCodec, matrix, first_group, begin + turn);
    await_inputs();
    UNROLLED (turn, kStages - 2) fill(turn);
    pin(sums);
#pragma unroll 1
    for (int turn = 0; turn < count; ++turn) {
      fill(turn + kStages - 2);
      if (in.tune[0] && turn + in.tune[0] < count)
        prefetch_step(kCodec, matrix, first_group, begin + turn + in.tune[0]);
      const uint64_t first = operand_at(ring[turn % kStages][0][0]);
      filled[turn % kStages].await(turn / kStages);
      UNROLLED (r, kWarpGroups / 2) {
        const Pair pair = next[r];
        load_pair(r, min(turn + 1, count - 1));
        UNROLLED (slab, kSlabs) {
          const uint4 upper = item_halves(kCodec, pair.upper[slab % kTiles], slab),
                      lower = item_halves(kCodec, pair.lower[slab % kTiles], slab);
          const uint64_t operand = first + slab / 2 * sizeof(Operand) / 16 + slab % 2 * 4;
          begin_products();
          start_product({upper.x, lower.x, upper.y, lower.y}, operand, sums[r]);
          start_product({upper.z, lower.z, upper.w, lower.w}, operand + 2, sums[r]);
          end_products();
          await_products<1>();
          if (r == 0 && slab == 0 && turn > 0 && lane == 0) emptied[(turn - 1) % kStages].arrive();
        }
      }
    }
    await_products<0>();
    pin(sums);
  });
  admit_next();
  __syncthreads();
  store_sums(in, matrix, first_group, blockIdx.x * kTokens, sums, reinterpret_cast<TokenSums*>(shared));
#endif
}

}  // namespace

bool has_teams() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, team_matmul<32>), "loading a kernel");
  return attributes.sharedSizeBytes != 0;  // it is empty for other cards
}

bool fit_teams(const Card& card, MatmulKernel& kernel) {
  const auto differs = [&](const Matrix& it) { return step_columns(codec_of(it.format)) != step_of(kernel); };
  if (kernel.tokens < knob("FEWEST", kFewestTokens) || !card.teams ||
      std::any_of(kernel.matrices.each, kernel.matrices.each + kernel.matrices.count, differs))
    return false;
  kernel.tune[0] = knob("AHEAD", 3), kernel.tune[1] = knob("EARLY", 0);
  const int tile = tile_tokens(kernel.tokens), tiles = ceil_div(kernel.tokens, tile),
            steps = padded_width(kernel) / step_of(kernel);
  kernel.blocks = assign_blocks(kernel.matrices, kThreads);
  kernel.arranged_bytes = int64_t(2) * tiles * tile * padded_width(kernel);
  // In steps of one block. Writing a block's sums and reading them again takes about kSumSteps.
  const float sum_steps = knob("SUMS", 3) * (tile == 32 ? 0.5F : 1);
  const auto cost = [&](int parts) {
    const int blocks = kernel.blocks * tiles * parts;
    return ceil_div(blocks, card.cores) * (ceil_div(steps, parts) + 1) + sum_steps * blocks / card.cores;
  };
  kernel.parts = 1;
  for (int parts = 2; parts <= std::min(steps, kMostParts); ++parts)
    if (cost(parts) < cost(kernel.parts)) kernel.parts = parts;
  if (tile == 32 && knob("DOUBLE", 0)) kernel.parts = std::min(2 * kernel.parts, steps);
  return true;
}

void launch_teams(Stream& stream, const MatmulKernel& kernel) {
  const int tile = tile_tokens(kernel.tokens);
  const std::array kernels = {team_matmul<32>, team_matmul<64>, team_matmul<96>, team_matmul<128>};
  run(stream, arrange, ceil_div(kernel.arranged_bytes / 64, kArrangeThreads), kArrangeThreads, 0, kernel);
  run(stream, kernels[tile / 32 - 1], dim3(ceil_div(kernel.tokens, tile), kernel.blocks, kernel.parts),
      kThreads, tile * kThreads / 32 * sizeof(TokenSums), kernel);
}

}  // namespace plancha::cuda

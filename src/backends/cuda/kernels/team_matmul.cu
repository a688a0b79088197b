// Products of tens to hundreds of rows on Hopper, whose teams of warps take decoded weights from registers.
//
// A lane decodes eight neighbouring weights, but a product wants two from each lane in turn. So a small
// kernel first arranges the input to match, as the very bytes that shared memory is to hold.
#include "backends/cuda/kernels/hopper.cuh"
#include "backends/cuda/kernels/matmul.cuh"

namespace plancha::cuda {
namespace {

constexpr int kThreads = 2 * kTeamThreads, kStages = 4;
constexpr int kMostParts = 16, kMostTileTokens = 128, kArrangeThreads = 128;
constexpr int64_t kFewestWeights = 8 << 20;  // or its longer start and end do not pay

constexpr int ring_bytes(int tile) {
  return kOperandAlignment + tile * kStages * 2 * kOperandWidth * sizeof(half);
}

constexpr int tile_tokens(const MatmulKernel& in) {
  if (is_grouped(in)) return in.grouping.tile_pairs;
  const int tile = round_up(ceil_div(in.tokens, ceil_div(in.tokens, kMostTileTokens)), 32);
  return tile == 32 || has_every_tile(in.matrices) ? tile : kMostTileTokens;
}
constexpr int blocks_in_core(int tile) { return tile <= 64 ? 2 : 1; }
constexpr int step_of(const MatmulKernel& in) { return step_columns(in.matrices.each[0].codec); }

constexpr int steps_of(const MatmulKernel& in) { return ceil_div(in.matrices.width, step_of(in)); }

// A thread for a slab of a token. The result is [tile][operand][token][piece].
__global__ void arrange(const __grid_constant__ MatmulKernel in) {
  admit_next();
  const int tile = tile_tokens(in), slabs = steps_of(in) * step_of(in) / 32;
  const int index = blockIdx.x * blockDim.x + threadIdx.x, token = index / slabs, slab = index % slabs;
  await_inputs();
  if (token >= round_up(in.tokens, tile)) return;
  int source_row = token;
  if (is_grouped(in)) {
    source_row = in.grouping.pairs[token] / in.grouping.row_pairs;
    if (token % tile >= in.grouping.tiles[token / tile].pairs) return;  // nothing reads their sums
  }
  uint4 x[4];
  UNROLLED (lane, 4) {
    const int column = step_of(in) == 128 ? slab / 4 * 128 + lane * 32 + slab % 4 * 8 : slab * 32 + lane * 8;
    x[lane] = token < in.tokens && column < in.matrices.width
                  ? at<uint4>(in.source, (size_t(source_row) * in.source_stride + column) / 8)
                  : uint4{};
  }
  const size_t row = (size_t(token / tile) * (slabs / 2) + slab / 2) * tile + token % tile;
  UNROLLED (i, 4)
    at<uint4>(in.arranged, row * 8 + ((slab % 2 * 4 + i) ^ token % 8)) = {element(x[0], i), element(x[1], i),
                                                                          element(x[2], i), element(x[3], i)};
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int kBlockGroups = kThreads / 32 * kWarpGroups, kStepsAhead = 3;

INLINE void fetch(void* target, const void* source, int bytes, Barrier done) {
  done.arrive_expecting(bytes);
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(target)),
      "l"(source), "r"(bytes), "r"(done.address)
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

/// The cache lines of a warp's weights. Eight lanes share those that a group has in a step.
struct Lines {
  INLINE Lines(Codec codec, const Matrix& matrix, int first_group) {
    const uint32_t items = step_columns(codec) / codec.item_weights(), lane = threadIdx.x % 32;
    const uint32_t group = first_group + lane / 8;
    int line = lane % 8;
    UNROLLED (plane, gpu::kPlanes) {
      const int eight_bytes = codec.eight_bytes[plane], bytes = items * eight_bytes;
      if (line >= 0 && bytes != 0) {
        step_bytes = bytes;
        own = matrix.planes[plane] + size_t(group * matrix.row_items) * eight_bytes +
              min(128 * line, bytes - 1);
      }
      line -= ceil_div(bytes, 128);
    }
  }
  INLINE void prefetch_step(uint32_t step) const { prefetch(own + step * step_bytes); }

  const char* own;
  int step_bytes;
};

/// A warp's weights, a step at a time. Its groups all exist, and only quantised rows may end in a short step.
template <Format kFormat>
struct Feed {
  static constexpr int kTiles = codec_of(kFormat).quantised() ? 1 : 2, kItems = 4 * kTiles;
  static constexpr bool kHasShortSteps = !codec_of(kFormat).two_level && codec_of(kFormat).scale_items < 4;

  INLINE Feed(const Matrix& matrix, int first_group)
      : row_items(__shfl_sync(kWarp, matrix.row_items, 0)),
        start(first_group * row_items),
        last_lane(item_index(row_items % 4, threadIdx.x % 32 / 4, threadIdx.x % 4)) {
    UNROLLED (plane, gpu::kPlanes) {
      keep(planes[plane] = matrix.planes[plane]);
      __builtin_assume(__isGlobal(planes[plane]));
    }
  }

  INLINE Item load(int group, uint32_t step, int tile, const uint32_t* points) const {
    const uint32_t lane = threadIdx.x % 32, first = start + group * row_items;
    const bool is_short = kTiles == 1 && kHasShortSteps && step == row_items / 4;
    return load_item(Fixed<kFormat>(), planes,
                     (first + step * kItems) * 8 + tile * 32 + (is_short ? last_lane : lane),
                     first + step / 2 * 8 + lane / 4, points);
  }

  uint32_t row_items, start, last_lane;
  const char* planes[gpu::kPlanes];
};

#endif

template <int kTokens>
__global__ void __launch_bounds__(kThreads, blocks_in_core(kTokens))
    team_matmul(const __grid_constant__ MatmulKernel in) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Operand = half[kTokens][kOperandWidth];
  extern __shared__ __align__(16) char shared[];
  __shared__ uint64_t states[2][kStages];
  __shared__ Members<kTokens> members;
  const Barriers filled(states[0]), emptied(states[1]);
  auto* ring = aligned_for_operands<Operand[2]>(shared);
  auto* table = reinterpret_cast<uint32_t*>(shared + ring_bytes(kTokens));
  // Blocks that run together share their weights; if grouped, their input too.
  const int block = is_grouped(in) ? blockIdx.x : blockIdx.y,
            tile_index = is_grouped(in) ? blockIdx.y : blockIdx.x;
  Matrix matrix = matrix_of(in.matrices, block);
  const Tile tile = take_tile(in, tile_index, members, matrix);
  if (tile.pairs == 0) return;
  const int warp = __shfl_sync(kWarp, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int first_group = (block - matrix.first_block) * kBlockGroups + warp * kWarpGroups;
  const uint32_t steps = steps_of(in), step_bytes = 2 * kTokens * step_of(in);
  const uint32_t begin = steps * blockIdx.z / gridDim.z, count = steps * (blockIdx.z + 1) / gridDim.z - begin;
  const uint32_t ring_address = __shfl_sync(kWarp, shared_address(ring), 0);
  const char* input = static_cast<const char*>(in.arranged) + size_t(tile_index * steps + begin) * step_bytes;
  const auto fill = [&](uint32_t turn) {
    if (threadIdx.x == turn * 32 % kThreads && turn < count) {
      emptied[turn % kStages].await(turn / kStages + 1);  // the round before the first counts as past
      fetch(ring[turn % kStages], input + turn * step_bytes, step_bytes, filled[turn % kStages]);
    }
    __syncwarp();
  };

  if (threadIdx.x < kStages)
    filled[threadIdx.x].expect_arrivals(1), emptied[threadIdx.x].expect_arrivals(kThreads / 32);
  asm volatile("fence.mbarrier_init.release.cluster;");
  stage_table(matrix, table);
  __syncthreads();

  float4 sums[kWarpGroups / 2][kTokens / 8] = {};
  with_format<kTokens == 64 || kTokens == 96>(matrix.format, [&](auto format) {
    const Feed<format.value> feed(matrix, min(first_group, matrix.groups - kWarpGroups));
    constexpr Codec kCodec = codec_of(format.value);
    const Lines lines(kCodec, matrix, min(first_group, matrix.groups - kWarpGroups));
    constexpr int kTiles = feed.kTiles, kSlabs = step_columns(kCodec) / 32;
    struct Pair {
      Item upper[kTiles], lower[kTiles];
    } pairs[kWarpGroups / 2];
    const auto load_pair = [&](int r, uint32_t step) {
      UNROLLED (t, kTiles)
        pairs[r].upper[t] = feed.load(2 * r, step, t, table),
        pairs[r].lower[t] = feed.load(2 * r + 1, step, t, table);
    };
    UNROLLED (r, kWarpGroups / 2) load_pair(r, begin);
    UNROLLED (turn, kStepsAhead) lines.prefetch_step(begin + min(turn, count - 1));
    await_inputs();
    UNROLLED (turn, kStages - 2) fill(turn);
    pin(sums);
#pragma unroll 1
    for (uint32_t turn = 0; turn < count; ++turn) {
      filled[turn % kStages].await(turn / kStages);
      const uint32_t stage = __shfl_sync(kWarp, ring_address + turn % kStages * uint32_t(sizeof *ring), 0);

      UNROLLED (r, kWarpGroups / 2) {
        UNROLLED (slab, kSlabs) {
          const auto decode = [&](const Item(&items)[kTiles]) {
            uint4 x = item_halves(format, items[slab % kTiles], slab);
            // If a load went straight to a product's registers, the compiler would run products one at a
            // time.
            const uint32_t zero = format.value == Format::kF16 ? stage % 2 : 0;
            x = {x.x ^ zero, x.y ^ zero, x.z ^ zero, x.w ^ zero};
            asm volatile("" : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)::"memory");
            return x;
          };
          const uint4 upper = decode(pairs[r].upper), lower = decode(pairs[r].lower);
          if (slab == kSlabs - 1) load_pair(r, begin + min(turn + 1, count - 1));
          const uint32_t offset = slab / 2 * sizeof(Operand) + slab % 2 * 64;
          begin_products();
          start_product({upper.x, lower.x, upper.y, lower.y}, operand_at(stage, offset), sums[r]);
          start_product({upper.z, lower.z, upper.w, lower.w}, operand_at(stage, offset + 32), sums[r]);
          end_products();
          await_products<1>();
        }
        if (r > 0) continue;
        // The step before is done. These branches also keep the loads above from sinking to the loop's end.
        if (turn > 0 && lane == 0) emptied[(turn - 1) % kStages].arrive();
        fill(turn + kStages - 2);
        lines.prefetch_step(begin + min(turn + kStepsAhead, count - 1));
      }
    }
    await_products<0>();
    pin(sums);
  });
  admit_next();
  __syncthreads();
  store_sums(in, matrix, first_group, tile, members, sums, reinterpret_cast<TokenSums*>(shared));
#endif
}

}  // namespace

bool has_teams() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, team_matmul<32>), "loading a kernel");
  return attributes.sharedSizeBytes != 0;  // it is empty for other cards
}

bool runs_on_teams(const Card& card, const Matrices& matrices) {
  const Codec codec = matrices.each[0].codec;
  for (const Matrix& matrix : std::span(matrices.each, matrices.count))
    if (matrix.codec.quantised() != codec.quantised() || matrix.groups % kWarpGroups != 0) return false;
  return card.teams && (codec.quantised() || matrices.width % step_columns(codec) == 0);
}

bool suits_teams(const Card& card, const Matrices& matrices) {
  int64_t weights = 0;
  for (const Matrix& matrix : std::span(matrices.each, matrices.count))
    weights += int64_t(8) * matrix.groups * matrices.width;
  return runs_on_teams(card, matrices) && weights >= kFewestWeights;
}

bool fit_teams(const Card& card, MatmulKernel& kernel) {
  const bool decodes = kernel.matrices.each[0].codec.quantised();
  const int tile = tile_tokens(kernel), tiles = ceil_div(kernel.tokens, tile);
  if (is_grouped(kernel) ? tile < 32 || !runs_on_teams(card, kernel.matrices)
                         : kernel.tokens <= (decodes ? 16 : 64) || !suits_teams(card, kernel.matrices))
    return false;
  const int steps = steps_of(kernel), places = card.cores * blocks_in_core(tile);
  kernel.blocks = assign_blocks(kernel.matrices, kThreads);
  kernel.arranged_bytes = int64_t(2) * tiles * tile * steps * step_of(kernel);
  // In steps of one block, of which starting takes about two. Sums in parts are written and read again.
  const auto cost = [&](int parts) {
    const int blocks = kernel.blocks * tiles * parts;
    const float sums = parts == 1 ? 0 : tile / 32.0F * blocks / card.cores;
    return ceil_div(blocks, places) * (ceil_div(steps, parts) + 2) + sums;
  };
  kernel.parts = 1;
  for (int parts = 2; parts <= std::min(steps, kMostParts) && !is_grouped(kernel); ++parts)
    if (cost(parts) < cost(kernel.parts)) kernel.parts = parts;
  return true;
}

void launch_teams(Stream& stream, const MatmulKernel& kernel) {
  const int tile = tile_tokens(kernel), tiles = ceil_div(kernel.tokens, tile);
  const std::array kernels = {team_matmul<32>, team_matmul<64>, team_matmul<96>, team_matmul<128>};
  // In the end the sums replace the ring and the table.
  const int shared_bytes = std::max<int>(tile * kThreads / 32 * sizeof(TokenSums),
                                         ring_bytes(tile) + table_bytes(kernel.matrices));
  run(stream, arrange, ceil_div(kernel.arranged_bytes / 64, kArrangeThreads), kArrangeThreads, 0, kernel);
  run(stream, kernels[tile / 32 - 1],
      is_grouped(kernel) ? dim3(kernel.blocks, tiles) : dim3(tiles, kernel.blocks, kernel.parts), kThreads,
      shared_bytes, kernel);
}

}  // namespace plancha::cuda

// Flash attention for long prompts on Hopper. One team copies keys and values into a ring in shared memory.
// Two others each have a wide tile of one head, and take turns at the tensor cores: while one's products
// run, the other weighs its scores. A block stays on its core and takes one such pair after another.
#include "backends/cuda/kernels/attention.cuh"
#include "backends/cuda/kernels/hopper.cuh"

namespace plancha::cuda {
namespace {

constexpr int kFewestTeamKeys = 512;

// Operands lie in *panels* of kOperandWidth columns.
constexpr int panels(int dim) { return ceil_div(dim, kOperandWidth); }
constexpr int step_keys(int dim) { return dim > 128 ? 64 : 128; }
constexpr int slot_count(int dim) { return dim > 128 ? 5 : 6; }
constexpr int panel_bytes(int rows) { return 2 * kOperandWidth * rows; }
constexpr int slot_bytes(int dim) { return panels(dim) * panel_bytes(step_keys(dim)); }
constexpr int query_bytes(int dim) { return panels(dim) * panel_bytes(gpu::kWideTileTokens); }
constexpr int pair_count(const AttentionKernel& in) {
  return in.heads.cache.kv_heads * ceil_div(in.tile_count * in.group, 2);
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

INLINE int piece_offset(int rows, unsigned row, unsigned piece) {
  return piece / 8 * panel_bytes(rows) + row * panel_bytes(1) + (piece % 8 ^ row % 8) * 16;
}
INLINE void show_to_tensor_cores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Starts sums = queries * keys^T over 16 columns, or adding that.
template <bool kAdds, int kEights>
INLINE void start_scores(uint64_t queries, uint64_t keys, float4 (&sums)[kEights]) {
  if constexpr (kEights == 16)
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" TEN() TEN(1) TEN(2) TEN(3) TEN(4)
                     TEN(5) "%60,%61,%62,%63}, %64, %65, %66, 1, 1, 0, 0;"
                 : SIXTEEN(0), SIXTEEN(4), SIXTEEN(8), SIXTEEN(12)
                 : "l"(queries), "l"(keys), "n"(int(kAdds)));
  else
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" TEN() TEN(1)
                     TEN(2) "%30,%31}, %32, %33, %34, 1, 1, 0, 0;"
                 : SIXTEEN(0), SIXTEEN(4)
                 : "l"(queries), "l"(keys), "n"(int(kAdds)));
}

/// Starts adding weights * values over 16 keys.
template <int kEights>
INLINE void start_values(uint4 weights, uint64_t values, float4 (&sums)[kEights]) {
#define OPERANDS "r"(weights.x), "r"(weights.y), "r"(weights.z), "r"(weights.w), "l"(values)
  if constexpr (kEights == 16)
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" TEN() TEN(1) TEN(2) TEN(3) TEN(4)
                     TEN(5) "%60,%61,%62,%63}, {%64,%65,%66,%67}, %68, 1, 1, 1, 1;"
                 : SIXTEEN(0), SIXTEEN(4), SIXTEEN(8), SIXTEEN(12)
                 : OPERANDS);
  else if constexpr (kEights == 10)
    asm volatile("wgmma.mma_async.sync.aligned.m64n80k16.f32.f16.f16 {" TEN() TEN(1)
                     TEN(2) "%30,%31,%32,%33,%34,%35,%36,%37,%38,%39}, {%40,%41,%42,%43}, %44, 1, 1, 1, 1;"
                 : SIXTEEN(0), SIXTEEN(4), FOUR(8), FOUR(9)
                 : OPERANDS);
  else
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" TEN() TEN(1)
                     TEN(2) "%30,%31}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1;"
                 : SIXTEEN(0), SIXTEEN(4)
                 : OPERANDS);
#undef OPERANDS
}

/// The keys of two tiles' heads together.
struct Keys {
  int lowest, first, end;
};

/// Calls visit(work, keys, whether to store the result) for each of the block's pairs. Tiles of two spans
/// share no keys, so both teams then take each in turn. The longest come first, dealt out back and forth.
INLINE void for_pairs(const AttentionKernel& in, int team, const auto& visit) {
  const int kv_heads = in.heads.cache.kv_heads, members = in.tile_count * in.group;
#pragma unroll 1
  for (int round = 0, pass = 0;;) {
    const int pair = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (pair >= pair_count(in)) return;
    const auto work_of = [&](int side) {
      const int member = min(pair / kv_heads * 2 + side, members - 1);
      return Work(in, true, false, gpu::kWideTileTokens,
                  member / in.group * in.tile_blocks + pair % kv_heads * in.group + member % in.group);
    };
    const Work a = work_of(0), b = work_of(1);
    const bool together = a.tile.keys == b.tile.keys &&
                          a.tile.first_row - a.tile.first_index == b.tile.first_row - b.tile.first_index;
    const Work own = work_of(together ? team : pass);
    visit(own,
          together ? Keys{min(a.lowest_key, b.lowest_key), min(a.first_key, b.first_key),
                          max(a.end_key, b.end_key)}
                   : Keys{own.lowest_key, own.first_key, own.end_key},
          team == 0 || (together && a.block != b.block));
    pass = !together && pass == 0;
    round += pass == 0;
  }
}

/// Keys and values take its slots in turn.
template <int kDim>
struct Ring {
  static constexpr int kSlots = slot_count(kDim);
  INLINE Barrier filled(unsigned turn) const { return barriers[turn % kSlots]; }
  INLINE Barrier emptied(unsigned turn) const { return barriers[kSlots + turn % kSlots]; }
  INLINE int offset(unsigned turn) const { return turn % kSlots * slot_bytes(kDim); }
  INLINE void await_filled(unsigned turn) const { filled(turn).await(turn / kSlots); }
  INLINE void release(unsigned turn) const {
    if (threadIdx.x % 32 == 0) emptied(turn).arrive();
  }

  char* slots;
  Barriers barriers;
};

// A warp has a quarter of a step's keys, which lie in one page. Those not in the cache become zeros.
template <int kDim>
INLINE void feed(const AttentionKernel& in, const Ring<kDim>& ring) {
  constexpr int kKeys = step_keys(kDim), kWarpKeys = kKeys / 4, kLanes = 8 * panels(kDim),
                kPassKeys = 32 / kLanes;
  const Cache& cache = in.heads.cache;
  const unsigned lane = threadIdx.x % 32, own = threadIdx.x / 32 % 4 * kWarpKeys, piece = lane % kLanes;
  const int pitch = in.direct ? 2 * in.heads.source.stride : cache.row_bytes;
  const int to_values = (in.direct ? cache.kv_heads : kPageTokens) * cache.row_bytes;
  unsigned turn = 0;
  const auto announce_last = [&] {
    show_to_tensor_cores();
    __syncwarp();
    if (lane == 0 && turn != 0) ring.filled(turn - 1).arrive();
  };
  for_pairs(in, 0, [&](Work work, Keys keys, bool) {
    work.end_key = keys.end;
    const auto find = [&](int key) {
      return work.cached_head(key - key % kPageTokens) + key % kPageTokens * pitch;
    };
    const char* next = find(keys.first + own);
#pragma unroll 1
    for (int first = keys.first + own; first - int(own) < keys.end; first += kKeys) {
      const char* rows = next + (lane / kLanes * pitch + 16 * piece);
      next = find(first + kKeys);
      const unsigned skipped = max(keys.lowest - first, 0),
                     count = 8 * piece < cache.head_dim ? max(keys.end - first - int(skipped), 0) : 0;
#pragma unroll 1
      for (int side = 0; side < 2; ++side, ++turn, rows += to_values) {
        ring.emptied(turn).await(turn / ring.kSlots + 1);  // the round before the first counts as past
        char* slot = ring.slots + ring.offset(turn) + panel_bytes(own);
        const char* from = rows;
        if (piece < kDim / 8)
          UNROLLED (i, kWarpKeys / kPassKeys) {
            const unsigned row = i * kPassKeys + lane / kLanes;
            start_copy(slot + piece_offset(kKeys, row % 8, piece) + panel_bytes(i * kPassKeys / 8 * 8), from,
                       lane / kLanes - skipped + i * kPassKeys < count);
            keep(from += kPassKeys * pitch);
          }
        end_copy_group();
        await_copies(1);
        announce_last();
      }
    }
  });
  await_copies(0);
  announce_last();
}

// A warp's 16 queries. Each four of sums or scores is laid out as multiply_add() has them.
template <int kDim>
struct Queries {
  static constexpr int kKeys = step_keys(kDim), kParts = ceil_div(kDim, 128), kEights = kDim / 8 / kParts;

  INLINE void stage(char* staged) const {
    constexpr int kVectors = kDim / 4, kBatch = kDim < 128 ? kDim / 8 : 16;
#pragma unroll 1
    for (int start = 0; start < kDim / 8; start += kBatch) {
      const auto index = [&](int i) { return (start + i) * 32 + threadIdx.x % 32; };
      Place places[kBatch];
      float4 x[kBatch];
      UNROLLED (i, kBatch) places[i] = work.place(first_query + index(i) / kVectors, index(i) % kVectors * 4);
      load(work.in.heads.source, places, false, x, work.in.control);
      UNROLLED (i, kBatch)
        at<uint2>(staged + piece_offset(gpu::kWideTileTokens, first_query + index(i) / kVectors,
                                        index(i) % kVectors / 2),
                  index(i) % 2) = to_halves(x[i] * (work.in.scale * kLog2E));
    }
    show_to_tensor_cores();
  }

  INLINE void score(uint32_t queries, uint32_t keys) {
    UNROLLED (k, kDim / 16) {
      const uint64_t left = operand_at(queries, k / 4 * panel_bytes(gpu::kWideTileTokens) + k % 4 * 32),
                     right = operand_at(keys, k / 4 * panel_bytes(kKeys) + k % 4 * 32);
      k == 0 ? start_scores<false>(left, right, scores) : start_scores<true>(left, right, scores);
    }
    end_products();
  }

  // Values are read transposed, and their description has the bytes from one panel to the next.
  INLINE void add_values(uint32_t values) {
    UNROLLED (k, kKeys / 16)
      UNROLLED (part, kParts)
        start_values(
            weights[k],
            operand_at(values, 2 * part * panel_bytes(kKeys) + panel_bytes(16 * k), panel_bytes(kKeys)),
            sums[part]);
    end_products();
  }

  /// Makes the scores weights. The sums are then still to be multiplied by `kept`, if it returns true.
  INLINE bool weigh(int first) {
    pin(scores);
    const auto score = [&](int n, int side, int i) -> float& { return (&scores[n].x)[2 * side + i]; };
    if (__any_sync(kWarp, first < seen[1].x || first + kKeys > seen[0].y))
      UNROLLED (side, 2) {
        const unsigned start = first + threadIdx.x % 4 * 2 - seen[side].x,
                       count = max(seen[side].y - seen[side].x, 0);
        UNROLLED (n, kKeys / 8)
          UNROLLED (i, 2)
            if (start + n * 8 + i >= count) score(n, side, i) = -INFINITY;
      }
    float highest[2][2] = {{peaks[0], peaks[0]}, {peaks[1], peaks[1]}};
    UNROLLED (n, kKeys / 8)
      UNROLLED (i, 4) highest[i / 2][i % 2] = fmaxf(highest[i / 2][i % 2], score(n, i / 2, i % 2));
    UNROLLED (side, 2) highest[side][0] = fmaxf(highest[side][0], highest[side][1]);
    // What is taken off the scores may lag behind the largest, which spares most rescalings.
    const bool rises = __any_sync(kWarp, highest[0][0] > peaks[0] + 8 || highest[1][0] > peaks[1] + 8);
    if (rises)
      UNROLLED (side, 2) {
        const float peak = over_team<Max>(highest[side][0], 4);
        totals[side] *= kept[side] = power_of_two(peaks[side] - peak);
        peaks[side] = peak;
      }
    UNROLLED (n, kKeys / 8)
      UNROLLED (i, 4)
        totals[i / 2] += score(n, i / 2, i % 2) = power_of_two(score(n, i / 2, i % 2) - peaks[i / 2]);
    pin(scores);
    return rises;
  }

  INLINE void narrow_weights() {
    UNROLLED (k, kKeys / 16) weights[k] = to_halves(scores[2 * k], scores[2 * k + 1]);
  }
  INLINE void pin_sums() {
    UNROLLED (part, kParts) pin(sums[part]);
  }
  INLINE void scale_sums() {
    UNROLLED (part, kParts)
      UNROLLED (n, kEights) sums[part][n] = sums[part][n] * float4{kept[0], kept[0], kept[1], kept[1]};
  }

  // Neighbouring lanes swap halves, so that each has four columns of one query.
  INLINE void store() {
    const int lane = threadIdx.x % 32, query = first_query + lane / 4 + lane % 2 * 8;
    UNROLLED (side, 2) kept[side] = work.share(0, peaks[side], over_team<Sum>(totals[side], 4));
    scale_sums();
    float sum = 0, peak = 0;
    constexpr int kBatch = kEights == 10 ? 10 : 8;
    UNROLLED (batch, kDim / 8 / kBatch) {
      Place places[kBatch];
      float4 x[kBatch];
      UNROLLED (i, kBatch) {
        const int n = batch * kBatch + i, d = 8 * n + lane % 4 / 2 * 4;
        const float4 own = sums[n / kEights][n % kEights];
        const float a = __shfl_xor_sync(kWarp, lane % 2 ? own.x : own.z, 1),
                    b = __shfl_xor_sync(kWarp, lane % 2 ? own.y : own.w, 1);
        x[i] = (lane % 2 ? float4{a, b, own.z, own.w} : float4{own.x, own.y, a, b}) + work.value_bias(d);
        places[i] = work.place(query, d);
        sum += sum_of(x[i]), peak = peak_of(x[i], peak);
      }
      work.store_results(places, false, x);
    }
    work.check_results(sum, peak);
  }

  const Work& work;
  const int first_query;
  const int2 seen[2] = {work.seen(first_query + threadIdx.x % 32 / 4),
                        work.seen(first_query + threadIdx.x % 32 / 4 + 8)};
  float4 sums[kParts][kEights] = {}, scores[kKeys / 8] = {};
  uint4 weights[kKeys / 16];
  float peaks[2] = {kLowest, kLowest}, totals[2] = {}, kept[2];
};

template <int kDim>
INLINE void consume(const AttentionKernel& in, const Ring<kDim>& ring, int warp) {
  const int team = warp / 4;
  char* staged = ring.slots + ring.kSlots * slot_bytes(kDim) + team * query_bytes(kDim);
  const uint32_t slots = shared_address(ring.slots), own = shared_address(staged);
  const auto take_turn = [&] { asm volatile("bar.sync %0, 256;" ::"r"(1 + team) : "memory"); };
  const auto pass_turn = [&] { asm volatile("bar.arrive %0, 256;" ::"r"(2 - team) : "memory"); };
  if (team == 1) pass_turn();
  unsigned turn = 0;
  for_pairs(in, team, [&](const Work& work, Keys keys, bool stores) {
    Queries<kDim> queries{work, warp % 4 * 16};
    queries.stage(staged);
    asm volatile("bar.sync %0, 128;" ::"r"(3 + team) : "memory");
    ring.await_filled(turn);
    begin_products();
    queries.score(own, slots + ring.offset(turn));
    await_products<0>();
    ring.release(turn);
    queries.weigh(keys.first);
    queries.narrow_weights();
    // A step's scores are weighed while the values of the step before are added.
#pragma unroll 1
    for (int first = keys.first + queries.kKeys; first < keys.end; first += queries.kKeys, turn += 2) {
      ring.await_filled(turn + 2), ring.await_filled(turn + 1);
      take_turn();
      queries.pin_sums();
      begin_products();
      queries.score(own, slots + ring.offset(turn + 2));
      queries.add_values(slots + ring.offset(turn + 1));
      pass_turn();
      await_products<1>();
      ring.release(turn + 2);
      const bool rises = queries.weigh(first);
      await_products<0>();
      queries.pin_sums();
      ring.release(turn + 1);
      if (rises) queries.scale_sums();
      queries.narrow_weights();
    }
    ring.await_filled(turn + 1);
    queries.pin_sums();
    begin_products();
    queries.add_values(slots + ring.offset(turn + 1));
    await_products<0>();
    queries.pin_sums();
    ring.release(turn + 1);
    turn += 2;
    if (stores) queries.store();
  });
  if (team == 0) take_turn();
}

#endif

template <int kDim>
__global__ void __launch_bounds__(3 * kTeamThreads, 1)
    attend_in_teams(const __grid_constant__ AttentionKernel in) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ char shared[];
  __shared__ uint64_t states[2 * slot_count(kDim)];
  const Ring<kDim> ring{aligned_for_operands<char>(shared), Barriers(states)};
  const int warp = __shfl_sync(kWarp, threadIdx.x / 32, 0);
  admit_next();
  if (threadIdx.x < ring.kSlots)
    ring.filled(threadIdx.x).expect_arrivals(4), ring.emptied(threadIdx.x).expect_arrivals(8);
  __syncthreads();
  await_inputs();
  if (warp >= 8) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    feed(in, ring);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    consume(in, ring, warp);
  }
#endif
}

template <int kDim>
void launch_for(Stream& stream, const AttentionKernel& kernel) {
  run(stream, attend_in_teams<kDim>, std::min(pair_count(kernel), stream.card.cores), 3 * kTeamThreads,
      kOperandAlignment + slot_count(kDim) * slot_bytes(kDim) + 2 * query_bytes(kDim), kernel);
}

}  // namespace

bool suits_teams(const Card& card, const AttentionKernel& kernel) {
  const Cache& cache = kernel.heads.cache;
  return card.teams && kernel.wide && cache.number_bytes == 2 && cache.head_dim > 32 &&
         cache.head_dim <= 256 && !kernel.relative_bias && kernel.soft_cap == 0 &&
         kernel.most_keys >= kFewestTeamKeys;
}

void launch_teams(Stream& stream, const AttentionKernel& kernel) {
  const int dim = kernel.heads.cache.head_dim;
  (dim <= 64    ? launch_for<64>
   : dim <= 80  ? launch_for<80>
   : dim <= 128 ? launch_for<128>
                : launch_for<256>)(stream, kernel);
}

}  // namespace plancha::cuda

// rope_store, and attention in float32.
#include "backends/cuda/kernels/attention.cuh"

namespace plancha::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarpQueries = kFloatQueries / (kAttentionThreads / 32);

constexpr int heads_of(const RopeStoreKernel& in) {
  return (in.queries.data ? in.heads.count : 0) + (in.stores ? 2 * in.heads.cache.kv_heads : 0);
}

// A team for each head of each token. Queries that need no change stay where they are.
template <bool kRagged, int kRounds>
__global__ void __launch_bounds__(kThreads) rope_store(const __grid_constant__ RopeStoreKernel in) {
  admit_next();
  const Cache& cache = in.heads.cache;
  const unsigned lanes = team_lanes(cache),
                 team = (blockIdx.x * kThreads + threadIdx.x) >> (__ffs(lanes) - 1);
  const bool exists = team / heads_of(in) < in.tokens;
  const int row = exists ? team / heads_of(in) : 0;
  const gpu::RowEntry entry = in.heads.rows[row];
  const bool stores = exists && !is_void(in.control);
  Head<kRagged, kRounds> head(in.heads, lanes, row,
                              team % heads_of(in) + (in.queries.data ? 0 : in.heads.count));
  await_inputs();
  head.fetch(in.heads, in.control);
  const bool is_query = head.head < in.heads.count;
  head.keep(in.heads, entry, stores && !is_query);
  if (exists && is_query)
    UNROLLED (side, 2 * kRounds)
      store(in.queries, head_place(cache, lanes, side, row, head.head * cache.head_dim), kRagged,
            head.x[side]);
}

// A page at a time. For the scores a lane has a key; for the sums it has four dimensions in every 128.
template <int kHeld>
__global__ void __launch_bounds__(kAttentionThreads) attend(const __grid_constant__ AttentionKernel in) {
  extern __shared__ float4 shared[];
  admit_next();
  const Work work(in, in.wide, false, kFloatQueries);
  await_inputs();
  if (work.is_idle()) return;
  const Cache& cache = in.heads.cache;
  const int vectors = padded_dim(cache) / 4, pitch = vectors + 1, lane = threadIdx.x % 32;
  const int first_query = threadIdx.x / 32 * kWarpQueries;
  float4 *queries = shared, *page = shared + kFloatQueries * pitch;
  for (int i = threadIdx.x; i < kFloatQueries * vectors; i += kAttentionThreads) {
    float4 x[1];
    load(in.heads.source, {work.place(i / vectors, i % vectors * 4)}, is_ragged(cache), x, in.control);
    queries[i / vectors * pitch + i % vectors] = x[0] * (in.scale * kLog2E);
  }

  float4 sums[kWarpQueries][kHeld] = {};
  float peaks[kWarpQueries], totals[kWarpQueries] = {};
  UNROLLED (q, kWarpQueries) peaks[q] = kLowest;
  for (int first = work.first_key; first < work.end_key; first += kPageTokens) {
    const char* head = work.cached_head(first);
    const auto stage = [&](int first_slot) {
      __syncthreads();
      const int key = threadIdx.x / 4;
      const bool exists = first + key >= work.lowest_key && first + key < work.end_key;
#pragma unroll 4
      for (int i = threadIdx.x % 4; i < vectors; i += 4)
        page[key * pitch + i] = exists ? load_cached(cache, head, first_slot + key, 4 * i) : splat(0);
      __syncthreads();
    };
    const bool works = first_query < work.queries;
    stage(0);
    float weights[kWarpQueries] = {};
    for (int i = 0; works && i < vectors; ++i)
      UNROLLED (q, kWarpQueries)
        weights[q] = dot(queries[(first_query + q) * pitch + i], page[lane * pitch + i], weights[q]);
    UNROLLED (q, kWarpQueries) {
      if (in.soft_cap != 0) weights[q] = work.capped(weights[q], true);
      if (in.relative_bias) weights[q] += work.bias(first_query + q, first + lane);
      const int2 seen = work.seen(first_query + q);
      if (first + lane < seen.x || first + lane >= seen.y) weights[q] = -INFINITY;
      const float peak = fmaxf(peaks[q], over_team<Max>(weights[q])), kept = exp2f(peaks[q] - peak);
      weights[q] = exp2f(weights[q] - peak);
      totals[q] = totals[q] * kept + weights[q], peaks[q] = peak;
      UNROLLED (j, kHeld) sums[q][j] = sums[q][j] * kept;
    }
    stage(kPageTokens);
#pragma unroll 4
    for (int key = 0; works && key < kPageTokens; ++key)
      UNROLLED (j, kHeld) {
        if (32 * j >= vectors) break;
        const float4 value = page[key * pitch + min(32 * j + lane, vectors - 1)];
        UNROLLED (q, kWarpQueries) sums[q][j] = sums[q][j] + value * __shfl_sync(kWarp, weights[q], key);
      }
  }
  UNROLLED (q, kWarpQueries) {
    float4* row = queries + (first_query + q) * pitch;
    UNROLLED (j, kHeld)
      if (32 * j + lane < vectors) row[32 * j + lane] = sums[q][j];
    const float total = over_team<Sum>(totals[q]);
    if (lane == 0) row[vectors] = {peaks[q], total};
  }
  __syncthreads();
  work.merge(queries, 1, kFloatQueries, vectors, is_ragged(cache));
}

}  // namespace

void launch(Stream& stream, const RopeStoreKernel& kernel) {
  const int64_t threads = int64_t(kernel.tokens) * heads_of(kernel) * team_lanes(kernel.heads.cache);
  const bool ragged = is_ragged(kernel.heads.cache);
  run(stream,
      kernel.heads.cache.head_dim > 256 ? (ragged ? rope_store<true, 2> : rope_store<false, 2>)
                                        : (ragged ? rope_store<true, 1> : rope_store<false, 1>),
      ceil_div(threads, kThreads), kThreads, 0, kernel);
}

void launch_floats(Stream& stream, const AttentionKernel& kernel) {
  run(stream, kernel.heads.cache.head_dim > 256 ? attend<4> : attend<2>,
      kernel.tile_count * kernel.tile_blocks * kernel.splits, kAttentionThreads,
      (kFloatQueries + kPageTokens) * (padded_dim(kernel.heads.cache) * 4 + 16), kernel);
}

}  // namespace plancha::cuda

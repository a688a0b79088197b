// Flash attention on tensor cores. Keys and values pass through a ring in shared memory, 64 at a step. In a
// wide tile each warp has 16 tokens; for a single token each has 16 of the step's keys.
#include <bit>

#include "backends/cuda/kernels/attention.cuh"

namespace plancha::cuda {
namespace {

constexpr int kWarps = kAttentionThreads / 32;
constexpr int kOwnRows = kBlockHeads + 2;  // a single token's queries, key and value

constexpr int tile_dim(const Cache& cache) {
  return int(std::bit_ceil(unsigned(std::max(cache.head_dim, 32))));
}
// Past 256, a block's registers cannot hold the sums of a whole head.
constexpr int value_dim(int dim) { return dim > 256 ? kSliceDim : dim; }
constexpr int stage_bytes(int dim) { return kStepKeys * (dim + value_dim(dim)) * 2; }
constexpr int own_bytes(int dim, bool wide) { return wide ? 0 : kOwnRows * dim * 2; }

// Rows of f16 in pieces of eight, shuffled so that one piece of eight rows meets every bank.
template <int kPieces>
struct Rows {
  INLINE uint4* operator()(int row, int piece) const {
    return start + row * kPieces + (piece ^ (kPieces == 4 ? row / 2 % 4 : row % 8));
  }
  uint4* start;
};

// Starts copying the keys from `first` on and their values, or only those from `kFirstSide` to `kLastSide`,
// which counts keys as 0. Those not in the cache become zeros.
template <int kFirstSide, int kLastSide, int kPieces>
INLINE void copy_rows(const Work& work, const char* const (&heads)[2], int first, Rows<kPieces> rows) {
  constexpr int kPassKeys = kAttentionThreads / kPieces, kSides = kLastSide - kFirstSide + 1;
  const Cache& cache = work.in.heads.cache;
  const int piece = threadIdx.x % kPieces, own = threadIdx.x / kPieces;
  const int d = piece * 8 + (kFirstSide == 1 ? work.first_dim : 0);
  const int end = d >= cache.head_dim ? 0
                  : work.in.stores    ? min(work.end_key, work.tile.first_index)
                                      : work.end_key;
  const auto for_pass = [&](int i, const auto& copy) {
    const int key = i / kSides * kPassKeys + own, page = i / kSides * kPassKeys / kPageTokens;
    copy(rows(i % kSides * kStepKeys + key, piece), page ? heads[1] : heads[0], key - page * kPageTokens,
         kFirstSide + i % kSides, first + key >= work.lowest_key && first + key < end);
  };
  if (cache.number_bytes == 2) {
    const int pitch = work.in.direct ? 2 * work.in.heads.source.stride : cache.row_bytes;
    const int to_values = work.in.direct ? cache.kv_heads * cache.row_bytes : kPageTokens * cache.row_bytes;
    UNROLLED (i, kSides * kPieces / 2)
      for_pass(i, [&](uint4* target, const char* head, int key, int side, bool exists) {
        start_copy(target, head + uint32_t(key * pitch + 2 * d + side * to_values), exists);
      });
  } else {
#pragma unroll 2
    for (int i = 0; i < kSides * kPieces / 2; ++i)
      for_pass(i, [&](uint4* target, const char* head, int key, int side, bool exists) {
        Cache bytes = cache;
        bytes.number_bytes = 1;
        UNROLLED (j, 2)
          at<uint2>(target, j) =
              exists ? to_halves(load_cached(bytes, head, side * kPageTokens + key, d + j * 4)) : uint2{};
      });
  }
}

template <int kDim>
struct Stage {
  INLINE Stage(uint4* ring, int index)
      : keys{ring + index * (stage_bytes(kDim) / 16)}, values{keys.start + kStepKeys * kDim / 8} {}

  INLINE void fill(const Work& work, int first) const {
    if (first < work.end_key) {
      const char* const heads[] = {work.cached_head(first), work.cached_head(first + kPageTokens)};
      constexpr bool kApart = kDim > 128;
      copy_rows<0, kApart ? 0 : 1>(work, heads, first, keys);
      if constexpr (kApart) copy_rows<1, 1>(work, heads, first, values);
    }
    end_copy_group();
  }

  Rows<kDim / 8> keys;
  Rows<value_dim(kDim) / 8> values;
};

template <int kPieces>
INLINE void stage_tokens(const Work& work, Rows<kPieces> queries) {
  constexpr int kBatch = 4, kVectors = 2 * kPieces;
  const AttentionKernel& in = work.in;
  if (const Source& source = in.heads.source; source.halves && !source.row_scales) {
    const int piece = threadIdx.x % kPieces;
    const Place corner = work.place(0, min(8 * piece, in.heads.cache.head_dim - 8));
    const auto query = [&](int i) { return (i * kAttentionThreads + threadIdx.x) / kPieces; };
    const float scale = 8 * piece < in.heads.cache.head_dim ? in.scale * kLog2E : 0;
    Eights<kPieces / 2> x(source, corner.column, [&](int i) { return corner.row + work.token(query(i)); });
    UNROLLED (i, kPieces / 2)
      *queries(query(i), piece) = to_halves(x.four(i, 0) * scale, x.four(i, 1) * scale);
    return check_range(in.control, x.peak());
  }
#pragma unroll 1
  for (int start = 0; start < kPieces; start += kBatch) {
    const int vector = threadIdx.x % kVectors;
    const auto query = [&](int i) { return ((start + i) * kAttentionThreads + threadIdx.x) / kVectors; };
    Place places[kBatch];
    float4 x[kBatch];
    UNROLLED (i, kBatch) places[i] = work.place(query(i), 4 * vector);
    load(in.heads.source, places, false, x, in.control);
    UNROLLED (i, kBatch)
      at<uint2>(queries(query(i), vector / 2), vector % 2) = to_halves(x[i] * (in.scale * kLog2E));
  }
}

// Waits for the inputs itself. With `stores` it takes the token's key and value too, and keeps them.
template <int kPieces>
INLINE void stage_heads(const Work& work, Rows<kPieces> own) {
  constexpr int kLanes = std::min(kPieces, 32), kRounds = kPieces / kLanes;
  const AttentionKernel& in = work.in;
  const Cache& cache = in.heads.cache;
  for (int i = threadIdx.x; i < kOwnRows * kPieces; i += kAttentionThreads) own.start[i] = {};
  __syncthreads();
  const int count = work.queries + (in.stores ? 2 : 0);
  const gpu::RowEntry entry = in.heads.rows[work.tile.first_row];
  const bool keeps = work.end_key > work.tile.first_index && work.first_head == work.kv_head * in.group &&
                     work.first_dim == 0 && !is_void(in.control);
#pragma unroll 1
  for (int start = 0; start < count; start += kAttentionThreads / kLanes) {
    const int index = start + threadIdx.x / kLanes, past = min(index, count - 1) - work.queries;
    Head<false, kRounds> head(
        in.heads, kLanes, work.tile.first_row,
        past < 0 ? work.head(index) : in.heads.count + past * cache.kv_heads + work.kv_head);
    await_inputs();
    head.fetch(in.heads, in.control);

    if (index < count)
      UNROLLED (side, 2 * kRounds) {
        const Place place = head_place(cache, kLanes, side);
        const float4 x = head.x[side] * (past < 0 ? in.scale * kLog2E : 1);
        if (place.count > 0)
          at<uint2>(own(past < 0 ? index : kBlockHeads + past, place.column >> 3), place.column >> 2 & 1) =
              to_halves(x);
      }
    head.keep(in.heads, entry, keeps && index < count && past >= 0);
  }
}

template <int kDim, bool kWide, bool kPlain>
__global__ void __launch_bounds__(kAttentionThreads, kDim >= 128  ? 2
                                                     : !kWide     ? 4
                                                     : kDim == 64 ? 5
                                                                  : 6)
    attend(const __grid_constant__ AttentionKernel in) {
  constexpr int kPieces = kDim / 8, kValuePieces = value_dim(kDim) / 8, kSides = kWide ? 2 : 1;
  constexpr int kWarpKeys = kWide ? kStepKeys : kStepKeys / kWarps,
                kKeys = std::min(kWarpKeys, kDim == 128 ? 64 : 32);
  extern __shared__ uint4 shared[];

  admit_next();
  const Work work(in, kWide, kPlain, gpu::kWideTileTokens);
  // A token's earlier keys are older than this step, so their copies start before the wait.
  if (!in.stores || work.is_idle()) await_inputs();
  if (work.is_idle()) return;
  const int warp = __shfl_sync(kWarp, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const auto ring = [&](int stage) { return Stage<kDim>(shared, stage); };
  // A wide tile's queries pass through the last stage before its first use.
  const Rows<kPieces> own = ring(in.stages - kWide).keys;
#pragma unroll 1
  for (int stage = 0; stage < in.stages - kWide; ++stage)
    ring(stage).fill(work, work.first_key + stage * kStepKeys);
  if (kWide)
    stage_tokens(work, own);
  else
    stage_heads(work, own);
  __syncthreads();
  uint4 queries[kDim / 16];
  UNROLLED (k, kDim / 16)
    queries[k] = load_operands(own(kWide ? warp * 16 + lane % 16 : lane % 8, 2 * k + lane / 16));
  if (kWide) __syncthreads(), ring(in.stages - 1).fill(work, work.first_key + (in.stages - 1) * kStepKeys);

  float sums[kValuePieces][4] = {}, peaks[2] = {kLowest, kLowest}, totals[2] = {};
  const int first_query = kWide ? warp * 16 : 0;
  const int first_own = work.tile.first_index + first_query, last_own = first_own + (kWide ? 15 : 0);
  const int stop = first_query >= work.queries ? 0 : min(work.end_key, work.end_seen(last_own));
  const int all_see = min(work.end_key, work.end_seen(first_own));
#pragma unroll 1
  for (int step_key = work.first_key, stage = 0; step_key < work.end_key; step_key += kStepKeys) {
    const Stage<kDim> staged = ring(stage);
    await_copies(in.stages - 1);
    __syncthreads();
    if (!kWide && in.stores && first_own < step_key + kStepKeys) {
      const int is_value = threadIdx.x / kPieces, piece = threadIdx.x % kPieces;
      if (is_value == 0) *staged.keys(first_own - step_key, piece) = *own(kBlockHeads, piece);
      if (is_value == 1 && piece < kValuePieces)
        *staged.values(first_own - step_key, piece) = *own(kBlockHeads + 1, work.first_dim / 8 + piece);
      __syncthreads();
    }
#pragma unroll 1
    for (int done = 0; done < kWarpKeys; done += kKeys) {
      const int warp_key = kWide ? done : warp * kKeys, first = step_key + warp_key;
      if (first >= stop) break;
      float scores[kKeys / 8][4] = {};
      UNROLLED (k, kDim / 16)
        UNROLLED (n, kKeys / 16) {
          const uint4 keys =
              load_operands(staged.keys(warp_key + n * 16 + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
          multiply_add(queries[k], {keys.x, keys.y}, scores[2 * n]);
          multiply_add(queries[k], {keys.z, keys.w}, scores[2 * n + 1]);
        }
      if (!kPlain && in.soft_cap != 0)
        UNROLLED (n, kKeys / 8)
          UNROLLED (i, 2 * kSides) scores[n][i] = work.capped(scores[n][i], false);
      if (in.relative_bias)
        UNROLLED (n, kKeys / 8)
          UNROLLED (i, 2 * kSides)
            scores[n][i] +=
                work.bias(first_query + i / 2 * 8 + lane / 4, first + n * 8 + lane % 4 * 2 + i % 2);
      const int last = first + kKeys - 1;
      if (last >= all_see || (in.window != 0 && first + in.window <= last_own))
        UNROLLED (side, kSides) {
          const int2 seen = work.seen(first_query + side * 8 + lane / 4);
          const unsigned start = first + lane % 4 * 2 - seen.x, count = max(seen.y - seen.x, 0);
          UNROLLED (n, kKeys / 8)
            UNROLLED (i, 2)
              if (start + n * 8 + i >= count) scores[n][2 * side + i] = -INFINITY;
        }
      UNROLLED (side, kSides) {
        float peak = peaks[side];
        UNROLLED (n, kKeys / 8)
          UNROLLED (i, 2) peak = fmaxf(peak, scores[n][2 * side + i]);
        // What is taken off the scores may lag behind the largest, which spares most rescalings.
        if (__any_sync(kWarp, peak > peaks[side] + 8)) {
          peak = over_team<Max>(peak, 4);
          const float kept = power_of_two(peaks[side] - peak);
          UNROLLED (n, kValuePieces)
            UNROLLED (i, 2) sums[n][2 * side + i] *= kept;
          totals[side] *= kept, peaks[side] = peak;
        }
        UNROLLED (n, kKeys / 8)
          UNROLLED (i, 2)
            totals[side] += scores[n][2 * side + i] = power_of_two(scores[n][2 * side + i] - peaks[side]);
      }
      UNROLLED (k, kKeys / 16) {
        const auto pair = [&](int n, int side) {
          return side < kSides ? to_halves(scores[2 * k + n][2 * side], scores[2 * k + n][2 * side + 1]) : 0;
        };
        const uint4 weights{pair(0, 0), pair(0, 1), pair(1, 0), pair(1, 1)};
        UNROLLED (n, kValuePieces / 2) {
          const uint4 values =
              load_operands<true>(staged.values(warp_key + k * 16 + lane % 16, 2 * n + lane / 16));
          multiply_add(weights, {values.x, values.y}, sums[2 * n]);
          multiply_add(weights, {values.z, values.w}, sums[2 * n + 1]);
        }
      }
    }
    __syncthreads();
    staged.fill(work, step_key + in.stages * kStepKeys);
    stage = stage + 1 == in.stages ? 0 : stage + 1;
  }

  // The sums go through the ring, which is free now, so that they are stored in whole vectors.
  constexpr int kVectors = 2 * kValuePieces, kAcross = ceil_div(kVectors, 32);
  float4* all = reinterpret_cast<float4*>(shared);
  const auto vector = [&](int i) { return i % kAcross * 32 + unsigned(lane) % kVectors; };
  float4 bias[kAcross];
  Place corners[kAcross];
  UNROLLED (i, kAcross) {
    bias[i] = kWide ? work.value_bias(work.first_dim + 4 * vector(i)) : splat(0);
    corners[i] = work.place(0, work.first_dim + 4 * vector(i));
  }
  float sum = 0, peak = 0;
  UNROLLED (side, kSides) {
    const float total = over_team<Sum>(totals[side], 4),
                factor = kWide ? work.share(0, peaks[side], total) : 1;
    float4* row = all + (warp * 8 + lane / 4) * (kVectors + 1);
    UNROLLED (n, kValuePieces)
      at<float2>(row, n * 4 + lane % 4) = {sums[n][2 * side] * factor, sums[n][2 * side + 1] * factor};
    if (!kWide && lane % 4 == 0) row[kVectors] = {peaks[side], total};
    if (!kWide) break;
    __syncwarp();
    UNROLLED (i, kVectors / 4) {
      const int own_row = (i * 32 + unsigned(lane)) / kVectors, query = first_query + side * 8 + own_row;
      const float4 x = all[(warp * 8 + own_row) * (kVectors + 1) + vector(i)] + bias[i % kAcross];
      const Place corner = corners[i % kAcross];
      if (query >= work.queries) continue;
      sum += sum_of(x), peak = peak_of(x, peak);
      work.store_result({corner.row + query, corner.column, corner.count}, false, x);
    }
    __syncwarp();
  }
  if (kWide) work.check_results(sum, peak);
  if (!kWide) __syncthreads(), work.merge(all, kWarps, kBlockHeads, kVectors, false);
}

template <int kDim>
auto variant_for(const AttentionKernel& in) {
  constexpr bool kHasPlain = kDim <= 128;
  if (is_plain(in)) return in.wide ? attend<kDim, true, kHasPlain> : attend<kDim, false, kHasPlain>;
  return in.wide ? attend<kDim, true, false> : attend<kDim, false, false>;
}

auto kernel_for(const AttentionKernel& in) {
  const int dim = tile_dim(in.heads.cache);
  return dim == 32    ? variant_for<32>(in)
         : dim == 64  ? variant_for<64>(in)
         : dim == 128 ? variant_for<128>(in)
         : dim == 256 ? variant_for<256>(in)
                      : variant_for<512>(in);
}

}  // namespace

bool attends_on_tensor_cores(const Card& card, const Cache& cache) {
  const int dim = tile_dim(cache);
  return cache.number_bytes < 4 && !is_ragged(cache) &&
         stage_bytes(dim) + own_bytes(dim, false) <= card.shared_bytes;
}

void fit(const Card& card, AttentionKernel& kernel) {
  const Cache& cache = kernel.heads.cache;
  const bool tensor_cores = attends_on_tensor_cores(card, cache);
  const int dim = tile_dim(cache), stage = stage_bytes(dim), own = own_bytes(dim, kernel.wide);
  kernel.group = kernel.heads.count / cache.kv_heads;
  kernel.slices = tensor_cores ? ceil_div(cache.head_dim, value_dim(dim)) : 1;
  kernel.tile_blocks =
      kernel.slices * (!kernel.wide
                           ? cache.kv_heads * ceil_div(kernel.group, kBlockHeads)
                           : kernel.heads.count * (tensor_cores ? 1 : gpu::kWideTileTokens / kFloatQueries));
  const int blocks = kernel.tile_count * kernel.tile_blocks, steps = ceil_div(kernel.most_keys, kStepKeys);
  // Merging parts costs about as much as three steps on tensor cores.
  const int most_splits = kernel.wide ? 1 : tensor_cores ? steps / (dim > 128 ? 1 : 4) : steps;
  kernel.splits = std::clamp(std::min(card.cores / blocks, most_splits), 1, 32);
  kernel.part_vectors = kBlockHeads * ((tensor_cores ? value_dim(dim) : padded_dim(cache)) / 4 + 1);
  // With a block a core, a deep ring has most keys ready when the queries come.
  const bool is_deep = !kernel.wide && blocks * kernel.splits <= card.cores;
  const int half_core = (card.core_shared_bytes / 2 - 2048 - own) / stage;
  const int wanted = dim > 128 ? std::clamp(half_core, 1, 2) : is_deep ? std::clamp(half_core, 2, 4) : 2;
  kernel.stages = std::min(wanted, (card.shared_bytes - own) / stage);
  kernel.shared_bytes = kernel.stages * stage + own;
  // Idle blocks hold the other cores' places, so that the next kernel's blocks fall one to a core.
  kernel.blocks = is_deep && card.overlaps ? card.cores : blocks * kernel.splits;
  if (is_deep) kernel.shared_bytes = in_halves(card, kernel.shared_bytes);
}

void launch(Stream& stream, const AttentionKernel& kernel) {
  const Cache& cache = kernel.heads.cache;
  if (!attends_on_tensor_cores(stream.card, cache)) return launch_floats(stream, kernel);
  if (suits_teams(stream.card, kernel)) return launch_teams(stream, kernel);
  run(stream, kernel_for(kernel), kernel.blocks, kAttentionThreads, kernel.shared_bytes, kernel);
}

}  // namespace plancha::cuda

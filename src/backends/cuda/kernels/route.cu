// The router's product, and what lies around the experts' products of many rows: choosing, sorting and
// mixing.
#include "backends/cuda/kernels/route.cuh"
#include "backends/cuda/kernels/source.cuh"

namespace plancha::cuda {
namespace {

constexpr int kThreads = 256;

/// Sums each of the values over the warp. Lane i is left with that of value i * kCount / 32.
template <int kCount>
INLINE float sum_each(float (&values)[kCount]) {
  UNROLLED (step, 5) {
    const int mask = 16 >> step, kept = kCount >> (step + 1);
    const bool upper = threadIdx.x & mask;
    if (kept == 0) values[0] += __shfl_xor_sync(kWarp, values[0], mask);
    UNROLLED (i, kCount / 2)
      if (i < kept)
        values[i] = (upper ? values[i + kept] : values[i]) +
                    __shfl_xor_sync(kWarp, upper ? values[i] : values[i + kept], mask);
  }
  return values[0];
}

// A block has kExperts for kTokens, and its threads divide the columns, kHeld each at a time. One row's
// squares are a last sum.
template <int kExperts, int kTokens, int kHeld, int kBlockThreads>
__global__ void __launch_bounds__(kBlockThreads, 2) score(const __grid_constant__ ScoreKernel in) {
  constexpr bool kNorms = kTokens == 1;
  constexpr int kSums = kExperts * kTokens + kNorms;
  __shared__ float by_warp[kBlockThreads / 32][kSums];
  admit_next();
  const int first_token = blockIdx.y * kTokens, source_stride = round_up(in.width, 4);
  for (int first = in.first + blockIdx.x * kExperts; first < in.end; first += gridDim.x * kExperts) {
    float sums[kSums] = {};
    for (int start = threadIdx.x; start < in.width; start += kHeld * kBlockThreads) {
      const auto read = [&](const float* row, int i) {
        return start + i * kBlockThreads < in.width ? row[start + i * kBlockThreads] : 0;
      };
      float weights[kExperts][kHeld];
      UNROLLED (e, kExperts) {
        const int expert = min(first + e, in.end - 1);
        const float* row = expert < in.count ? in.router + size_t(expert) * in.width : in.shared_gate;
        UNROLLED (i, kHeld) weights[e][i] = read(row, i);
      }
      if (kNorms && in.norm.weight)
        UNROLLED (i, kHeld)
          UNROLLED (e, kExperts) weights[e][i] *= read(in.norm.weight, i);
      await_inputs();
      UNROLLED (t, kTokens)
        UNROLLED (i, kHeld) {
          const float x = read(in.source + size_t(min(first_token + t, in.tokens - 1)) * source_stride, i);
          UNROLLED (e, kExperts) sums[t * kExperts + e] += weights[e][i] * x;
          if (kNorms) sums[kSums - 1] += x * x;
        }
    }
    by_warp[threadIdx.x / 32][threadIdx.x % 32 * kSums / 32] = sum_each(sums);
    __syncthreads();
    if (threadIdx.x < 32) {
      float sum = 0;
      UNROLLED (warp, kBlockThreads / 32) sum += by_warp[warp][threadIdx.x % kSums];
      if (kNorms && in.norm.weight)
        sum *= rsqrtf(__shfl_sync(kWarp, sum, kSums - 1) / in.width + in.norm.epsilon);
      const int expert = first + threadIdx.x % kExperts, token = first_token + threadIdx.x / kExperts;
      if (threadIdx.x < kExperts * kTokens && expert < in.end && token < in.tokens)
        in.logits[size_t(token) * in.stride + expert] = sum;
    }
    __syncthreads();
  }
  await_inputs();
}

// A warp for each row.
__global__ void choose_rows(const __grid_constant__ Routing in) {
  admit_next();
  const int token = blockIdx.x * blockDim.y + threadIdx.y, lane = threadIdx.x;
  await_inputs();
  if (token >= in.tokens) return;
  const Slot own = choose(in, token, true);
  const RouteRow row{in.chosen};
  float* route = route_of(in, token);
  if (lane < in.chosen) route[lane] = own.expert, route[row.weight(lane)] = own.weight;
  if (row.shared_weight() + lane < row.width())
    route[row.shared_weight() + lane] = lane == 0 ? own.shared_weight : 0;
}

// One block, with a thread for each expert. An expert's pairs come in any order: no sum spans two of them.
__global__ void __launch_bounds__(kMaxExperts) sort(const __grid_constant__ SortKernel in) {
  constexpr int kHeld = 8;
  __shared__ int places[kMaxExperts], by_warp[kMaxExperts / 32];
  admit_next();
  const Routing& routing = in.routing;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, pairs = routing.tokens * routing.chosen;
  const auto for_each_pair = [&](const auto& visit) {
    __syncthreads();
    for (int start = threadIdx.x; start < pairs; start += kHeld * kMaxExperts) {
      int experts[kHeld];
      UNROLLED (i, kHeld) {
        const unsigned pair = start + i * kMaxExperts;
        experts[i] = pair < pairs ? expert_at(routing, pair / routing.chosen, pair % routing.chosen) : -1;
      }
      UNROLLED (i, kHeld)
        if (experts[i] >= 0) visit(start + i * kMaxExperts, places[experts[i]]);
    }
    __syncthreads();
  };
  const auto running_sum = [&](int value) {
    UNROLLED (i, 5)
      if (const int before = __shfl_up_sync(kWarp, value, 1 << i); lane >= 1 << i) value += before;
    return value;
  };
  places[threadIdx.x] = 0;
  await_inputs();
  for_each_pair([](int, int& count) { atomicAdd(&count, 1); });

  const int count = places[threadIdx.x], tiles = ceil_div(count, in.tile_pairs), in_warp = running_sum(tiles);
  if (lane == 31) by_warp[warp] = in_warp;
  __syncthreads();
  const int ends = running_sum(by_warp[lane]);
  const int first = __shfl_sync(kWarp, ends, warp) - by_warp[warp] + in_warp - tiles;
  for (int i = __shfl_sync(kWarp, ends, 31) + threadIdx.x; i < in.tile_count; i += kMaxExperts)
    in.tiles[i] = {};
  for (int i = 0; i < tiles; ++i)
    in.tiles[first + i] = {int(threadIdx.x), min(count - i * in.tile_pairs, in.tile_pairs)};
  places[threadIdx.x] = first * in.tile_pairs;
  for_each_pair([&](int pair, int& place) { in.pairs[atomicAdd(&place, 1)] = pair; });
}

// A thread for eight columns.
__global__ void __launch_bounds__(kThreads) mix(const __grid_constant__ MixKernel in) {
  constexpr int kHeld = 4;
  admit_next();
  const unsigned eights = ceil_div(in.width, 8), index = blockIdx.x * blockDim.x + threadIdx.x;
  const int token = index / eights, column = index % eights * 8, stride = round_up(in.width, 4);
  await_inputs();
  if (token >= in.routing.tokens) return;
  const RouteRow row{in.routing.chosen};
  const float* route = route_of(in.routing, token);
  float4 sums[2] = {}, x[2];
  for (int start = 0; start < row.chosen; start += kHeld) {
    uint4 words[kHeld][2];
    float weights[kHeld];
    bool exist[kHeld];
    UNROLLED (i, kHeld) {  // the row of a slot with no expert holds anything
      const int slot = min(start + i, row.chosen - 1);
      const size_t eight = (size_t(token) * row.chosen + slot) * eights + column / 8;
      words[i][0] = at<uint4>(in.pairs.data, in.pairs.halves ? eight : 2 * eight);
      if (!in.pairs.halves) words[i][1] = at<uint4>(in.pairs.data, 2 * eight + 1);
      weights[i] = route[row.weight(slot)];
      exist[i] = start + i < row.chosen && expert_at(in.routing, token, slot) >= 0;
    }
    UNROLLED (i, kHeld)
      UNROLLED (side, 2) {
        const float4 term =
            in.pairs.halves ? from_halves(at<uint2>(words[i], side)) : as<float4>(words[i][side]);
        if (exist[i]) sums[side] = sums[side] + term * weights[i];
      }
  }
  const Place places[] = {{token, column, in.width - column}, {token, column + 4, in.width - column - 4}};
  const auto add = [&](const Source& source, float weight) {
    if (!source.data) return;
    load(source, places, in.width % 4 != 0, x, in.control);
    UNROLLED (side, 2) sums[side] = sums[side] + x[side] * weight;
  };
  add(in.shared, route[row.shared_weight()]);
  add({in.residual, stride}, 1);
  UNROLLED (side, 2) store({in.result, stride}, places[side], false, sums[side]);
}

}  // namespace

void launch(Stream& stream, const ScoreKernel& kernel) {
  // Idle blocks hold the other cores' places, so that the next kernel's blocks fall one to a core.
  if (kernel.tokens == 1)
    return run(stream, score<3, 1, 6, 512>, stream.card.cores, 512, in_halves(stream.card, 0), kernel);
  run(stream, score<8, 4, 4, kThreads>,
      dim3(ceil_div(kernel.end - kernel.first, 8), ceil_div(kernel.tokens, 4)), kThreads, 0, kernel);
}

void launch(Stream& stream, const ChooseKernel& kernel) {
  run(stream, choose_rows, ceil_div(kernel.routing.tokens, 4), dim3(32, 4), 0, kernel.routing);
}

void launch(Stream& stream, const SortKernel& kernel) { run(stream, sort, 1, kMaxExperts, 0, kernel); }

void launch(Stream& stream, const MixKernel& kernel) {
  const int64_t threads = int64_t(kernel.routing.tokens) * ceil_div(kernel.width, 8);
  run(stream, mix, int(ceil_div(threads, kThreads)), kThreads, 0, kernel);
}

}  // namespace plancha::cuda

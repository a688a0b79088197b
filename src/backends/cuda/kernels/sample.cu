// Chooses a token for each output, as plan/batch.h defines it. Blocks along y summarise a share of the logits
// each, in chunks of eight; the last to finish applies the filters, passing over chunks that are too low.
// A token's *depth* is how far its score lies below the peak, in fixed point. Each filter is a greatest
// depth, found a digit at a time from histograms.
#include "backends/cuda/kernels/common.cuh"
#include "plan/noise.h"

namespace plancha::cuda {
namespace {

constexpr int kThreads = 1024, kDigitBits = 10;  // a thread for each bin
constexpr uint32_t kDepths = 1 << 3 * kDigitBits;
constexpr float kDeepest = 32;  // the noise spans less than 26, so a deeper token is never chosen

struct Best {
  float score = -INFINITY;
  int token = -1;

  INLINE void consider(float other, int its) {
    if (other > score || (other == score && its < token)) score = other, token = its;
  }
  INLINE Best of_warp() const {
    Best best = *this;
    UNROLLED (i, 5)
      best.consider(__shfl_xor_sync(kWarp, best.score, 1 << i), __shfl_xor_sync(kWarp, best.token, 1 << i));
    return best;
  }
};

__device__ __noinline__ Best best_of_block(Best own) {
  __shared__ int2 by_warp[kThreads / 32];
  own = own.of_warp();
  __syncthreads();
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = as<int2>(own);
  __syncthreads();
  return as<Best>(by_warp[threadIdx.x % 32]).of_warp();
}

struct Chooser {
  INLINE explicit Chooser(const SampleKernel& in)
      : in(in),
        rules(in.samplings[blockIdx.x]),
        chunks(ceil_div(in.vocabulary, 8)),
        logits(in.source + size_t(blockIdx.x) * round_up(in.vocabulary, 4)),
        peaks(in.peaks + size_t(blockIdx.x) * chunks) {}

  INLINE bool filters() const {
    return rules.temperature > 0 && (rules.top_k != 0 || rules.top_p < 1 || rules.min_p > 0);
  }

  // As gumbel_noise().
  INLINE float noisy(float logit, int token) const {
    const float uniform = fminf((float(noise_bits(rules.key, token)) + 0.5F) * 0x1p-32F, 1 - 0x1p-24F);
    return logit / rules.temperature - logf(-log1pf(-uniform));
  }

  INLINE void for_chunk(int chunk, const auto& visit) const {
    const float4 x[] = {at(logits, 2 * chunk), at(logits, 2 * chunk + 1)};
    UNROLLED (i, 8)
      if (chunk * 8 + i < in.vocabulary) visit(element(x[i / 4], i % 4), chunk * 8 + i);
  }

  // Copies chunks [first, end) with the mask and the adjustments applied, and reads that copy from then on.
  INLINE void adjust(int first, int end, bool& broken) {
    float* copy = in.adjusted + size_t(blockIdx.x) * chunks * 8;
    for (int token = first * 8 + threadIdx.x; token < min(end * 8, in.vocabulary); token += kThreads) {
      broken |= !isfinite(logits[token]);
      const bool allowed = rules.allowed == 0 || (in.tables[rules.allowed + token / 32] >> token % 32 & 1);
      copy[token] = allowed ? logits[token] : -INFINITY;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < rules.adjustment_count; i += kThreads) {
      const auto [token, penalty, bias] = at<Adjustment>(in.tables + rules.adjustments, i);
      if (token / 8 >= first && token / 8 < end)
        copy[token] = (copy[token] < 0 ? copy[token] * penalty : copy[token] / penalty) + bias;
    }
    __syncthreads();
    logits = copy;
  }

  // The peak logit, the sum of exp(logit - peak) or NaN if a logit is broken, and the best token.
  INLINE void summarise() {
    const int first = int64_t(chunks) * blockIdx.y / gridDim.y,
              end = int64_t(chunks) * (blockIdx.y + 1) / gridDim.y;
    const bool adjusts = rules.adjustment_count != 0 || rules.allowed != 0;
    bool broken = false;
    if (adjusts) adjust(first, end, broken);
    Best best;
    float own_peak = -1e38F, sum = 0;
    for (int chunk = first + threadIdx.x; chunk < end; chunk += kThreads) {
      float highest = -INFINITY;
      for_chunk(chunk,
                [&](float x, int) { broken |= !adjusts && !isfinite(x), highest = fmaxf(highest, x); });
      sum *= __expf(own_peak - fmaxf(own_peak, highest)), own_peak = fmaxf(own_peak, highest);
      for_chunk(chunk, [&](float x, int token) {
        sum += __expf(x - own_peak);
        best.consider(rules.temperature > 0 && !filters() ? noisy(x, token) : x, token);
      });
      peaks[chunk] = highest;
    }
    const float4 summary = combine({own_peak, broken ? NAN : sum, best.score, as<float>(best.token)});
    if (threadIdx.x == 0) in.summaries[blockIdx.x * gridDim.y + blockIdx.y] = summary;
  }

  INLINE static float4 combine(float4 own) {
    const float peak = over_block<Max>(own.x), sum = over_block<Sum>(own.y * __expf(own.x - peak));
    const Best best = best_of_block({own.z, as<int>(own.w)});
    return {peak, sum, best.score, as<float>(best.token)};
  }

  INLINE float fall_of(float logit) const { return (peak - logit) * (1 / rules.temperature); }
  INLINE static uint32_t depth_of(float fall) {
    return uint32_t(fminf(fall, kDeepest) * (kDepths / kDeepest));
  }

  // Visits each token within `limit`, or only those that are their chunk's peak.
  INLINE void for_tokens(uint32_t limit, bool peaks_only, const auto& visit) const {
#pragma unroll 1
    for (int base = threadIdx.x; base < chunks; base += 8 * kThreads) {
      uint32_t wanted = 0;
      UNROLLED (i, 8) {
        const int chunk = base + i * kThreads;
        wanted |= (chunk < chunks & depth_of(fall_of(peaks[min(chunk, chunks - 1)])) <= limit) << i;
      }
      for (; wanted != 0; wanted &= wanted - 1) {
        const int chunk = base + (__ffs(wanted) - 1) * kThreads;
        if (peaks_only)
          visit(peaks[chunk], 0);
        else
          for_chunk(chunk, [&](float x, int token) {
            if (depth_of(fall_of(x)) <= limit) visit(x, token);
          });
      }
    }
  }

  // The least depth whose tokens add up to `target`, each counting 1, or `unit` times its weight if that is
  // not 0. A first round over the chunks' peaks gives a bound, so that the exact rounds read few chunks.
  INLINE uint32_t find_limit(uint32_t limit, uint32_t target, float unit) const {
    __shared__ uint32_t bins[kThreads], by_warp[kThreads / 32], found_before;
    uint32_t lowest = 0;
#pragma unroll 1
    for (int round = 0; round < 4; ++round) {
      const int shift = (3 - max(round, 1)) * kDigitBits;
      bins[threadIdx.x] = 0;
      __syncthreads();
      for_tokens(limit, round == 0, [&](float x, int) {
        const float fall = fall_of(x);
        if (depth_of(fall) >= lowest)
          atomicAdd(&bins[(depth_of(fall) >> shift) % kThreads],
                    unit == 0 ? 1 : uint32_t(unit * __expf(-fall) + 0.5F));
      });
      __syncthreads();
      uint32_t running = bins[threadIdx.x];
      UNROLLED (i, 5) {
        const uint32_t before = __shfl_up_sync(kWarp, running, 1 << i);
        if (threadIdx.x % 32 >= 1 << i) running += before;
      }
      if (threadIdx.x % 32 == 31) by_warp[threadIdx.x / 32] = running;
      __syncthreads();
      for (int warp = 0; warp < threadIdx.x / 32; ++warp) running += by_warp[warp];
      const int bin = __syncthreads_count(running < target);
      if (threadIdx.x == bin) found_before = running - bins[bin];
      __syncthreads();
      if (bin == kThreads && round > 0) break;
      if (bin != kThreads) limit = min(limit, lowest + ((bin + 1) << shift) - 1);
      if (round > 0) lowest += bin << shift, target -= found_before;
    }
    return limit;
  }

  INLINE Best choose_filtered() const {
    uint32_t limit = kDepths - 1;
    if (rules.top_k != 0) limit = find_limit(limit, rules.top_k, 0);
    if (rules.top_p < 1) {
      constexpr float kWhole = 0x1p31F;
      float mass = 0;
      for_tokens(limit, false, [&](float x, int) { mass += __expf(-fall_of(x)); });
      limit = find_limit(limit, max(uint32_t(rules.top_p * kWhole), 1U), kWhole / over_block<Sum>(mass));
    }
    if (rules.min_p > 0) limit = min(limit, depth_of(fmaxf(-logf(rules.min_p), 0)));
    Best best;
    for_tokens(limit, false, [&](float x, int token) { best.consider(noisy(x, token), token); });
    return best_of_block(best);
  }

  INLINE void choose() {
    const float4 whole =
        combine(threadIdx.x < gridDim.y ? __ldcg(in.summaries + blockIdx.x * gridDim.y + threadIdx.x)
                                        : float4{-1e38F, 0, -INFINITY, as<float>(-1)});
    peak = whole.x;
    Best best{whole.z, whole.y > 0 ? as<int>(whole.w) : -1};
    if (best.token >= 0 && filters()) best = choose_filtered();
    const auto report = [&](int place, int token, float logit) {
      if (threadIdx.x == 0)
        in.choices[blockIdx.x * (1 + kMaxAlternatives) + place] = {token, logit - peak - logf(whole.y)};
    };
    if (threadIdx.x == 0) in.control->sampled[blockIdx.x] = max(best.token, 0);
    report(0, best.token, rules.temperature > 0 && best.token >= 0 ? logits[best.token] : best.score);

    // Each thread keeps its likeliest token among those that rank below the last one taken.
    Best own{INFINITY, 0}, taken = own;
    for (int place = 1; place <= rules.alternatives; ++place) {
      if (own.token == taken.token) {
        own = {};
        for (int chunk = threadIdx.x; chunk < chunks; chunk += kThreads) {
          if (peaks[chunk] <= own.score) continue;
          for_chunk(chunk, [&](float x, int token) {
            if (x < taken.score || (x == taken.score && token > taken.token)) own.consider(x, token);
          });
        }
      }
      taken = best_of_block(own);
      report(place, taken.token, taken.score);
    }
  }

  const SampleKernel& in;
  const gpu::SamplingEntry rules;
  const int chunks;
  const float* logits;
  float* peaks;
  float peak = 0;
};

__global__ void __launch_bounds__(kThreads) sample(const __grid_constant__ SampleKernel in) {
  Chooser chooser(in);
  await_inputs();
  chooser.summarise();
  if (arrives_last(in.control, blockIdx.x, gridDim.y)) chooser.choose();
}

}  // namespace

void fit(const Card& card, SampleKernel& kernel) {
  kernel.parts = std::clamp(card.cores / kernel.outputs, 1, ceil_div(kernel.vocabulary, 8 * kThreads));
}

void launch(Stream& stream, const SampleKernel& kernel) {
  run(stream, sample, dim3(kernel.outputs, kernel.parts), kThreads, 0, kernel);
}

}  // namespace plancha::cuda

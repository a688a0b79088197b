#pragma once

#include "backends/cuda/expert_kernels.h"
#include "backends/cuda/kernels/common.cuh"

// A warp's choice of a row's experts.
namespace plancha::cuda {

/// Each lane has the slot of its own number. Past the last slot, as for none, the expert is -1.
struct Slot {
  int expert;
  float weight, shared_weight;
};

INLINE uint32_t largest_in_warp(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kWarp, value);
#else
  UNROLLED (i, 5) value = max(value, __shfl_xor_sync(kWarp, value, 1 << i));
  return value;
#endif
}

/// Positive, and in the order of the floats.
INLINE uint32_t key_of(float x) {
  const uint32_t bits = as<uint32_t>(x + 0.0F);  // -0 ties with 0
  return max(bits >> 31 ? ~bits : bits | 0x80000000, 1U);
}

/// The experts pass through the registers kHeld to a lane, beside the best of those before.
template <int kHeld>
INLINE Slot choose_among(const Routing& in, const float* logits, bool weighs) {
  const int lane = threadIdx.x % 32;
  const auto logit_of = [&](int expert) { return __ldcg(logits + expert) + (in.bias ? in.bias[expert] : 0); };
  float peak = -INFINITY, share = 1;
  const auto score_of = [&](float logit) {
    return in.sigmoid ? sigmoid(logit) : power_of_two((logit - peak) * kLog2E) * share;
  };
  const bool needs_all = in.selection_bias || (weighs && !in.normalises);
  if (!in.sigmoid && needs_all) {
    float total = 0;
#pragma unroll 4
    for (int expert = lane; expert < in.count; expert += 32) peak = fmaxf(peak, logit_of(expert));
    peak = over_team<Max>(peak);
#pragma unroll 4
    for (int expert = lane; expert < in.count; expert += 32) total += score_of(logit_of(expert));
    share = reciprocal(over_team<Sum>(total));
  }

  Slot own{-1};
  uint32_t own_key = 0;
#pragma unroll 1
  for (int start = lane; start - lane < in.count; start += 32 * kHeld) {
    float x[kHeld];
    UNROLLED (i, kHeld) x[i] = logit_of(min(start + 32 * i, in.count - 1));
    if (in.selection_bias)  // without one, scores are in the order of their logits
      UNROLLED (i, kHeld) x[i] = score_of(x[i]) + in.selection_bias[min(start + 32 * i, in.count - 1)];
    uint32_t keys[kHeld + 1] = {own_key};
    int experts[kHeld + 1] = {own.expert};
    UNROLLED (i, kHeld) {
      experts[i + 1] = start + 32 * i;
      keys[i + 1] = experts[i + 1] < in.count ? key_of(x[i]) : 0;
    }
#pragma unroll 1
    for (int slot = 0; slot < in.chosen; ++slot) {
      uint32_t best = 0;
      int lowest = 0;
      UNROLLED (i, kHeld + 1) best = max(best, keys[i]);
      const uint32_t top = largest_in_warp(best);
      UNROLLED (i, kHeld + 1) lowest = keys[kHeld - i] == best ? experts[kHeld - i] : lowest;
      const int expert = ~largest_in_warp(best == top ? ~lowest : 0);
      UNROLLED (i, kHeld + 1) keys[i] = experts[i] == expert ? 0 : keys[i];
      if (lane == slot) own.expert = expert, own_key = top;
    }
  }
  if (!weighs) return own;
  const float logit = logit_of(max(own.expert, 0));
  if (!needs_all) peak = __shfl_sync(kWarp, logit, 0);
  own.weight = own.expert < 0 ? 0 : score_of(logit);
  if (in.normalises) own.weight /= over_team<Sum>(own.weight);
  if (in.expert_scales) own.weight *= in.expert_scales[max(own.expert, 0)];
  own.shared_weight = in.gates_shared ? sigmoid(__ldcg(logits + in.count)) : 1;
  return own;
}

INLINE float* route_of(const Routing& in, int token) {
  return in.route + size_t(token) * RouteRow{in.chosen}.width();
}

/// From a route that has been written.
INLINE int expert_at(const Routing& in, int token, int slot) {
  const float expert = __ldcg(route_of(in, token) + slot);
  return expert >= 0 && expert < in.count ? int(expert) : -1;
}

/// The whole warp calls it. Unless it `weighs`, only the experts are given.
INLINE Slot choose(const Routing& in, int token, bool weighs) {
  if (!in.logits) {
    const RouteRow row{in.chosen};
    const int lane = threadIdx.x % 32, slot = min(lane, in.chosen - 1);
    return {lane < in.chosen ? expert_at(in, token, slot) : -1,
            __ldcg(route_of(in, token) + row.weight(slot)),
            __ldcg(route_of(in, token) + row.shared_weight())};
  }
  const float* logits = in.logits + size_t(token) * in.logit_stride;
  return in.count <= 128 ? choose_among<4>(in, logits, weighs) : choose_among<8>(in, logits, weighs);
}

}  // namespace plancha::cuda

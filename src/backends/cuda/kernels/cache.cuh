#pragma once

#include "backends/cuda/kernels/source.cuh"

// Q/K norm, RoPE and the cache's rows. A *team* of lanes holds one head: each has four elements of the first
// half, and their partners in the second; in heads past 256 wide, two such rounds.
namespace plancha::cuda {

constexpr int half_dim(const Cache& cache) { return (cache.head_dim + 1) / 2; }
constexpr bool is_ragged(const Cache& cache) { return cache.head_dim % 8 != 0; }

constexpr int team_lanes(const Cache& cache) {
  int lanes = 1;
  while (lanes < 32 && 4 * lanes < half_dim(cache)) lanes *= 2;
  return lanes;
}

/// This lane's elements of a head that starts at `start`: on side i % 2, in round i / 2.
INLINE Place head_place(const Cache& cache, int lanes, int i, int row = 0, int start = 0) {
  const int d = i % 2 * half_dim(cache) + i / 2 * 128 + 4 * (threadIdx.x & (lanes - 1));
  return {row, start + d, (i % 2 == 0 ? half_dim(cache) : cache.head_dim) - d};
}

/// One head of one row, on its way from a product. `head` counts queries, then keys, then values.
template <bool kRagged, int kRounds>
struct Head {
  static constexpr int kHeld = 2 * kRounds;

  /// Reads only what is fixed for the step.
  INLINE Head(const Heads& all, int lanes, int row, int head) : lanes(lanes), row(row), head(head) {
    const bool is_query = head < all.count, is_value = head >= all.count + all.cache.kv_heads;
    const float* norm = is_value ? nullptr : is_query ? all.query_norm : all.key_norm;
    const float* rotations = is_value ? nullptr : is_query ? all.query_rotations : all.rotations;
    norms = norm || (is_value && all.value_norm), rotates = rotations;
    UNROLLED (i, kHeld) gains[i] = splat(1);
    if (norm) read(all, {norm, 0}, 0, gains);
    if (rotates) read(all, {rotations, all.cache.head_dim}, 0, turn);
  }

  /// The whole warp calls it.
  INLINE void fetch(const Heads& all, Control* control) {
    read(all, all.source, head * all.cache.head_dim, x, control);
    if (all.query_norm || all.key_norm || all.value_norm) {
      float squares = 0;
      UNROLLED (i, kHeld) squares = dot(x[i], x[i], squares);
      squares = over_team<Sum>(squares, lanes);
      if (norms)
        UNROLLED (i, kHeld)
          x[i] = x[i] * rsqrtf(squares * reciprocal(all.cache.head_dim) + all.epsilon) * gains[i];
    }
    if (!rotates) return;
    UNROLLED (round, kRounds) {
      const float4 low = x[2 * round], high = x[2 * round + 1], cos = turn[2 * round],
                   sin = turn[2 * round + 1];
      x[2 * round] = low * cos + high * sin * -1;
      x[2 * round + 1] = high * cos + low * sin;
    }
  }

  /// Writes a key or a value to the cache, if `wanted`. The whole warp calls it.
  INLINE void keep(const Heads& all, const gpu::RowEntry& entry, bool wanted) const {
    const Cache& cache = all.cache;
    const bool is_value = head >= all.count + cache.kv_heads;
    const int kv_head = head - all.count - (is_value ? cache.kv_heads : 0);
    const int slot = is_value * kPageTokens + unsigned(entry.index) % kPageTokens;
    char* start = reinterpret_cast<char*>(entry.page + cache.offset) + kv_head * cache.head_bytes;
    char* target = start + slot * cache.row_bytes;
    float peak = 0;
    if (cache.number_bytes == 1) {
      UNROLLED (i, kHeld) peak = peak_of(x[i], peak);
      peak = over_team<Max>(peak, lanes);
    }
    if (!wanted) return;
    UNROLLED (side, kHeld) {
      const Place place = head_place(cache, lanes, side);
      if (cache.number_bytes != 1) store({target, 0, cache.number_bytes == 2}, place, kRagged, x[side]);
      if (cache.number_bytes == 1)
        UNROLLED (i, 4)
          if (i < place.count)
            target[place.column + i] =
                char(__float2int_rn(peak > 0 ? __fdividef(127 * element(x[side], i), peak) : 0));
    }
    if (threadIdx.x & (lanes - 1)) return;
    if (cache.number_bytes == 1) at<float>(start + 2 * kPageTokens * cache.row_bytes, slot) = peak / 127;
#pragma unroll 1
    for (int i = cache.head_dim * cache.number_bytes; kRagged && i < cache.row_bytes; ++i) target[i] = 0;
  }

  INLINE void read(const Heads& all, const Source& source, int start, float4 (&into)[kHeld],
                   Control* control = nullptr) const {
    Place places[kHeld];
    UNROLLED (i, kHeld) places[i] = head_place(all.cache, lanes, i, row, start);
    load(source, places, kRagged, into, control);
  }

  int lanes, row, head;
  bool norms, rotates;
  float4 gains[kHeld], turn[kHeld], x[kHeld];  // `turn` is the cosines and the sines
};

/// Elements d to d + 3 of a head's key, or of its value if `slot` is past the page's tokens.
INLINE float4 load_cached(const Cache& cache, const char* head, int slot, int d) {
  const char* row = head + slot * cache.row_bytes;
  if (cache.number_bytes == 4) return at(row, d / 4);
  if (cache.number_bytes == 2) return from_halves(at<uint2>(row, d / 4));
  const char4 levels = at<char4>(row, d / 4);
  return float4{float(levels.x), float(levels.y), float(levels.z), float(levels.w)} *
         at<float>(head + 2 * kPageTokens * cache.row_bytes, slot);
}

}  // namespace plancha::cuda

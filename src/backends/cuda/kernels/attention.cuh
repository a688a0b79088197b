#pragma once

#include <climits>

#include "backends/cuda/kernels/cache.cuh"

// What the two attention kernels share. A block has either the heads of one token that share their keys, or
// some tokens of one head. Neighbouring blocks may divide the keys, and the last to finish merges their
// parts. They may also divide a wide head's values, into slices of kSliceDim.
namespace plancha::cuda {

constexpr int kAttentionThreads = 128;
constexpr int kBlockHeads = 8;
constexpr int kStepKeys = 2 * kPageTokens;
constexpr int kSliceDim = 128;
constexpr float kLowest = -1e30F;  // of scores, which are in bits

constexpr int padded_dim(const Cache& cache) { return round_up(cache.head_dim, 8); }

/// Most models need none of these, and in a kernel of a few microseconds even code that is skipped costs
/// time.
inline bool is_plain(const AttentionKernel& in) {
  return in.slices == 1 && !in.sinks && !in.gate && in.soft_cap == 0 && in.radius == 0 && !in.sees_blocks;
}

struct Work {
  /// `plain` is is_plain(in), as a constant.
  INLINE Work(const AttentionKernel& in, bool wide, bool plain, int block_tokens, unsigned index = blockIdx.x)
      : in(in),
        wide(wide),
        plain(plain),
        block(index / in.splits),
        split(index % in.splits),
        tile(in.tiles[min(block / in.tile_blocks, in.tile_count - 1)]) {
    const int slices = plain ? 1 : in.slices, own = block % in.tile_blocks / slices, group = in.group;
    first_dim = block % slices * kSliceDim;
    if (wide) {
      const int pieces = gpu::kWideTileTokens / block_tokens, first = own % pieces * block_tokens;
      tile.first_row += first, tile.first_index += first;
      queries = tile.tokens = min(tile.tokens - first, block_tokens);
      first_head = own / pieces;
      kv_head = first_head / group;
    } else {
      const int pieces = ceil_div(group, kBlockHeads), first = own % pieces * kBlockHeads;
      kv_head = own / pieces;
      first_head = kv_head * group + first;
      queries = min(group - first, kBlockHeads);
    }
    const bool cross = in.mask == Mask::kCross;
    pages = in.tables + (cross ? tile.source_pages : tile.pages);
    end_key = cross ? tile.source_keys : min(tile.keys, end_seen(tile.first_index + tile.tokens - 1));
    lowest_key = in.window != 0 ? max(tile.first_index + 1 - in.window, 0) : 0;
    first_key = lowest_key / kPageTokens * kPageTokens;
    parts = 1;
    if (in.splits == 1) return;
    const int share = ceil_div(end_key - first_key, in.splits * kStepKeys) * kStepKeys;
    parts = ceil_div(end_key - first_key, max(share, 1));
    first_key += split * share;
    end_key = min(end_key, first_key + share);
  }

  INLINE bool is_idle() const {
    return block >= in.tile_count * in.tile_blocks || queries <= 0 || first_key >= end_key;
  }
  INLINE int token(int query) const { return wide ? min(query, queries - 1) : 0; }
  INLINE int head(int query) const { return first_head + (wide ? 0 : min(query, queries - 1)); }
  INLINE Place place(int query, int d) const {
    const int dim = in.heads.cache.head_dim;
    return {tile.first_row + token(query), head(query) * dim + d, query < queries ? dim - d : 0};
  }

  /// Pages outside [lowest_key, end_key) may be absent, and their rows hold anything, NaN included.
  INLINE const char* cached_head(int key) const {
    const Cache& cache = in.heads.cache;
    if (in.direct)
      return static_cast<const char*>(in.heads.source.data) +
             2 * (size_t(tile.first_row - tile.first_index + key) * in.heads.source.stride +
                  (in.heads.count + kv_head) * cache.head_dim);
    return reinterpret_cast<const char*>(pages[min(key, end_key - 1) / kPageTokens] + cache.offset) +
           kv_head * cache.head_bytes;
  }

  INLINE float bias(int query, int key) const {
    const int distance = min(max(key - tile.first_index - token(query), -in.reach), in.reach);
    return kLog2E * in.relative_bias[head(query) * (2 * in.reach + 1) + in.reach + distance];
  }

  /// tanh by way of the sigmoid is coarse near 0, which only float32 would show.
  INLINE float capped(float score, bool exactly) const {
    const float cap = in.soft_cap * kLog2E, x = score * reciprocal(cap);
    return cap * (exactly ? tanhf(x) : 2 * sigmoid(2 * x) - 1);
  }

  /// Of the keys that the query with this cache index sees.
  INLINE int end_seen(int own) const {
    if (in.mask == Mask::kCausal) return !plain && in.sees_blocks ? max(own + 1, tile.block_end) : own + 1;
    return !plain && in.radius != 0 ? own + in.radius + 1 : INT_MAX;
  }

  /// The first key that a query sees, and the end.
  INLINE int2 seen(int query) const {
    const int own = tile.first_index + token(query);
    return {in.window != 0 ? own + 1 - in.window : 0, min(end_seen(own), end_key)};
  }

  /// What turns a query's sums into its result. They and their total are relative to the score `peak`.
  INLINE float share(int query, float peak, float total) const {
    return reciprocal(!plain && in.sinks ? total + power_of_two(in.sinks[head(query)] * kLog2E - peak)
                                         : total);
  }

  template <int kCount>
  INLINE void store_results(const Place (&places)[kCount], bool ragged, float4 (&x)[kCount]) const {
    if (!plain && in.gate) {
      float4 gates[kCount];
      load({in.gate, round_up(in.heads.count * in.heads.cache.head_dim, 4)}, places, ragged, gates);
      UNROLLED (i, kCount) x[i] = x[i] * sigmoid(gates[i]);
    }
    UNROLLED (i, kCount) store(in.result, places[i], ragged, x[i]);
  }
  INLINE void store_result(Place place, bool ragged, float4 x) const {
    float4 one[] = {x};
    store_results({place}, ragged, one);
  }

  /// With `direct`, the biases of keys and values are left out of the sums. The first moves all of a query's
  /// scores alike, and the second is added here.
  INLINE float4 value_bias(int d) const {
    const Cache& cache = in.heads.cache;
    if (!in.direct || !in.heads.source.bias || d >= cache.head_dim) return splat(0);
    return at(in.heads.source.bias + (in.heads.count + cache.kv_heads + kv_head) * cache.head_dim + d);
  }
  /// A key or value that overflowed in its product shows here, in a sum of results.
  INLINE void check_results(float sum, float peak) const {
    if (in.direct) check_range(in.control, isnan(sum) ? INFINITY : peak);
  }

  /// Merges and stores what `teams` of the block have summed. Each has `rows` of `vectors` sums, followed by
  /// one with the score that was taken off and the total weight.
  INLINE void merge(const float4* sums, int teams, int rows, int vectors, bool ragged) const {
    float4* all_parts = in.parts + size_t(block) * in.splits * in.part_vectors;
    for (bool own = true;; own = false) {
      for (int i = threadIdx.x; i < queries * vectors; i += kAttentionThreads) {
        const int query = i / vectors, vector = i % vectors;
        float4 merged = splat(0);
        float peak = kLowest, total = 0;
        const auto add = [&](float4 x, float4 about) {
          const float raised = fmaxf(peak, about.x), kept = power_of_two(peak - raised),
                      weight = power_of_two(about.x - raised);
          merged = merged * kept + x * weight, total = total * kept + about.y * weight, peak = raised;
        };
        if (own) {
          UNROLLED (team, teams) {
            const float4* row = sums + (team * rows + query) * (vectors + 1);
            add(row[vector], row[vectors]);
          }
        } else {
#pragma unroll 8
          for (int part = 0; part < parts; ++part) {
            const float4* row = all_parts + part * in.part_vectors + query * (vectors + 1);
            add(__ldcg(row + vector), __ldcg(row + vectors));
          }
        }
        if (own && parts > 1) {
          float4* row = all_parts + split * in.part_vectors + query * (vectors + 1);
          row[vector] = merged;
          if (vector == 0) row[vectors] = {peak, total};
        } else {
          merged = merged * share(query, peak, total) + value_bias(first_dim + 4 * vector);
          check_results(sum_of(merged), peak_of(merged));
          store_result(place(query, first_dim + 4 * vector), ragged, merged);
        }
      }
      if (!own || parts == 1 || !arrives_last(in.control, block, parts)) return;
    }
  }

  const AttentionKernel& in;
  const bool wide, plain;
  const int block, split;
  gpu::TileEntry tile;
  const gpu::Address* pages;
  int queries, first_head, kv_head, first_dim, parts;
  int lowest_key, first_key, end_key;
};

/// team_attention.cu: for wide tiles with many keys, on Hopper.
bool suits_teams(const Card& card, const AttentionKernel& kernel);
void launch_teams(Stream& stream, const AttentionKernel& kernel);

/// attention_floats.cu: for float32, and for heads that do not suit the tensor cores' kernel.
constexpr int kFloatQueries = 16;
void launch_floats(Stream& stream, const AttentionKernel& kernel);

}  // namespace plancha::cuda

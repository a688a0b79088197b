#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

// What a program keeps between steps, and how that is laid out in pages.
namespace plancha {

/// A cache page holds the keys and values of this many tokens, for every layer of one group.
constexpr int kPageTokens = 32;
constexpr int kMaxHeadDim = 512;

/// Layers of a model may share one: an encoder needs its keys for one op only, and late layers of a decoder
/// may read an earlier one's.
struct CacheLayer {
  int kv_heads;
  int head_dim;    // at most kMaxHeadDim
  int window = 0;  // keys that a causal query sees, its own included; 0 for all
  /// Each head's key and value is kept as 8-bit levels and one scale, its largest magnitude over 127.
  bool eight_bit = false;
  int group = 0;
};

/// Layers that keep the same tokens, and so have one page table in each sequence. All groups take pages of
/// one size from one pool.
struct CacheGroup {
  int window = 0;  // the last tokens that it must keep; 0 for all
};

/// Puts layers with different windows in different groups, all of about one size. Group 0 keeps the most.
void assign_cache_groups(std::span<CacheLayer> layers);
/// At least one.
std::vector<CacheGroup> cache_groups(std::span<const CacheLayer> layers);

/// Where each layer starts in its group's pages.
struct PageLayout {
  /// `head_bytes` is what a back end needs for one head of a layer, for all of a page's tokens.
  PageLayout(std::span<const CacheLayer> layers, const std::function<int64_t(const CacheLayer&)>& head_bytes);

  std::vector<int64_t> offsets;
  int64_t bytes = 0;
};

}  // namespace plancha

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

constexpr int kMaxTaps = 4, kMaxStateDim = 128;
/// Rows that a span of a recurrent model may leave undecided; see Span::guesses.
constexpr int kMaxStateGuesses = 5;

/// What a Scan keeps for each sequence, in float32, whatever its length. It comes in *pieces*, each a value
/// head or a run of channels: a matrix, and then as history the piece's inputs for the last taps - 1 rows and
/// for any guesses.
struct StateLayer {
  int taps;
  int channels;  // that are convolved
  int key_heads = 0, value_heads = 0, key_dim = 0, value_dim = 0;

  static constexpr int kRunChannels = 256;
  int input_width() const { return value_heads ? channels + value_heads * (value_dim + 2) : 3 * channels; }
  int output_width() const { return value_heads ? value_heads * value_dim : channels; }
  int pieces() const { return value_heads ? value_heads : (channels + kRunChannels - 1) / kRunChannels; }
  /// With both sizes padded to multiples of 32, for a back end to lay out as it likes.
  int matrix_floats() const { return (key_dim + 31) / 32 * 32 * ((value_dim + 31) / 32 * 32); }
  /// Of a row of history: a query, key and value, then b and a; or the channels' products.
  int history_floats() const { return value_heads ? 2 * key_dim + value_dim + 2 : kRunChannels; }
};

/// Where each layer starts in its group's pages, and how a sequence's state lies in pages of the same pool.
struct PageLayout {
  /// `head_bytes` is what a back end needs for one head of a layer, for all of a page's tokens.
  PageLayout(std::span<const CacheLayer> layers, const std::function<int64_t(const CacheLayer&)>& head_bytes,
             std::span<const StateLayer> states = {});

  std::vector<int64_t> offsets;
  int64_t bytes = 0;

  /// Piece i of a state layer is in slot first_slots[layer] + i, counted through the state's pages.
  std::vector<int> first_slots;
  int64_t slot_bytes = 0;
  int page_slots = 1, state_pages = 0;
};

}  // namespace plancha

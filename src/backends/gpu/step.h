#pragma once

#include <span>

#include "backends/gpu/weights.h"

// A Batch as tables for kernels. What changes from step to step is in these tables, so all steps of one shape
// run the same recorded commands.
namespace plancha::gpu {

/// Attention takes long spans in tiles of this many tokens, and short ones a token at a time.
constexpr int kWideTileTokens = 64;
/// Scan may take long spans in chunks of this many tokens, on tensor cores. What it prepares for a chunk of
/// one head is a *record*: 16 x 16 tiles of f16.
constexpr int kScanChunkTokens = 32, kScanRecordBytes = 69 * 512;
inline bool suits_chunks(const StateLayer& layer) {
  return layer.value_heads != 0 && layer.key_dim % 4 == 0 && layer.value_dim % 4 == 0;
}

struct StepShape {
  int plan = 0, tokens = 0, outputs = 0, page_copies = 0;
  int narrow_tiles = 0, wide_tiles = 0;
  int scans = 0;       // the spans, if the program has state layers
  int long_scans = 0;  // those that have chunks; their entries come first
  int scan_chunks = 0;
  int keys = 0, source_keys = 0;  // bounds on any span's, in powers of two
  bool samples = false, single_tokens = false;
  std::vector<Value> wanted;

  auto operator<=>(const StepShape&) const = default;
  int rows(const ValueShape& value) const { return value.rows == Rows::kTokens ? tokens : outputs; }
};

StepShape shape_of(const Batch& batch);
/// Adds what a program with state layers needs.
void count_scans(const Batch& batch, StepShape& shape);

/// Floats from one row of a value to the next, so that rows start on 16 bytes.
int stride_of(const ValueShape& value);

// The kernels have copies of these five.
struct RowEntry {
  Address page;
  int32_t token, position, token_type, index;
};
struct TileEntry {
  int32_t first_row, tokens, first_index;
  int32_t keys, pages, source_keys, source_pages;
  int32_t block_end;  // of the block that all its rows are in, or 0
};
struct ScanEntry {
  int32_t first_row, length, accepted, guesses;
  int32_t read_state, write_state;  // where the tables have its pages' addresses; 0 for none
  int32_t first_chunk, chunks;      // guesses are a chunk of their own
};
struct SamplingEntry {
  float temperature;
  int32_t top_k;
  float top_p, min_p;
  uint64_t key;
  int32_t adjustments, adjustment_count, allowed, alternatives;
};
struct Control {
  uint32_t faults, serial;
  Address report;
};

enum Fault : uint32_t {
  kFaultWait = 1,   // an overlapped dispatch gave up waiting for its input
  kFaultRange = 2,  // an activation written as f16 did not fit
};

struct Relay;

/// Byte offsets in a step's tables and in its results.
struct StepLayout {
  StepLayout(const Program& program, const StepShape& shape);

  /// Rows and tiles name pages, so each cache group has its own.
  struct Group {
    int64_t rows, narrow_tiles, wide_tiles;
  };
  std::vector<Group> groups;
  std::vector<int64_t> rotations;  // by table; 0 for one that the plan does not use
  int64_t scans, outputs, samplings, page_copies;
  std::vector<int64_t> inputs;
  int64_t fixed_bytes;  // page tables, adjustments and masks follow
  int64_t choices;
  std::vector<int64_t> wanted;
  int64_t result_bytes;
  std::shared_ptr<const Relay> relay;  // if the program has matrices in host memory
};

int64_t table_bytes(const StepLayout& layout, const Batch& batch);

/// `pages` has each cache page's address. The tables start with their size in 16-byte vectors, and `serial`.
void write_tables(const Plan& plan, const StepLayout& layout, const Batch& batch,
                  std::span<const Address> pages, uint32_t serial, std::byte* tables);

StepResult read_results(const Plan& plan, const StepLayout& layout, const Batch& batch,
                        const std::byte* results);

}  // namespace plancha::gpu

#pragma once

#include "backends/gpu/weights.h"

// From the CPU's layout of a matrix to a GPU's. Both hold the same bits, so one kernel and a table serve
// every format. The CPU has strips of rows, each a run of chunks of inputs; a table covers one chunk of one
// strip.
namespace plancha::gpu {

constexpr int kRepackTerms = 8;

/// Each word of a plane is a constant, exclusive-or some terms: a word of the chunk, rotated left and masked.
/// A plane's table has a column for each of its words, group after group. Its rows are 32 * source word +
/// rotation and then the mask, for each term, and last the constant.
struct RepackTable {
  static constexpr int kRows = 2 * kRepackTerms + 1;
  std::array<std::vector<uint32_t>, kPlanes> planes;
};

/// The kernel's arguments, for one plane of some rows of a matrix. Sizes and strides are in words.
struct Repack {
  Address table, source, target;
  uint32_t words;         // that a group has of one chunk
  uint32_t strip_groups;  // in a strip
  uint32_t experts, strips, chunks;
  uint32_t last_strip;       // those after it only pad the target, and repeat it
  uint32_t skipped, groups;  // groups of the first strip that are not wanted, and how many are
  uint32_t source_expert, source_strip, source_chunk, target_expert, target_group;
};

}  // namespace plancha::gpu

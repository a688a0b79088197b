#pragma once

#include <map>

#include "backends/gpu/glsl/limits.h"
#include "backends/gpu/weights.h"

// How a linear op's work is cut into workgroups: by rule from the device's limits, or as `plancha tune`
// measured.
namespace plancha::glsl {

enum class Method { kMatvec, kFloats, kInt8, kMatrix, kFragments };

struct Problem {
  Method method;
  const gpu::Matrix& matrix;
  int tokens;
  int all_rows;  // of the products that run beside this one, and its own
  // Over a stack: `matrix` is one of its experts, and `tokens` counts the result's rows.
  int experts = 0;
  int slots = 1;  // experts whose products a matvec adds up for each of those rows

  /// Over a stack, the most that any route can need.
  int token_tiles(int tile_tokens) const;
  /// Problems of one name share a tuned launch.
  std::string name() const;
};

struct Launch {
  int threads;
  int rows, tokens;  // of a workgroup
  int row_workers;   // matmul: threads or subgroups across those rows
  int depth;   // matvec: loads in flight; fragments: slabs between barriers; matrix: sides of its staging
               // memory
  int splits;  // matmul: parts of the width

  bool operator==(const Launch&) const = default;
};

using Tuning = std::map<std::string, Launch>;

/// Every launch that suits the device and may be the fastest, the likeliest first.
std::vector<Launch> candidates(const Limits& device, const Problem& problem);

/// How many different experts this many even choices are likely to name.
double experts_read(int experts, double choices);

/// The shared memory that a matvec's input takes for each tile of a row.
inline int staged_tile_bytes(const gpu::Layout& layout, bool int8) {
  return int8 ? 192 : 16 * layout.item_weights;
}

/// Rounded up to whole tiles, whichever the launch.
int padded_tokens(int tokens);

/// The tokens whose sums leave a matrix product at one time, as shared memory allows; 0 if it has no room.
int pass_tokens(const Limits& device, Method method, const Launch& launch, int table_bytes = 0);

}  // namespace plancha::glsl

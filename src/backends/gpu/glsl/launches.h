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

/// Rounded up to whole tiles, whichever the launch.
int padded_tokens(int tokens);

/// The tokens whose sums leave a matrix product at one time, as shared memory allows; 0 if it has no room.
int pass_tokens(const Limits& device, Method method, const Launch& launch);

}  // namespace plancha::glsl

#pragma once

#include <array>

#include "backends/device.h"

// What launch rules and lowering know of a device.
namespace plancha::glsl {

/// Sets of kernels, each adding to the ones before.
enum class Tier {
  kPortable,
  kInt8,       // 8-bit dot products
  kMatrix,     // cooperative matrices of any size, through shared memory
  kFragments,  // cooperative matrices filled in registers
};
inline std::string_view name_of(Tier tier) {
  return std::array{"portable", "int8", "matrix", "fragments"}[int(tier)];
}

/// What is known of a driver beyond what it reports.
struct Quirks {
  bool slow_matrices = false;    // offered, but no faster than plain arithmetic
  bool small_buffers = false;    // fails near 2 GiB, whatever limit it reports
  bool second_choice = false;    // another driver for the same GPU is better
  bool known_fragments = false;  // lays out 16 x 8 x 16 matrices as kernels/fragments.glsl says
  bool orderly = false;  // tested to start dispatches in order and keep them running, as overlap needs
};

struct Limits {
  std::string identity;  // of the GPU and its driver's version, for naming cache files
  DeviceKind kind = DeviceKind::kSoftwareGpu;
  Quirks quirks;
  bool has_dot = false, has_mixed_dot = false, emulates_fragments = false;
  int cores = 0, subgroup = 0, threads = 0, shared_bytes = 0;
  std::array<int, 3> workgroups{};
  std::array<int, 3> matrix_shape{};  // M, N, K
};

inline int step_rows(const Limits& device, Tier tier) {
  return device.cores >= 64 && tier >= Tier::kMatrix ? 2048 : 512;
}

}  // namespace plancha::glsl

#pragma once

#include "backends/device.h"

// The memory that some of a model's layers take on a device.
namespace plancha {

struct LayerRange {
  int first, end;

  bool contains(int layer) const { return layer >= first && layer < end; }
};

int64_t weight_bytes(const Program& program, Precision precision, LayerRange layers);
/// The keys and values that one sequence of this length keeps.
int64_t cache_bytes(const Program& program, Precision precision, int tokens, LayerRange layers);
/// One copy of a sequence's recurrent state.
int64_t state_bytes(const Program& program, LayerRange layers);

/// About what a step of so many rows takes for its values and its kernels' scratch.
int64_t step_bytes(const Program& program, int rows);

}  // namespace plancha

#pragma once

#include "checkpoint/tensor.h"
#include "plan/ops.h"

namespace plancha::models {

/// Attention::relative_bias, from the first `buckets` rows of a table [buckets, heads] as T5 has it.
Tensor bias_by_offset(const Tensor& table, int buckets, int reach, Mask mask);

}  // namespace plancha::models

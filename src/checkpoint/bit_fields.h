#pragma once

#include "checkpoint/tensor.h"

// Views of the small unsigned integers that a matrix of words holds, lowest bits first, as a U8 matrix.
// The words must hold `count` fields of `bits`, which are at most 8.
namespace plancha {

/// [rows, count], from fields that run along each row.
Tensor fields_across(const Tensor& words, int bits, int64_t count);

/// [count, columns], from fields that run down each column of 32-bit words. If `interleaved`, a word holds
/// its four even fields and then its four odd ones.
Tensor fields_down(const Tensor& words, int bits, int64_t count, bool interleaved = false);

}  // namespace plancha

#pragma once

#include "checkpoint/tensor.h"

namespace plancha {

/// What a weight does in its model, which decides how much precision it needs.
struct WeightRole {
  enum Kind { kOther, kEmbedding, kHead, kValue, kDown };
  Kind kind = kOther;  // a table that is also the head is kHead
  int layer = 0, layers = 1;
};

/// A mix of formats, as --quantize names it.
class Recipe {
 public:
  /// "q8_0", "q4_0" or "q4_k_m", in either case.
  explicit Recipe(std::string_view name);

  /// The format of most matrices.
  Format base() const { return base_; }
  /// A float matrix [outputs, inputs] or a stack of them, quantised as it is read. Others come back as they
  /// are.
  Tensor apply(const Tensor& tensor, WeightRole role) const;

 private:
  Format base_;
};

}  // namespace plancha

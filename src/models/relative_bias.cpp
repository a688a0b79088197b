#include "models/relative_bias.h"

#include <algorithm>
#include <cmath>

namespace plancha::models {
namespace {

// Near distances have a bucket each, and the rest share buckets that widen geometrically.
int bucket_of(int distance, int buckets, int reach) {
  const int exact = buckets / 2;
  if (distance < exact) return distance;
  const float depth = std::log(float(distance) / float(exact)) / float(std::log(double(reach) / exact));
  return std::min(exact + int(depth * float(buckets - exact)), buckets - 1);
}

}  // namespace

Tensor bias_by_offset(const Tensor& table, int buckets, int reach, Mask mask) {
  const int64_t heads = table.columns();
  const std::vector<float> by_bucket = table.to_floats();
  std::vector<float> by_offset;
  for (int head = 0; head < heads; ++head) {
    for (int offset = -reach; offset <= reach; ++offset) {
      const int bucket = mask == Mask::kCausal ? bucket_of(std::max(-offset, 0), buckets, reach)
                                               : bucket_of(std::abs(offset), buckets / 2, reach) +
                                                     (offset > 0 ? buckets / 2 : 0);
      by_offset.push_back(by_bucket[size_t(bucket) * heads + head]);
    }
  }
  return make_tensor(table.name, {heads, 2 * reach + 1}, by_offset);
}

}  // namespace plancha::models

// matvec's input as 8-bit integers with a scale for every 16, and its products with quantised weights.
#include "int8.glsl"

const bool IN_PLACE = MIXED_DOT && BITS == 4 && !CODEBOOK;  // high nibbles are not shifted down, and count 16 times

shared uvec4 staged[INPUTS][TILES * 8];       // [tile][half of an item][lane % 4]
shared vec4 staged_scales[INPUTS][TILES * 4];  // an item: both halves' scales, then their sums

void stage_vector(uint slot, uint vector, vec4 x) {
  const uint item = vector / 8, half_index = vector / 4 % 2;
  vec2 scale_and_sum;
  staged[input_of(slot)][item / 4 * 8 + half_index * 4 + item % 4][vector % 4] = quantise_team(x, scale_and_sum);
  if (IN_PLACE && half_index == 1) scale_and_sum.x /= 16;
  if (vector % 4 < 2) staged_scales[input_of(slot)][item][vector % 4 * 2 + half_index] = vector % 4 == 0 ? scale_and_sum.x : scale_and_sum.y;
}

void accumulate(Item item, uint column, inout float sums[TOKENS]) {
  UNROLLED(slot, TOKENS) {
    const vec4 scales = staged_scales[input_of(slot)][column * 4 + THREAD % 4];
    vec2 products;
    UNROLLED(h, 2) {
      const uvec4 x = staged[input_of(slot)][column * 8 + h * 4 + THREAD % 4];
      int product = 0;
      UNROLLED(i, 4)
        product += IN_PLACE && h == 1 ? dot_unsigned_bytes(item.low[i] & 0xf0f0f0f0u, x[i]) : dot_bytes(item_bytes(item, h * 4 + i), x[i]);
      products[h] = float(product) * scales[h];
    }
    if (!SIGNED && ZERO != 0) products -= float(ZERO) * scales.zw;
    const vec2 first = item_scale(item, 0), second = item_scale(item, 1);
    if (SPLIT_SCALE) {
      sums[slot] += first.x * products.x + second.x * products.y;
      if (OFFSET) sums[slot] += first.y * scales.z + second.y * scales.w;
    } else {
      sums[slot] += first.x * (products.x + products.y);
      if (OFFSET) sums[slot] += first.y * (scales.z + scales.w);
    }
  }
}

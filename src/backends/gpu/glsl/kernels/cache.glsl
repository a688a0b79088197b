// The cache's layout. In a page, each head of a layer has 32 keys, then 32 values, of DIM
// numbers each: one after the other, or in blocks of 16 that are laid out as tensor-core operands.
// 8-bit numbers are levels plus 128, each four in the order 0, 2, 1, 3; the keys' and values' scales follow them.
layout(constant_id = 50) const uint HEAD_DIM = 64;
layout(constant_id = 51) const uint DIM = 64;  // padded with zeros
layout(constant_id = 52) const uint HEADS = 1;
layout(constant_id = 53) const uint KV_HEADS = 1;
layout(constant_id = 54) const uint NUMBER_BYTES = 2;
layout(constant_id = 55) const bool FRAGMENT_ORDER = false;

const uint PAGE_TOKENS = 32, HEAD_BYTES = 2 * PAGE_TOKENS * DIM * NUMBER_BYTES;
const bool EIGHT_BIT = NUMBER_BYTES == 1;

uvec2 head_address(uvec2 page, uint kv_head) {
  return advance(page, layer_offset + kv_head * (HEAD_BYTES + (EIGHT_BIT ? 2 * PAGE_TOKENS * 4 : 0)));
}

uint scale_place(bool is_value, uint key) { return HEAD_BYTES / 4 + (is_value ? PAGE_TOKENS : 0) + key; }

// In fragment order, lane t of a team meets keys 4t to 4t + 3 of a block, and dimensions 8t to 8t + 7 of 32.
uint cache_place(bool is_value, uint key, uint d) {
  const uint start = is_value ? PAGE_TOKENS * DIM : 0;
  if (!FRAGMENT_ORDER) return start + key * DIM + d;
  const uint k = key % 16, block = start + key / 16 * 16 * DIM + d / 32 * 512;
  if (!is_value) return block + k / 2 % 2 * 256 + (k / 4 * 2 + k % 2) * 32 + d % 32;
  return block + d / 4 % 2 * 256 + (d % 32 / 8 * 2 + d % 2) * 32 + k / 4 * 8 + d / 2 % 2 * 4 + k % 4;
}

// Some drivers round what is past f16's range to its largest number. NaN reaches the logits and is reported.
float storable(float x) { return abs(x) > 65504 ? uintBitsToFloat(0x7fc00000u) : x; }

void store_in_cache(uvec2 address, bool is_value, uint key, uint d, float x) {
  const uint place = cache_place(is_value, key, d);
  if (NUMBER_BYTES == 4) Floats(address).at[place] = x;
  if (NUMBER_BYTES == 2) Halves(address).at[place] = float16_t(storable(x));
  if (EIGHT_BIT) {  // other tokens share the word, and not every device can store a byte
    const uint shift = place % 2 * 16 + place / 2 % 2 * 8;
    atomicAnd(Words(address).at[place / 4], ~(255u << shift), gl_ScopeQueueFamily, 0, 0);
    atomicOr(Words(address).at[place / 4], (uint(x + 128.5) & 255u) << shift, gl_ScopeQueueFamily, 0, 0);
  }
}

// The one decoder of the device layouts, which layout.h describes. Needs the arguments `matrix` and `items`.
layout(constant_id = 10) const uint BITS = 16;
layout(constant_id = 11) const bool BFLOAT = false;
layout(constant_id = 12) const uint ZERO = 0;
layout(constant_id = 13) const bool CODEBOOK = false;
layout(constant_id = 14) const bool OFFSET = false;
layout(constant_id = 15) const bool TWO_LEVEL = false;
layout(constant_id = 16) const bool SPLIT_SCALE = false;  // a scale for each half of an item
layout(constant_id = 17) const uint WIDTH = 128;
layout(constant_id = 70) const uint SCALING = 0;
layout(constant_id = 71) const uint SCALE_ITEMS = 1;  // that share a scale of one level: 1, or a tile's 4
layout(constant_id = 72) const bool FLOAT8 = false;   // the codes are E4M3 floats
// The codebook, by default IQ4's.
layout(constant_id = 73) const uint LEVELS_0 = 0xbfad9881u;
layout(constant_id = 74) const uint LEVELS_1 = 0xf6eaddcfu;
layout(constant_id = 75) const uint LEVELS_2 = 0x26190d01u;
layout(constant_id = 76) const uint LEVELS_3 = 0x71594535u;

// As Scaling in format.h.
const bool ZERO_POINT = SCALING == 1, POWER_SCALE = SCALING == 2, FLOAT_SCALE = SCALING >= 3;
const bool FLOAT8_SUB_SCALES = SCALING == 4;
const bool QUANTISED = BITS <= 8;
const bool SIGNED = BITS == 8 || CODEBOOK;
const uint ITEM_WEIGHTS = QUANTISED ? 32 : 8;
const uint ROW_ITEMS = CEIL_DIV(WIDTH, ITEM_WEIGHTS);
const uint TILES = CEIL_DIV(ROW_ITEMS, 4);  // across a group of eight rows
const uint LOW_BYTES = BITS < 2 ? 4 : BITS < 4 ? 8 : 16;
const uint HIGH_BYTES = ITEM_WEIGHTS * BITS / 8 - LOW_BYTES;
const uint TOP_BYTES = OFFSET || FLOAT_SCALE ? 4 : POWER_SCALE ? 1 : 2;
const uint SCALE_BYTES = !QUANTISED ? 0 : TWO_LEVEL ? (OFFSET || SPLIT_SCALE ? 2 : 1) : TOP_BYTES;
const uint SUPER_BYTES = !TWO_LEVEL ? 0 : TOP_BYTES;

struct Item {
  uvec4 low, high;
  uint scales, super;
};

shared int codebook[CODEBOOK ? 16 : 1];

// A barrier must follow before the first decoding.
void load_codebook() {
  const uvec4 levels = uvec4(LEVELS_0, LEVELS_1, LEVELS_2, LEVELS_3);
  if (CODEBOOK && THREAD < 16) codebook[THREAD] = int(levels[THREAD / 4] >> THREAD % 4 * 8 & 255);
}

// A lane's place in each plane.
struct Cursor {
  uvec2 low, high, scales, supers;
  uint odd;  // the tile's number, modulo 2
};

// Lane 4 * row + i of a tile has item i of that row. Lanes past the end of a row get some other item.
uint item_index(uint tile, uint lane) {
  if (ROW_ITEMS % 4 == 0) return tile * 32 + lane;
  const uint column = tile % TILES, across = column == TILES - 1 ? ROW_ITEMS % 4 : 4;
  return tile / TILES * 8 * ROW_ITEMS + column * 32 + lane / 4 * across + min(lane % 4, across - 1);
}

Cursor cursor_at(uint tile, uint lane) {
  const uint index = item_index(tile, lane), high = items * LOW_BYTES, scales = high + items * HIGH_BYTES;
  const uint super = scales + items * SCALE_BYTES + (tile / 2 * 8 + lane / 4) * SUPER_BYTES;
  return Cursor(advance(matrix, index * LOW_BYTES), advance(matrix, high + index * HIGH_BYTES),
                advance(matrix, scales + index / SCALE_ITEMS * SCALE_BYTES & ~3u), advance(matrix, super & ~3u),
                tile % 2);
}

// The item `ahead` tiles on, which are all whole. Scales come as the word that holds them: working on a load's
// result here would wait for it.
Item load_item(Cursor at, const uint ahead) {
  Item item = Item(uvec4(0), uvec4(0), 0, 0);
  if (LOW_BYTES == 4) item.low.x = FixedWords(at.low).at[ahead * 32];
  if (LOW_BYTES == 8) item.low.xy = FixedWords2(at.low).at[ahead * 32];
  if (LOW_BYTES == 16) item.low = FixedWords4(at.low).at[ahead * 32];
  if (HIGH_BYTES == 4) item.high.x = FixedWords(at.high).at[ahead * 32];
  if (HIGH_BYTES == 8) item.high.xy = FixedWords2(at.high).at[ahead * 32];
  if (HIGH_BYTES == 16) item.high = FixedWords4(at.high).at[ahead * 32];
  if (QUANTISED) item.scales = FixedWords(at.scales).at[ahead * (8 / SCALE_ITEMS) * SCALE_BYTES];
  if (TWO_LEVEL) item.super = FixedWords(at.supers).at[(ahead / 2 + ahead % 2 * at.odd) * 2 * SUPER_BYTES];
  return item;
}

// Moves an item's scales to the low bits of their words, before it is decoded.
Item settle(Item item, uint tile, uint lane) {
  if (SCALE_BYTES < 4) item.scales >>= item_index(tile, lane) / SCALE_ITEMS * SCALE_BYTES % 4 * 8;
  if (SUPER_BYTES == 2) item.super >>= lane / 4 % 2 * 16;
  return item;
}

uint look_up(uint codes) {
  return uint(codebook[codes & 15] | codebook[codes >> 8 & 15] << 8 | codebook[codes >> 16 & 15] << 16 |
              codebook[codes >> 24] << 24);
}

// Bytes 0 and 2, which are E4M3 floats, as f16 over 256.
uint float8_pair(uint bytes) { return (bytes & 0x007f007fu) << 7 | (bytes & 0x00800080u) << 8; }

uint item_codes(Item item, const uint i) {
  if (BITS == 1) return (item.low.x >> i & 0x01010101u) << 1;
  const uint low = BITS < 4 ? item.low[i / 4] >> i % 4 * 2 & 0x03030303u : item.low[i % 4] >> i / 4 * 4 & 0x0f0f0f0fu;
  if (HIGH_BYTES == 0) return low;
  const uint word = item.high[BITS == 6 ? i / 4 : 0], from = BITS == 6 ? i % 4 * 2 : i, to = BITS == 3 ? 2 : 4;
  return low | (from < to ? word << to - from : word >> from - to) & (BITS == 6 ? 0x03030303u : 0x01010101u) << to;
}

// Weights 4i, 4i + 2, 4i + 1 and 4i + 3 as bytes: levels if SIGNED, else codes.
uint item_bytes(Item item, const uint i) {
  if (BITS == 8) return i < 4 ? item.low[i % 4] : item.high[i % 4];
  return CODEBOOK ? look_up(item_codes(item, i)) : item_codes(item, i);
}

// The scale and offset that are no sub-scales.
vec2 top_scale(uint word) {
  if (FLOAT_SCALE) return vec2(uintBitsToFloat(word), 0);
  if (POWER_SCALE) return vec2(uintBitsToFloat(max(word & 255u, 1u) - 1u << 23), 0);  // subnormals read as 0
  const vec2 halves = unpackHalf2x16(word);
  return ZERO_POINT ? vec2(halves.x, halves.x * halves.y) : halves;
}

// For one half of an item: weight = x * level + y.
vec2 item_scale(Item item, const uint half_index) {
  if (!TWO_LEVEL) return top_scale(item.scales);  // y counts only with OFFSET
  const vec2 super = top_scale(item.super);
  const int part = SPLIT_SCALE ? int(half_index) * 8 : 0;
  if (FLOAT8_SUB_SCALES) return vec2(super.x * 256 * unpackHalf2x16(float8_pair(item.scales >> part)).x, 0);
  if (!OFFSET) return vec2(super.x * float(bitfieldExtract(int(item.scales), part, 8)), 0);
  const int bits = SPLIT_SCALE ? 4 : 8;
  return super * vec2(bitfieldExtract(item.scales, part, bits), bitfieldExtract(item.scales, part + bits, bits));
}

// Weights 4i to 4i + 3.
vec4 item_floats(Item item, const uint i) {
  if (BITS == 32) return uintBitsToFloat(i == 0 ? item.low : item.high);
  if (BITS == 16) {
    const uvec2 words = i == 0 ? item.low.xy : item.low.zw;
    return BFLOAT ? uintBitsToFloat(uvec4(words << 16, words & 0xffff0000u).xzyw) : unpack_halves(words);
  }
  // A byte in the last place of 2^23 is that float plus the byte, which is cheaper than a conversion.
  const uint bytes = item_bytes(item, i) ^ (SIGNED ? 0x80808080u : 0u);
  if (FLOAT8) return unpack_halves(uvec2(float8_pair(bytes), float8_pair(bytes >> 8))) * (256 * item_scale(item, 0).x);
  const vec4 levels = uintBitsToFloat(uvec4(bytes) >> uvec4(0, 16, 8, 24) & 255u | 0x4b000000u) -
                      float(0x800000 + (SIGNED ? 128 : ZERO));
  const vec2 scale = item_scale(item, i / 4);
  return OFFSET ? levels * scale.x + scale.y : levels * scale.x;
}

#if defined(MATRIX) || defined(FRAGMENTS)
// Weights 8i to 8i + 7 as f16.
uvec4 item_halves(Item item, const uint i) {
  if (BITS == 16 && !BFLOAT) return item.low;
  if (!QUANTISED) return uvec4(pack_halves(item_floats(item, 0)), pack_halves(item_floats(item, 1)));
  const f16vec2 scale = f16vec2(FLOAT8 ? 256 * item_scale(item, 0) : item_scale(item, i / 2));
  uvec4 halves;
  UNROLLED(pair, 4) {
    const uint bytes = item_bytes(item, 2 * i + pair / 2) >> pair % 2 * 8;
    const f16vec2 levels = FLOAT8 ? unpackFloat2x16(float8_pair(bytes ^ 0x00800080u))
                                  : unpackFloat2x16(bytes & 0x00ff00ffu ^ (SIGNED ? 0x64806480u : 0x64006400u)) -
                                        float16_t(1024 + (SIGNED ? 128 : ZERO));
    halves[pair] = packFloat2x16(OFFSET ? fma(levels, scale.xx, scale.yy) : levels * scale.x);
  }
  return halves;
}
#endif

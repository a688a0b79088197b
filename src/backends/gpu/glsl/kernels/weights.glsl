// The one decoder of the device layouts, which layout.h describes. Needs the arguments `matrix` and `items`.
layout(constant_id = 10) const uint BITS = 16;
layout(constant_id = 11) const bool BFLOAT = false;
layout(constant_id = 12) const uint ZERO = 0;
layout(constant_id = 13) const bool CODEBOOK = false;  // or a grid: the codes are not the levels
layout(constant_id = 14) const bool OFFSET = false;
layout(constant_id = 15) const bool TWO_LEVEL = false;
layout(constant_id = 16) const bool SPLIT_SCALE = false;  // a scale for each half of an item
layout(constant_id = 17) const uint WIDTH = 128;
layout(constant_id = 70) const uint SCALING = 0;
layout(constant_id = 71) const uint SCALE_ITEMS = 1;  // that share a scale of one level: 1, 2 or a tile's 4
layout(constant_id = 72) const bool FLOAT8 = false;   // the codes are E4M3 floats
// As Grid in checkpoint/grid.h.
layout(constant_id = 73) const uint POINT_WEIGHTS = 0;
layout(constant_id = 74) const uint INDEX_BITS = 0;
layout(constant_id = 75) const uint SIGN_BITS = 0;
layout(constant_id = 76) const uint SUB_SCALE_BITS = 0;
layout(constant_id = 77) const uint UNIT_SHIFT = 0;
layout(constant_id = 78) const bool STAGED_TABLE = false;  // shared memory has room for its points

// As Scaling in format.h.
const bool ZERO_POINT = SCALING == 1, POWER_SCALE = SCALING == 2, FLOAT_SCALE = SCALING >= 3;
const bool FLOAT8_SUB_SCALES = SCALING == 4;
const bool QUANTISED = BITS <= 8;
const bool GRID = POINT_WEIGHTS != 0, FLOAT4 = POWER_SCALE || FLOAT8_SUB_SCALES, IQ4 = CODEBOOK && !GRID && !FLOAT4;
const bool SIGNED = (CODEBOOK && ZERO == 0) || BITS == 8;  // in the other order, glslc writes a branch
const uint ITEM_WEIGHTS = QUANTISED ? 32 : 8;
const uint ROW_ITEMS = CEIL_DIV(WIDTH, ITEM_WEIGHTS);
const uint TILES = CEIL_DIV(ROW_ITEMS, 4);  // across a group of eight rows
const uint SIGNS_START = (POINT_WEIGHTS == 4 ? 8 : 4) * INDEX_BITS;
const uint CODE_BYTES = GRID ? CEIL_DIV(SIGNS_START + SIGN_BITS + (SPLIT_SCALE ? 2 : 1) * SUB_SCALE_BITS, 8) : ITEM_WEIGHTS * BITS / 8;
const uint LOW_BYTES = CODE_BYTES < 8 ? 4 : CODE_BYTES < 16 ? 8 : 16, REST_BYTES = CODE_BYTES - LOW_BYTES;
const uint HIGH_BYTES = !GRID ? REST_BYTES : REST_BYTES >= 4 ? 4 : REST_BYTES == 3 ? 2 : 0;
const uint TOP_BYTES = OFFSET || FLOAT_SCALE ? 4 : POWER_SCALE ? 1 : 2;
const uint SCALE_BYTES = GRID ? REST_BYTES - HIGH_BYTES : !QUANTISED ? 0 : TWO_LEVEL ? (OFFSET || SPLIT_SCALE ? 2 : 1) : TOP_BYTES;
const uint SUPER_BYTES = !TWO_LEVEL ? 0 : TOP_BYTES;

struct Item {
  uvec4 low, high;
  uint scales, super;
};

shared uint codebook[STAGED_TABLE ? 1u << INDEX_BITS : IQ4 ? 16 : 1];

#include "grid.glsl"

// A barrier must follow before the first decoding.
void load_codebook() {
  const uvec4 levels = uvec4(0xbfad9881u, 0xf6eaddcfu, 0x26190d01u, 0x71594535u);
  if (IQ4 && THREAD < 16) codebook[THREAD] = levels[THREAD / 4] >> THREAD % 4 * 8 & 255;
  if (STAGED_TABLE) stage_table();
}

// A lane's place in each plane.
struct Cursor {
  uvec2 low, high, scales, supers;
  uint odd;  // the tile's number, modulo 2
};

// Lane 4 * row + i of a tile has item i of that row. Lanes past the end of a row get some other item.
uint place_in_tile(uint column, uint lane) {
  return ROW_ITEMS % 4 == 0 || column != TILES - 1 ? lane : lane / 4 * (ROW_ITEMS % 4) + min(lane % 4, ROW_ITEMS % 4 - 1);
}

uint item_index(uint tile, uint lane) {
  if (ROW_ITEMS % 4 == 0) return tile * 32 + lane;
  return tile / TILES * 8 * ROW_ITEMS + tile % TILES * 32 + place_in_tile(tile % TILES, lane);
}

Cursor cursor_at(uint tile, uint lane) {
  const uint index = item_index(tile, lane), high = items * LOW_BYTES, scales = high + items * HIGH_BYTES;
  const uint super = scales + items * SCALE_BYTES + (tile / 2 * 8 + lane / 4) * SUPER_BYTES;
  return Cursor(advance(matrix, index * LOW_BYTES), advance(matrix, high + (HIGH_BYTES == 2 ? index / 2 * 4 : index * HIGH_BYTES)),
                advance(matrix, scales + index / SCALE_ITEMS * SCALE_BYTES & ~3u), advance(matrix, super & ~3u),
                tile % 2);
}

// The item `ahead` whole tiles on, in the group `down` below. Scales come as the word that holds them: working on
// a load's result here would wait for it.
Item load_item(Cursor at, const uint ahead, const uint down) {
  const uint skipped = ahead * 32 + down * 8 * ROW_ITEMS, tiles = skipped / 32;
  Item item = Item(uvec4(0), uvec4(0), 0, 0);
  if (LOW_BYTES == 4) item.low.x = FixedWords(at.low).at[skipped];
  if (LOW_BYTES == 8) item.low.xy = FixedWords2(at.low).at[skipped];
  if (LOW_BYTES == 16) item.low = FixedWords4(at.low).at[skipped];
  if (HIGH_BYTES == 2 || HIGH_BYTES == 4) item.high.x = FixedWords(at.high).at[skipped * HIGH_BYTES / 4];
  if (HIGH_BYTES == 8) item.high.xy = FixedWords2(at.high).at[skipped];
  if (HIGH_BYTES == 16) item.high = FixedWords4(at.high).at[skipped];
  if (SCALE_BYTES != 0) item.scales = FixedWords(at.scales).at[skipped / SCALE_ITEMS * SCALE_BYTES / 4];
  if (TWO_LEVEL) item.super = FixedWords(at.supers).at[(tiles / 2 + tiles % 2 * at.odd) * 2 * SUPER_BYTES];
  return item;
}
Item load_item(uint tile, uint lane) { return load_item(cursor_at(tile, lane), 0, 0); }

// Moves an item's scales to the low bits of their words, before it is decoded. `column` is its tile's, in the group.
Item settle(Item item, uint column, uint lane) {
  if (SCALE_BYTES < 4) item.scales >>= place_in_tile(column, lane) / SCALE_ITEMS * SCALE_BYTES % 4 * 8;
  if (SUPER_BYTES == 2) item.super >>= lane / 4 % 2 * 16;
  if (HIGH_BYTES == 2) item.high.x >>= lane % 2 * 16;
  return GRID ? settle_record(item) : item;
}

uint look_up(uint codes) {
  return codebook[codes & 15] | codebook[codes >> 8 & 15] << 8 | codebook[codes >> 16 & 15] << 16 |
         codebook[codes >> 24 & 15] << 24;
}

// Nibble `h` of each byte, which is an E2M1 float, as twice its value plus 16. Sizes 5, 6 and 7 stand for 6, 8 and 12.
uint float4_bytes(uint word, const uint h) {
  const uint excess = (word >> 2 & 0x11111111u) * 3 & word;
  const uint sizes = (word & 0x77777777u) + excess + (excess & excess << 1);
  const uint negative = sizes & (word >> 3 & 0x11111111u) * 15;
  return (sizes >> 4 * h & 0x0f0f0f0fu | 0x10101010u) - 2 * (negative >> 4 * h & 0x0f0f0f0fu);
}

// The E2M1 floats from this bit of each half, as f16 over 2^14.
uint float4_pair(uint word, const uint bit) {
  return (bit < 9 ? word << (9 - bit) % 32 : word >> 3) & 0x0e000e00u | word << 12 - bit & 0x80008000u;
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
  if (GRID) return grid_bytes(item, i);
  if (FLOAT4) return float4_bytes(item.low[i / 2], i % 2);
  return IQ4 ? look_up(item.low[i / 2] >> i % 2 * 4) : item_codes(item, i);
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
  if (GRID) return vec2(super.x * grid_factor(item, half_index), 0);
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
  const uint bytes = item_bytes(item, i) ^ (SIGNED && !FLOAT8 ? 0x80808080u : 0u);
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
  UNROLLED(pair, FLOAT4 ? 4 : 0) {
    precise const f16vec2 levels = unpackFloat2x16(float4_pair(item.low[i], pair / 2 * 4 + pair % 2 * 8)) * float16_t(32768);
    halves[pair] = packFloat2x16(levels * scale.x);
  }
  UNROLLED(pair, FLOAT4 ? 0 : 4) {
    const uint bytes = item_bytes(item, 2 * i + pair / 2) >> pair % 2 * 8;
    const f16vec2 levels = FLOAT8 ? unpackFloat2x16(float8_pair(bytes))
                                  : unpackFloat2x16(bytes & 0x00ff00ffu ^ (SIGNED ? 0x64806480u : 0x64006400u)) -
                                        float16_t(1024 + (SIGNED ? 128 : ZERO));
    halves[pair] = packFloat2x16(OFFSET ? fma(levels, scale.xx, scale.yy) : levels * scale.x);
  }
  return halves;
}
#endif

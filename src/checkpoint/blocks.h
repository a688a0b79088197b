#pragma once

#include <cstring>

#include "base/half.h"
#include "checkpoint/format.h"

// The bytes of the formats in format.cpp's table. Each unpack_X takes one file block, whose fields are listed
// above it with their sizes in bytes. A pack_X below it is its inverse.
namespace plancha::blocks {

using Bytes = uint8_t __attribute__((vector_size(16)));
using Data = const uint8_t*;

template <class T = Bytes>
T load(Data data) {
  T value;
  std::memcpy(&value, data, sizeof value);
  return value;
}

inline void store(uint8_t* data, uint16_t half) { std::memcpy(data, &half, sizeof half); }

inline void set_codes(Block& block, int half, Bytes codes) {
  std::memcpy(&block.codes[16 * half], &codes, 16);
}

inline void set_nibbles(Block& block, Data nibbles, Bytes first_top = Bytes{}, Bytes second_top = Bytes{}) {
  set_codes(block, 0, (load(nibbles) & 15) | first_top);
  set_codes(block, 1, load(nibbles) >> 4 | second_top);
}

inline void set_scales(Block& block, uint16_t scale, uint16_t offset = 0, int sub_scale = 1,
                       int sub_offset = 1) {
  block.scale = scale;
  block.offset = offset;
  block.sub_scale.fill(int8_t(sub_scale));
  block.sub_offset.fill(uint8_t(sub_offset));
}

inline void put_nibbles(const Block& block, uint8_t* nibbles) {
  for (int i = 0; i < 16; ++i) nibbles[i] = (block.codes[i] & 15) | block.codes[16 + i] << 4;
}

// K-quants store a minimum that is subtracted.
inline uint16_t negated(Data half) { return load<uint16_t>(half) ^ 0x8000; }

// Sixteen bits, each as the fifth bit of a byte.
inline Bytes fifth_bits(Data bits) {
  using Words = uint64_t __attribute__((vector_size(16)));
  constexpr uint64_t kEachByte = 0x0101010101010101;
  const Words picked = Words{bits[0] * kEachByte, bits[1] * kEachByte} & 0x8040201008040201;
  return Bytes(Bytes(picked) != 0) & 16;
}

// scale 2, signed codes 32
inline void unpack_q8_0(Data data, Block* block) {
  set_scales(*block, load<uint16_t>(data));
  for (int half = 0; half < 2; ++half) set_codes(*block, half, load(data + 2 + 16 * half) ^ 128);
}

inline void pack_q8_0(const Block* block, uint8_t* data) {
  store(data, block->scale);
  for (int i = 0; i < 32; ++i) data[2 + i] = block->codes[i] ^ 128;
}

// scale 2, [offset 2], [fifth bits 4], nibbles 16
template <bool kOffset, bool kFifthBit>
void unpack_nibbles(Data data, Block* block) {
  set_scales(*block, load<uint16_t>(data), kOffset ? load<uint16_t>(data + 2) : 0);
  data += kOffset ? 4 : 2;
  kFifthBit ? set_nibbles(*block, data + 4, fifth_bits(data), fifth_bits(data + 2))
            : set_nibbles(*block, data);
}

template <bool kFifthBit>
void pack_nibbles(const Block* block, uint8_t* data) {
  store(data, block->scale);
  put_nibbles(*block, data + (kFifthBit ? 6 : 2));
  for (int i = 0; kFifthBit && i < 32; ++i) data[2 + i / 8] |= block->codes[i] >> 4 << (i % 8);
}

// The 2-bit codes of half a Block, from 64 bytes that hold 256 of them.
inline Bytes bit_pairs(Data pairs, int b, int half) {
  return load(pairs + b / 4 * 32 + 16 * half) >> (b % 4 * 2) & 3;
}

// 4-bit sub-scales and sub-minimums 16, codes 64, scale 2, minimum 2
inline void unpack_q2_k(Data data, Block* blocks) {
  for (int b = 0; b < 8; ++b) {
    set_scales(blocks[b], load<uint16_t>(data + 80), negated(data + 82));
    for (int half = 0; half < 2; ++half) {
      blocks[b].sub_scale[half] = int8_t(data[2 * b + half] & 15);
      blocks[b].sub_offset[half] = data[2 * b + half] >> 4;
      set_codes(blocks[b], half, bit_pairs(data + 16, b, half));
    }
  }
}

inline void pack_q2_k(const Block* blocks, uint8_t* data) {
  store(data + 80, blocks->scale);
  store(data + 82, blocks->offset ^ 0x8000);
  for (int b = 0; b < 8; ++b) {
    for (int half = 0; half < 2; ++half)
      data[2 * b + half] = blocks[b].sub_scale[half] | blocks[b].sub_offset[half] << 4;
    for (int i = 0; i < 32; ++i) data[16 + b / 4 * 32 + i] |= blocks[b].codes[i] << (b % 4 * 2);
  }
}

// third bits 32, low bits 64, 6-bit sub-scales 12, scale 2
inline void unpack_q3_k(Data data, Block* blocks) {
  for (int b = 0; b < 8; ++b) {
    set_scales(blocks[b], load<uint16_t>(data + 108));
    for (int half = 0; half < 2; ++half) {
      const int group = 2 * b + half;
      const int low = data[96 + group % 8] >> (group / 8 * 4) & 15;
      const int high = data[104 + group % 4] >> (group / 4 * 2) & 3;
      blocks[b].sub_scale[half] = int8_t((low | high << 4) - 32);
      set_codes(blocks[b], half, bit_pairs(data + 32, b, half) | (load(data + 16 * half) >> b & 1) << 2);
    }
  }
}

// scale 2, minimum 2, 6-bit sub-scales and sub-minimums 12, [fifth bits 32], nibbles 128
template <bool kFifthBit>
void unpack_q4_k(Data data, Block* blocks) {
  const Data packed = data + 4, nibbles = data + (kFifthBit ? 48 : 16);
  const uint16_t scale = load<uint16_t>(data), offset = negated(data + 2);
#pragma GCC unroll 8
  for (int b = 0; b < 8; ++b) {
    const int sub_scale = b < 4 ? packed[b] & 63 : (packed[b + 4] & 15) | packed[b - 4] >> 6 << 4;
    const int sub_minimum = b < 4 ? packed[b + 4] & 63 : packed[b + 4] >> 4 | packed[b] >> 6 << 4;
    set_scales(blocks[b], scale, offset, sub_scale, sub_minimum);
    for (int half = 0; half < 2; ++half) {
      const Bytes low = load(nibbles + b / 2 * 32 + 16 * half) >> (b % 2 * 4) & 15;
      set_codes(blocks[b], half, kFifthBit ? low | (load(data + 16 + 16 * half) >> b & 1) << 4 : low);
    }
  }
}

template <bool kFifthBit>
void pack_q4_k(const Block* blocks, uint8_t* data) {
  store(data, blocks->scale);
  store(data + 2, blocks->offset ^ 0x8000);
  uint8_t* packed = data + 4;
  for (int b = 0; b < 8; ++b) {
    const int sub_scale = uint8_t(blocks[b].sub_scale[0]), sub_minimum = blocks[b].sub_offset[0];
    if (b < 4) {
      packed[b] = sub_scale, packed[b + 4] = sub_minimum;
    } else {
      packed[b + 4] = (sub_scale & 15) | (sub_minimum & 15) << 4;
      packed[b - 4] |= sub_scale >> 4 << 6, packed[b] |= sub_minimum >> 4 << 6;
    }
    for (int i = 0; i < 32; ++i) {
      data[(kFifthBit ? 48 : 16) + b / 2 * 32 + i] |= (blocks[b].codes[i] & 15) << (b % 2 * 4);
      if (kFifthBit) data[16 + i] |= blocks[b].codes[i] >> 4 << b;
    }
  }
}

// nibbles 128, top bits 64, signed sub-scales 16, scale 2
inline void unpack_q6_k(Data data, Block* blocks) {
#pragma GCC unroll 8
  for (int b = 0; b < 8; ++b) {
    set_scales(blocks[b], load<uint16_t>(data + 208));
    for (int half = 0; half < 2; ++half) {
      blocks[b].sub_scale[half] = int8_t(data[192 + 2 * b + half]);
      const Bytes low = load(data + b / 4 * 64 + b % 2 * 32 + 16 * half) >> (b % 4 / 2 * 4) & 15;
      set_codes(blocks[b], half, low | bit_pairs(data + 128, b, half) << 4);
    }
  }
}

inline void pack_q6_k(const Block* blocks, uint8_t* data) {
  store(data + 208, blocks->scale);
  for (int b = 0; b < 8; ++b) {
    std::memcpy(data + 192 + 2 * b, blocks[b].sub_scale.data(), 2);
    for (int i = 0; i < 32; ++i) {
      data[b / 4 * 64 + b % 2 * 32 + i] |= (blocks[b].codes[i] & 15) << (b % 4 / 2 * 4);
      data[128 + b / 4 * 32 + i] |= blocks[b].codes[i] >> 4 << (b % 4 * 2);
    }
  }
}

// scale 2, the sub-scales' top bits 2, their nibbles 4, codes 128
inline void unpack_iq4_xs(Data data, Block* blocks) {
  for (int b = 0; b < 8; ++b) {
    const int low = data[4 + b / 2] >> (b % 2 * 4) & 15, high = load<uint16_t>(data + 2) >> (2 * b) & 3;
    set_scales(blocks[b], load<uint16_t>(data), 0, (low | high << 4) - 32);
    set_nibbles(blocks[b], data + 8 + 16 * b);
  }
}

// scale 2, bits 16
inline void unpack_q1_0(Data data, Block* blocks) {
  for (int b = 0; b < 4; ++b) {
    set_scales(blocks[b], load<uint16_t>(data));
    for (int half = 0; half < 2; ++half)
      set_codes(blocks[b], half, fifth_bits(data + 2 + 4 * b + 2 * half) >> 4);
  }
}

// scale 2, codes 16
inline void unpack_q2_0(Data data, Block* blocks) {
  for (int b = 0; b < 2; ++b) {
    set_scales(blocks[b], load<uint16_t>(data));
    for (int i = 0; i < 32; ++i) blocks[b].codes[i] = data[2 + 8 * b + i / 4] >> (i % 4 * 2) & 3;
  }
}

// codes 64, scale 2
inline void unpack_tq2_0(Data data, Block* blocks) {
  for (int b = 0; b < 8; ++b) {
    set_scales(blocks[b], load<uint16_t>(data + 64));
    for (int half = 0; half < 2; ++half) set_codes(blocks[b], half, bit_pairs(data, b, half));
  }
}

// exponent 1, nibbles 16
inline void unpack_mxfp4(Data data, Block* block) {
  set_scales(*block, data[0]);
  set_nibbles(*block, data + 1);
}

inline void pack_mxfp4(const Block* block, uint8_t* data) {
  data[0] = uint8_t(block->scale);
  put_nibbles(*block, data + 1);
}

// unsigned float8 sub-scales 4, nibbles 32
inline void unpack_nvfp4(Data data, Block* blocks) {
  for (int group = 0; group < 4; ++group) {
    Block& block = blocks[group / 2];
    block.float_scale = 0.5F;
    block.sub_scale[group % 2] = int8_t(data[group] == 0x7f ? 0 : data[group] & 0x7f);  // ggml's NaN is 0
    for (int i = 0; i < 16; ++i)
      block.codes[group % 2 * 16 + i] = data[4 + 8 * group + i % 8] >> (i / 8 * 4) & 15;
  }
}

// The last three are in no file: scaled.cpp puts them together from several tensors.

// float32 scale 4, float8 sub-scales 16, nibbles 128
inline void unpack_fp4(Data data, Block* blocks) {
  for (int b = 0; b < 8; ++b) {
    blocks[b].float_scale = load<float>(data);
    std::memcpy(blocks[b].sub_scale.data(), data + 4 + 2 * b, 2);
    set_nibbles(blocks[b], data + 20 + 16 * b);
  }
}

inline void pack_fp4(const Block* blocks, uint8_t* data) {
  std::memcpy(data, &blocks->float_scale, 4);
  for (int b = 0; b < 8; ++b) {
    std::memcpy(data + 4 + 2 * b, blocks[b].sub_scale.data(), 2);
    put_nibbles(blocks[b], data + 20 + 16 * b);
  }
}

// scale 2, zero point 1, nibbles 64
inline void unpack_int4(Data data, Block* blocks) {
  for (int b = 0; b < 4; ++b) {
    set_scales(blocks[b], load<uint16_t>(data), float_to_f16(-float(data[2] & 15)));
    set_nibbles(blocks[b], data + 3 + 16 * b);
  }
}

inline void pack_int4(const Block* blocks, uint8_t* data) {
  store(data, blocks->scale);
  data[2] = uint8_t(-f16_to_float(blocks->offset));
  for (int b = 0; b < 4; ++b) put_nibbles(blocks[b], data + 3 + 16 * b);
}

// float32 scale 4, float8s 128
inline void unpack_fp8(Data data, Block* blocks) {
  for (int b = 0; b < 4; ++b) {
    set_scales(blocks[b], 0);
    blocks[b].float_scale = load<float>(data);
    std::memcpy(blocks[b].codes.data(), data + 4 + 32 * b, 32);
  }
}

inline void pack_fp8(const Block* blocks, uint8_t* data) {
  std::memcpy(data, &blocks->float_scale, 4);
  for (int b = 0; b < 4; ++b) std::memcpy(data + 4 + 32 * b, blocks[b].codes.data(), 32);
}

}  // namespace plancha::blocks

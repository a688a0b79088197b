#include "checkpoint/format.h"

#include <cstring>

#include "base/half.h"

// Each unpack_X takes one file block, whose fields are listed above it with their sizes in bytes.
namespace plancha {
namespace {

using Bytes = uint8_t __attribute__((vector_size(16)));
using Data = const uint8_t*;

template <class T = Bytes>
T load(Data data) {
  T value;
  std::memcpy(&value, data, sizeof value);
  return value;
}

void set_codes(Block& block, int half, Bytes codes) { std::memcpy(&block.codes[16 * half], &codes, 16); }

void set_nibbles(Block& block, Data nibbles, Bytes first_top = Bytes{}, Bytes second_top = Bytes{}) {
  set_codes(block, 0, (load(nibbles) & 15) | first_top);
  set_codes(block, 1, load(nibbles) >> 4 | second_top);
}

void set_scales(Block& block, uint16_t scale, uint16_t offset = 0, int sub_scale = 1, int sub_offset = 1) {
  block.scale = scale;
  block.offset = offset;
  block.sub_scale.fill(int8_t(sub_scale));
  block.sub_offset.fill(uint8_t(sub_offset));
}

// K-quants store a minimum that is subtracted.
uint16_t negated(Data half) { return load<uint16_t>(half) ^ 0x8000; }

// Sixteen bits, each as the fifth bit of a byte.
Bytes fifth_bits(Data bits) {
  using Words = uint64_t __attribute__((vector_size(16)));
  constexpr uint64_t kEachByte = 0x0101010101010101;
  const Words picked = Words{bits[0] * kEachByte, bits[1] * kEachByte} & 0x8040201008040201;
  return Bytes(Bytes(picked) != 0) & 16;
}

// scale 2, signed codes 32
void unpack_q8_0(Data data, Block* block) {
  set_scales(*block, load<uint16_t>(data));
  for (int half = 0; half < 2; ++half) set_codes(*block, half, load(data + 2 + 16 * half) ^ 128);
}

// scale 2, [offset 2], [fifth bits 4], nibbles 16
template <bool kOffset, bool kFifthBit>
void unpack_nibbles(Data data, Block* block) {
  set_scales(*block, load<uint16_t>(data), kOffset ? load<uint16_t>(data + 2) : 0);
  data += kOffset ? 4 : 2;
  kFifthBit ? set_nibbles(*block, data + 4, fifth_bits(data), fifth_bits(data + 2))
            : set_nibbles(*block, data);
}

// The 2-bit codes of half a Block, from 64 bytes that hold 256 of them.
Bytes bit_pairs(Data pairs, int b, int half) {
  return load(pairs + b / 4 * 32 + 16 * half) >> (b % 4 * 2) & 3;
}

// 4-bit sub-scales and sub-minimums 16, codes 64, scale 2, minimum 2
void unpack_q2_k(Data data, Block* blocks) {
  for (int b = 0; b < 8; ++b) {
    set_scales(blocks[b], load<uint16_t>(data + 80), negated(data + 82));
    for (int half = 0; half < 2; ++half) {
      blocks[b].sub_scale[half] = int8_t(data[2 * b + half] & 15);
      blocks[b].sub_offset[half] = data[2 * b + half] >> 4;
      set_codes(blocks[b], half, bit_pairs(data + 16, b, half));
    }
  }
}

// third bits 32, low bits 64, 6-bit sub-scales 12, scale 2
void unpack_q3_k(Data data, Block* blocks) {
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

// nibbles 128, top bits 64, signed sub-scales 16, scale 2
void unpack_q6_k(Data data, Block* blocks) {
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

// scale 2, the sub-scales' top bits 2, their nibbles 4, codes 128
void unpack_iq4_xs(Data data, Block* blocks) {
  for (int b = 0; b < 8; ++b) {
    const int low = data[4 + b / 2] >> (b % 2 * 4) & 15, high = load<uint16_t>(data + 2) >> (2 * b) & 3;
    set_scales(blocks[b], load<uint16_t>(data), 0, (low | high << 4) - 32);
    set_nibbles(blocks[b], data + 8 + 16 * b);
  }
}

struct Codec {
  FormatInfo info;
  void (*unpack)(Data, Block*);
};

// clang-format off
constexpr std::array<Codec, kFormatCount> kCodecs = {{
    // name   GGUF weights bytes bits zero codebook offset two-level group
    {{"F32",     0,   1,   4,  32}},
    {{"F16",     1,   1,   2,  16}},
    {{"BF16",   30,   1,   2,  16}},
    {{"Q8_0",    8,  32,  34,   8, 128, false, false, false, 32}, unpack_q8_0},
    {{"Q4_0",    2,  32,  18,   4,   8, false, false, false, 32}, unpack_nibbles<false, false>},
    {{"Q4_1",    3,  32,  20,   4,   0, false, true,  false, 32}, unpack_nibbles<true, false>},
    {{"Q5_0",    6,  32,  22,   5,  16, false, false, false, 32}, unpack_nibbles<false, true>},
    {{"Q5_1",    7,  32,  24,   5,   0, false, true,  false, 32}, unpack_nibbles<true, true>},
    {{"Q2_K",   10, 256,  84,   2,   0, false, true,  true,  16}, unpack_q2_k},
    {{"Q3_K",   11, 256, 110,   3,   4, false, false, true,  16}, unpack_q3_k},
    {{"Q4_K",   12, 256, 144,   4,   0, false, true,  true,  32}, unpack_q4_k<false>},
    {{"Q5_K",   13, 256, 176,   5,   0, false, true,  true,  32}, unpack_q4_k<true>},
    {{"Q6_K",   14, 256, 210,   6,  32, false, false, true,  16}, unpack_q6_k},
    {{"IQ4_NL", 20,  32,  18,   4,   0, true,  false, false, 32}, unpack_nibbles<false, false>},
    {{"IQ4_XS", 23, 256, 136,   4,   0, true,  false, true,  32}, unpack_iq4_xs},
}};
// clang-format on

void expand(const FormatInfo& format, const Block& block, float* weights) {
  std::array<float, kBlockWeights> levels;
  for (int i = 0; i < kBlockWeights; ++i)
    levels[i] = float(format.codebook ? kCodebook[block.codes[i]] : block.codes[i] - format.zero);
  for (int half = 0; half < 2; ++half) {
    const float scale = f16_to_float(block.scale) * float(block.sub_scale[half]);
    // Adding -0 changes nothing, not even a zero's sign.
    const float offset = format.offset ? f16_to_float(block.offset) * float(block.sub_offset[half]) : -0.0F;
    for (int i = 16 * half; i < 16 * half + 16; ++i) weights[i] = scale * levels[i] + offset;
  }
}

}  // namespace

const FormatInfo& info(Format format) { return kCodecs[int(format)].info; }

int64_t stored_bytes(Format format, int64_t weights) {
  return weights / info(format).file_block_weights * info(format).file_block_bytes;
}

void unpack(Format format, const std::byte* data, std::span<Block> blocks) {
  const Codec& codec = kCodecs[int(format)];
  const size_t step = codec.info.file_block_weights / kBlockWeights;
  for (size_t b = 0; b < blocks.size(); b += step, data += codec.info.file_block_bytes)
    codec.unpack(reinterpret_cast<Data>(data), &blocks[b]);
}

void dequantise(Format format, const std::byte* data, std::span<float> weights) {
  const auto* bytes = reinterpret_cast<Data>(data);
  if (format == Format::kF32) {
    for (size_t i = 0; i < weights.size(); ++i) weights[i] = load<float>(bytes + 4 * i);
  } else if (format == Format::kF16) {
    for (size_t i = 0; i < weights.size(); ++i) weights[i] = f16_to_float(load<uint16_t>(bytes + 2 * i));
  } else if (format == Format::kBF16) {
    for (size_t i = 0; i < weights.size(); ++i) weights[i] = bf16_to_float(load<uint16_t>(bytes + 2 * i));
  } else {
    const auto& [layout, unpack_file_block] = kCodecs[int(format)];
    std::array<Block, 8> blocks;
    for (size_t done = 0; done < weights.size(); bytes += layout.file_block_bytes) {
      unpack_file_block(bytes, blocks.data());
      for (int b = 0; b < layout.file_block_weights / kBlockWeights; ++b, done += kBlockWeights)
        expand(layout, blocks[b], &weights[done]);
    }
  }
}

}  // namespace plancha

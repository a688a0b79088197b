#include "checkpoint/format.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "base/error.h"
#include "base/half.h"
#include "checkpoint/grids.h"
#include "checkpoint/quantise.h"

// Each unpack_X takes one file block, whose fields are listed above it with their sizes in bytes.
// A pack_X below it is its inverse.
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

void store(uint8_t* data, uint16_t half) { std::memcpy(data, &half, sizeof half); }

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

void pack_q8_0(const Block* block, uint8_t* data) {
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
  uint8_t* nibbles = data + (kFifthBit ? 6 : 2);
  for (int i = 0; i < 16; ++i) nibbles[i] = (block->codes[i] & 15) | block->codes[16 + i] << 4;
  for (int i = 0; kFifthBit && i < 32; ++i) data[2 + i / 8] |= block->codes[i] >> 4 << (i % 8);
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
    for (int i = 0; i < 32; ++i) data[16 + b / 2 * 32 + i] |= blocks[b].codes[i] << (b % 2 * 4);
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

void pack_q6_k(const Block* blocks, uint8_t* data) {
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
void unpack_iq4_xs(Data data, Block* blocks) {
  for (int b = 0; b < 8; ++b) {
    const int low = data[4 + b / 2] >> (b % 2 * 4) & 15, high = load<uint16_t>(data + 2) >> (2 * b) & 3;
    set_scales(blocks[b], load<uint16_t>(data), 0, (low | high << 4) - 32);
    set_nibbles(blocks[b], data + 8 + 16 * b);
  }
}

// scale 2, grid indexes 64, their ninth bits 8, signs 32, 4-bit sub-scales 4
void unpack_iq3_s(Data data, Block* blocks) {
  for (int b = 0; b < 8; ++b) {
    set_scales(blocks[b], load<uint16_t>(data), 0, 2 * (data[106 + b / 2] >> (b % 2 * 4) & 15) + 1);
    const auto signs = load<uint32_t>(data + 74 + 4 * b);
    for (int i = 0; i < 32; ++i) {
      const int point = kIq3sGrid[data[2 + 8 * b + i / 4] | (data[66 + b] >> (i / 4) & 1) << 8];
      const int magnitude = 2 * (point >> (i % 4 * 3) & 7) + 1;
      blocks[b].codes[i] = signs >> i & 1 ? 16 - magnitude : 16 + magnitude;
    }
  }
}

// Twice the values of a float with two bits of exponent and one of fraction.
constexpr Codebook kFp4Codebook = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// exponent 1, nibbles 16
void unpack_mxfp4(Data data, Block* block) {
  set_scales(*block, data[0] < 2 ? 0x20 << data[0] : (data[0] - 1) << 7);  // 2^(exponent - 128)
  set_nibbles(*block, data + 1);
}

// The bits of an f16 with another bias. There is no infinity.
float e4m3_to_float(uint8_t bits) {
  return (bits & 0x7f) == 0x7f ? NAN : 256 * f16_to_float((bits & 0x80) << 8 | (bits & 0x7f) << 7);
}

template <class Stored, auto kWiden>
void to_floats(Data data, std::span<float> weights) {
  for (size_t i = 0; i < weights.size(); ++i) weights[i] = kWiden(load<Stored>(data + i * sizeof(Stored)));
}

template <auto kNarrow, auto kWiden>
bool from_floats(std::span<const float> weights, uint8_t* data) {
  int overflows = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    const auto stored = kNarrow(weights[i]);
    overflows += int(std::abs(kWiden(stored)) == INFINITY) - int(std::abs(weights[i]) == INFINITY);
    std::memcpy(data + i * sizeof stored, &stored, sizeof stored);
  }
  return overflows == 0;
}

float same(float value) { return value; }

using enum Format;

// clang-format off
constexpr auto kFormats = std::to_array<FormatInfo>({
    {.format = kF32, .name = "F32", .gguf_type = 0, .gguf_file_type = 0,
     .file_block_weights = 1, .file_block_bytes = 4, .bits = 32,
     .to_floats = to_floats<float, same>, .from_floats = from_floats<same, same>},
    {.format = kF16, .name = "F16", .gguf_type = 1, .gguf_file_type = 1,
     .file_block_weights = 1, .file_block_bytes = 2, .bits = 16,
     .to_floats = to_floats<uint16_t, f16_to_float>, .from_floats = from_floats<float_to_f16, f16_to_float>},
    {.format = kBF16, .name = "BF16", .gguf_type = 30, .gguf_file_type = 32,
     .file_block_weights = 1, .file_block_bytes = 2, .bits = 16,
     .to_floats = to_floats<uint16_t, bf16_to_float>, .from_floats = from_floats<float_to_bf16, bf16_to_float>},
    //                  GGUF's    a block's
    //                 type file weights bytes bits zero codebook    offset two-level group
    {kQ8_0,   "Q8_0",    8,  7,    32,   34,   8, 128, nullptr,       false, false, 32,
     unpack_q8_0, pack_q8_0, quantise_q8_0},
    {kQ4_0,   "Q4_0",    2,  2,    32,   18,   4,   8, nullptr,       false, false, 32,
     unpack_nibbles<false, false>, pack_nibbles<false>, quantise_q4_0},
    {kQ4_1,   "Q4_1",    3,  3,    32,   20,   4,   0, nullptr,       true,  false, 32,
     unpack_nibbles<true, false>},
    {kQ5_0,   "Q5_0",    6,  8,    32,   22,   5,  16, nullptr,       false, false, 32,
     unpack_nibbles<false, true>, pack_nibbles<true>, quantise_q5_0},
    {kQ5_1,   "Q5_1",    7,  9,    32,   24,   5,   0, nullptr,       true,  false, 32,
     unpack_nibbles<true, true>},
    {kQ2_K,   "Q2_K",   10, 10,   256,   84,   2,   0, nullptr,       true,  true,  16, unpack_q2_k},
    {kQ3_K,   "Q3_K",   11, 12,   256,  110,   3,   4, nullptr,       false, true,  16, unpack_q3_k},
    {kQ4_K,   "Q4_K",   12, 15,   256,  144,   4,   0, nullptr,       true,  true,  32,
     unpack_q4_k<false>, pack_q4_k, quantise_q4_k},
    {kQ5_K,   "Q5_K",   13, 17,   256,  176,   5,   0, nullptr,       true,  true,  32, unpack_q4_k<true>},
    {kQ6_K,   "Q6_K",   14, 18,   256,  210,   6,  32, nullptr,       false, true,  16,
     unpack_q6_k, pack_q6_k, quantise_q6_k},
    {kIQ4_NL, "IQ4_NL", 20, 25,    32,   18,   4,   0, &kIq4Codebook, false, false, 32,
     unpack_nibbles<false, false>},
    {kIQ4_XS, "IQ4_XS", 23, 30,   256,  136,   4,   0, &kIq4Codebook, false, true,  32, unpack_iq4_xs},
    {.format = kIQ3_S, .name = "IQ3_S", .gguf_type = 21, .gguf_file_type = 26,
     .file_block_weights = 256, .file_block_bytes = 110, .bits = 5, .zero = 16, .two_level = true, .group = 32,
     .unpack = unpack_iq3_s, .widened = kQ6_K},
    {.format = kMXFP4, .name = "MXFP4", .gguf_type = 39, .gguf_file_type = 38,
     .file_block_weights = 32, .file_block_bytes = 17, .bits = 4, .codebook = &kFp4Codebook, .group = 32,
     .unpack = unpack_mxfp4, .bfloat_scale = true, .widened = kQ5_0},
    {.format = kF8_E4M3, .name = "F8_E4M3", .gguf_type = 43, .gguf_file_type = 42,
     .file_block_weights = 1, .file_block_bytes = 1, .bits = 8,
     .to_floats = to_floats<uint8_t, e4m3_to_float>, .widened = kF16},
});
// clang-format on
static_assert(std::ranges::all_of(kFormats,
                                  [](const FormatInfo& row) { return &row == &kFormats[int(row.format)]; }));

int level(const FormatInfo& format, uint8_t code) {
  return format.codebook ? (*format.codebook)[code] : code - format.zero;
}

bool all_below(std::span<const float> weights, float limit) {
  size_t below = 0;
  for (const float weight : weights) below += std::abs(weight) < limit;
  return below == weights.size();
}

void expand(const FormatInfo& format, const Block& block, float* weights) {
  std::array<float, kBlockWeights> levels;
  for (int i = 0; i < kBlockWeights; ++i) levels[i] = float(level(format, block.codes[i]));
  for (int half = 0; half < 2; ++half) {
    const float scale = (format.bfloat_scale ? bf16_to_float(block.scale) : f16_to_float(block.scale)) *
                        float(block.sub_scale[half]);
    // Adding -0 changes nothing, not even a zero's sign.
    const float offset = format.offset ? f16_to_float(block.offset) * float(block.sub_offset[half]) : -0.0F;
    for (int i = 16 * half; i < 16 * half + 16; ++i) weights[i] = scale * levels[i] + offset;
  }
}

}  // namespace

std::span<const FormatInfo> formats() { return kFormats; }
const FormatInfo& info(Format format) { return kFormats[int(format)]; }

int64_t stored_bytes(Format format, int64_t weights) {
  return weights / info(format).file_block_weights * info(format).file_block_bytes;
}

void unpack(Format format, const std::byte* data, std::span<Block> blocks) {
  const FormatInfo& layout = info(format);
  const size_t step = layout.file_block_weights / kBlockWeights;
  for (size_t b = 0; b < blocks.size(); b += step, data += layout.file_block_bytes)
    layout.unpack(reinterpret_cast<Data>(data), &blocks[b]);
}

void dequantise(Format format, const std::byte* data, std::span<float> weights) {
  const FormatInfo& layout = info(format);
  const auto* bytes = reinterpret_cast<Data>(data);
  if (layout.to_floats) return layout.to_floats(bytes, weights);
  std::array<Block, 8> blocks;
  for (size_t done = 0; done < weights.size(); bytes += layout.file_block_bytes) {
    layout.unpack(bytes, blocks.data());
    for (int b = 0; b < layout.file_block_weights / kBlockWeights; ++b, done += kBlockWeights)
      expand(layout, blocks[b], &weights[done]);
  }
}

bool quantise(Format format, std::span<const float> weights, std::byte* data) {
  const FormatInfo& layout = info(format);
  auto* bytes = reinterpret_cast<uint8_t*>(data);
  if (layout.from_floats) return layout.from_floats(weights, bytes);
  if (!layout.quantise) fail(ErrorKind::kUnsupported, "{} can be read but not written", layout.name);
  std::fill_n(bytes, stored_bytes(format, std::ssize(weights)), 0);
  std::array<Block, 8> blocks;
  for (size_t i = 0; i < weights.size(); i += layout.file_block_weights, bytes += layout.file_block_bytes) {
    layout.quantise(&weights[i], blocks.data());
    layout.pack(blocks.data(), bytes);
  }
  // Scales are f16, and none is far above its weights. Past 1e9 the search for them overflows too.
  if (all_below(weights, 1e4F)) return true;
  std::vector<float> read_back(weights.size());
  dequantise(format, data, read_back);
  return all_below(weights, 1e9F) && all_below(read_back, INFINITY);
}

bool widen(Format format, const std::byte* data, int64_t weights, std::byte* to) {
  const FormatInfo &narrow = info(format), &wide = info(*narrow.widened);
  if (narrow.to_floats) {
    std::vector<float> floats(weights);
    dequantise(format, data, floats);
    return quantise(wide.format, floats, to);
  }
  std::vector<Block> blocks(weights / kBlockWeights);
  unpack(format, data, blocks);
  for (Block& block : blocks) {
    for (uint8_t& code : block.codes) code = level(narrow, code) + wide.zero;
    if (!narrow.bfloat_scale) continue;
    const bool zeros = std::ranges::count(block.codes, wide.zero) == kBlockWeights;
    const float scale = zeros ? 0 : bf16_to_float(block.scale);
    if (f16_to_float(block.scale = float_to_f16(scale)) != scale) return false;
  }
  std::fill_n(to, stored_bytes(wide.format, weights), std::byte{});
  for (size_t b = 0; b < blocks.size();
       b += wide.file_block_weights / kBlockWeights, to += wide.file_block_bytes)
    wide.pack(&blocks[b], reinterpret_cast<uint8_t*>(to));
  return true;
}

}  // namespace plancha

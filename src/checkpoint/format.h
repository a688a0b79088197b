#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

// How weights are stored in files, and the one form that every quantised format unpacks to.
namespace plancha {

// clang-format off
enum class Format {
  kF32, kF16, kBF16,
  kQ8_0, kQ4_0, kQ4_1, kQ5_0, kQ5_1,
  kQ2_K, kQ3_K, kQ4_K, kQ5_K, kQ6_K,
  kIQ4_NL, kIQ4_XS,
  kIQ3_S, kIQ3_XXS, kIQ2_S, kIQ2_XS, kIQ2_XXS, kIQ1_S, kIQ1_M,
  kTQ1_0, kTQ2_0, kQ2_0, kQ1_0,
  kMXFP4, kFP4, kINT4, kFP8,
  kNVFP4, kF8_E4M3,
  kU8, kI8, kI32, kI64,  // parts of a quantised safetensors weight, which no model sees
};
// clang-format on
/// Back ends have kernels for the first kFormatCount. The common ones have f16 scales, and no grid.
constexpr int kCommonFormatCount = int(Format::kIQ4_XS) + 1, kFormatCount = int(Format::kFP8) + 1;
constexpr int kNotInGguf = -1;

constexpr bool is_integer(Format format) { return format >= Format::kU8; }

constexpr int kBlockWeights = 32;

/// 32 consecutive weights of a row, without loss. With h = i / 16,
/// weight[i] = scale * sub_scale[h] * level(codes[i]) + offset * sub_offset[h], unless its Scaling differs.
struct Block {
  std::array<uint8_t, kBlockWeights> codes;  // below 2^bits
  uint16_t scale, offset;                    // f16
  std::array<int8_t, 2> sub_scale;
  std::array<uint8_t, 2> sub_offset;
  float float_scale;
};

enum class Scaling {
  kHalf,
  kZeroPoint,  // the offset is in steps of the scale
  kPower,      // the scale is a byte, and stands for 2^(scale - 128)
  kFloat,      // float_scale replaces it
  kFloat8,     // the same, and the sub-scales are E4M3 floats
};

/// The level of each code. Two are here because kernels compile them in. IQ4's is the only one under f16
/// scales, and the only one with levels past 63.
using Codebook = std::array<int8_t, 16>;
inline constexpr Codebook kIq4Codebook = {-127, -104, -83, -65, -49, -35, -22, -10,
                                          1,    13,   25,  38,  53,  69,  89,  113};
/// Twice the values of a float with two bits of exponent and one of fraction.
inline constexpr Codebook kFp4Codebook = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

struct Record;

/// All that is known of a format: a row of the table in format.cpp.
struct FormatInfo {
  Format format;
  std::string_view name;          // in GGUF, and in safetensors if it is a float format
  int gguf_type, gguf_file_type;  // of a tensor, and of a file that is mostly such tensors
  int file_block_weights, file_block_bytes;
  int bits;  // of a code, or of a float
  // These describe a quantised format's Blocks.
  int zero;                  // level(code) = code - zero, with a 1-bit code doubled; or else:
  const Codebook* codebook;  // level(code) = (*codebook)[code]
  bool offset;               // false: Block::offset is 0
  bool two_level;  // true: eight Blocks share scale and offset. False: sub_scale and sub_offset are 1
  int group;       // weights that share a sub_scale: 16, or 32 if a Block's two are equal
  // Each takes one file block. A format that is only read has just the first.
  void (*unpack)(const uint8_t* data, Block* blocks);
  void (*pack)(const Block* blocks, uint8_t* data);  // into zeroed bytes
  void (*quantise)(const float* weights, Block* blocks);
  // A float format has these instead.
  void (*to_floats)(const uint8_t* data, std::span<float> weights);
  bool (*from_floats)(std::span<const float> weights, uint8_t* data);  // false if one overflows
  // The formats after the common ones may need these.
  Scaling scaling;
  int scale_blocks = 1;           // Blocks that share a scale, if it has one level: 1, 2 or 4
  bool float8_codes;              // level(code) is that E4M3 float, whose NaN reads as 480
  std::optional<Format> widened;  // what stands in for it, if GGUF or the kernels lack it
  // A grid format has these too: see grid.h.
  std::span<const uint32_t> points;
  void (*read_records)(const uint8_t* data, Record* records, bool paired);

  bool quantised() const { return bits <= 8; }
  bool has_integer_levels() const { return quantised() && !float8_codes; }
  constexpr bool has_float_scale() const { return scaling >= Scaling::kFloat; }
  constexpr int scale_bytes() const { return has_float_scale() ? 4 : scaling == Scaling::kPower ? 1 : 2; }
};

std::span<const FormatInfo> formats();
const FormatInfo& info(Format format);

/// `weights` is a multiple of file_block_weights.
int64_t stored_bytes(Format format, int64_t weights);

/// Quantised formats only. `blocks` covers whole file blocks; `data` need not be aligned.
void unpack(Format format, const std::byte* data, std::span<Block> blocks);

/// Its inverse, for a format that has one.
void pack(Format format, std::span<const Block> blocks, std::byte* data);

/// Any format. `weights` covers whole file blocks; `data` need not be aligned.
void dequantise(Format format, const std::byte* data, std::span<float> weights);

/// The reverse, for a format that can be written. False if a weight is too large for the format, or is not
/// finite and the format is quantised.
[[nodiscard]] bool quantise(Format format, std::span<const float> weights, std::byte* data);

/// Writes `weights` weights of INT4 as Q5_0, which holds them without loss.
void widen_int4(const std::byte* data, int64_t weights, std::byte* to);

}  // namespace plancha

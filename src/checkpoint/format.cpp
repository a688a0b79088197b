#include "checkpoint/format.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/error.h"
#include "checkpoint/grid_blocks.h"
#include "checkpoint/quantise.h"

namespace plancha {
namespace {

using namespace blocks;

// The bits of an f16 with another bias. There is no infinity.
float finite_e4m3(uint8_t bits) { return 256 * f16_to_float((bits & 0x80) << 8 | (bits & 0x7f) << 7); }
float e4m3_to_float(uint8_t bits) { return (bits & 0x7f) == 0x7f ? NAN : finite_e4m3(bits); }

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

template <class Stored = float>
float same(Stored value) {
  return float(value);
}

template <class Stored>
constexpr FormatInfo integer(Format format, std::string_view name) {
  return {.format = format,
          .name = name,
          .gguf_type = kNotInGguf,
          .file_block_weights = 1,
          .file_block_bytes = sizeof(Stored),
          .bits = 8 * sizeof(Stored),
          .to_floats = to_floats<Stored, same<Stored>>};
}

using enum Format;
using enum Scaling;

// Without a codebook, the digits stand for -1, 0 and 1.
template <Format kFormat, auto kRead, const auto& kTable>
constexpr FormatInfo grid(std::string_view name, int gguf_type, int gguf_file_type, int bytes, int bits,
                          const Codebook* codebook) {
  using Reader = GridReader<kFormat, kRead, kTable>;
  return {.format = kFormat,
          .name = name,
          .gguf_type = gguf_type,
          .gguf_file_type = gguf_file_type,
          .file_block_weights = 256,
          .file_block_bytes = bytes,
          .bits = bits,
          .zero = Reader::kGrid.sign_bits == 0 ? 1 : 0,
          .codebook = codebook,
          .two_level = true,
          .group = kBlockWeights / Reader::kGrid.sub_scales,
          .unpack = Reader::unpack,
          .scaling = kFloat,
          .points = kTable,
          .read_records = Reader::read};
}

// clang-format off
constexpr auto kFormats = std::to_array<FormatInfo>({
    {.format = kF32, .name = "F32", .gguf_type = 0, .gguf_file_type = 0,
     .file_block_weights = 1, .file_block_bytes = 4, .bits = 32,
     .to_floats = to_floats<float, same<>>, .from_floats = from_floats<same<>, same<>>},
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
    {kQ2_K,   "Q2_K",   10, 10,   256,   84,   2,   0, nullptr,       true,  true,  16,
     unpack_q2_k, pack_q2_k},
    {kQ3_K,   "Q3_K",   11, 12,   256,  110,   3,   4, nullptr,       false, true,  16, unpack_q3_k},
    {kQ4_K,   "Q4_K",   12, 15,   256,  144,   4,   0, nullptr,       true,  true,  32,
     unpack_q4_k<false>, pack_q4_k<false>, quantise_q4_k},
    {kQ5_K,   "Q5_K",   13, 17,   256,  176,   5,   0, nullptr,       true,  true,  32,
     unpack_q4_k<true>, pack_q4_k<true>},
    {kQ6_K,   "Q6_K",   14, 18,   256,  210,   6,  32, nullptr,       false, true,  16,
     unpack_q6_k, pack_q6_k, quantise_q6_k},
    {kIQ4_NL, "IQ4_NL", 20, 25,    32,   18,   4,   0, &kIq4Codebook, false, false, 32,
     unpack_nibbles<false, false>},
    {kIQ4_XS, "IQ4_XS", 23, 30,   256,  136,   4,   0, &kIq4Codebook, false, true,  32, unpack_iq4_xs},
    //                                                                   GGUF's  a block's
    //                                                                  type file bytes bits codebook
    grid<kIQ3_S,   read_iq3_s,   kPoints<4, kIq3SPoints>>  ("IQ3_S",   21, 26,  110,  4, &kIq3SCodebook),
    grid<kIQ3_XXS, read_iq3_xxs, kPoints<4, kIq3XxsPoints>>("IQ3_XXS", 18, 23,   98,  4, &kIq3XxsCodebook),
    grid<kIQ2_S,   read_iq2_s,   kPoints<8, kIq2SPoints>>  ("IQ2_S",   22, 28,   82,  3, &kIq2Codebook),
    grid<kIQ2_XS,  read_iq2_xs,  kPoints<8, kIq2XsPoints>> ("IQ2_XS",  17, 20,   74,  3, &kIq2Codebook),
    grid<kIQ2_XXS, read_iq2_xxs, kPoints<8, kIq2XxsPoints>>("IQ2_XXS", 16, 19,   66,  3, &kIq2Codebook),
    grid<kIQ1_S,   read_iq1_s,   kPoints<8, kIq1SPoints>>  ("IQ1_S",   19, 24,   50,  3, &kIq1Codebook),
    grid<kIQ1_M,   read_iq1_m,   kPoints<8, kIq1SPoints>>  ("IQ1_M",   29, 31,   56,  3, &kIq1Codebook),
    grid<kTQ1_0,   read_tq1_0,   kTernaryPoints>           ("TQ1_0",   34, 36,   54,  2, nullptr),
    {.format = kTQ2_0, .name = "TQ2_0", .gguf_type = 35, .gguf_file_type = 37,
     .file_block_weights = 256, .file_block_bytes = 66, .bits = 2, .zero = 1, .group = 32,
     .unpack = unpack_tq2_0, .scale_blocks = 4},
    {.format = kQ2_0, .name = "Q2_0", .gguf_type = 42, .gguf_file_type = 41,
     .file_block_weights = 64, .file_block_bytes = 18, .bits = 2, .zero = 1, .group = 32,
     .unpack = unpack_q2_0, .scale_blocks = 2},
    {.format = kQ1_0, .name = "Q1_0", .gguf_type = 41, .gguf_file_type = 40,
     .file_block_weights = 128, .file_block_bytes = 18, .bits = 1, .zero = 1, .group = 32,
     .unpack = unpack_q1_0, .scale_blocks = 4},
    {.format = kMXFP4, .name = "MXFP4", .gguf_type = 39, .gguf_file_type = 38,
     .file_block_weights = 32, .file_block_bytes = 17, .bits = 4, .codebook = &kFp4Codebook, .group = 32,
     .unpack = unpack_mxfp4, .pack = pack_mxfp4, .scaling = kPower},
    {.format = kFP4, .name = "FP4", .gguf_type = kNotInGguf,
     .file_block_weights = 256, .file_block_bytes = 148, .bits = 4, .codebook = &kFp4Codebook, .two_level = true,
     .group = 16, .unpack = unpack_fp4, .pack = pack_fp4, .scaling = kFloat8, .widened = kF16},
    {.format = kINT4, .name = "INT4", .gguf_type = kNotInGguf,
     .file_block_weights = 128, .file_block_bytes = 67, .bits = 4, .offset = true, .group = 32,
     .unpack = unpack_int4, .pack = pack_int4, .scaling = kZeroPoint, .scale_blocks = 4, .widened = kQ5_0},
    {.format = kFP8, .name = "FP8", .gguf_type = kNotInGguf,
     .file_block_weights = 128, .file_block_bytes = 132, .bits = 8, .group = 32, .unpack = unpack_fp8,
     .pack = pack_fp8, .scaling = kFloat, .scale_blocks = 4, .float8_codes = true, .widened = kF16},
    {.format = kNVFP4, .name = "NVFP4", .gguf_type = 40, .gguf_file_type = 39,
     .file_block_weights = 64, .file_block_bytes = 36, .bits = 4, .codebook = &kFp4Codebook, .group = 16,
     .unpack = unpack_nvfp4, .scaling = kFloat8, .widened = kF16},
    {.format = kF8_E4M3, .name = "F8_E4M3", .gguf_type = 43, .gguf_file_type = 42,
     .file_block_weights = 1, .file_block_bytes = 1, .bits = 8,
     .to_floats = to_floats<uint8_t, e4m3_to_float>, .widened = kF16},
    integer<uint8_t>(kU8, "U8"), integer<int8_t>(kI8, "I8"), integer<int32_t>(kI32, "I32"), integer<int64_t>(kI64, "I64"),
});
// clang-format on
static_assert(std::ranges::all_of(kFormats,
                                  [](const FormatInfo& row) { return &row == &kFormats[int(row.format)]; }));

int level(const FormatInfo& format, uint8_t code) {
  return format.codebook ? (*format.codebook)[code] : (format.bits == 1 ? 2 * code : code) - format.zero;
}

float scale_of(const FormatInfo& format, const Block& block) {
  if (format.scaling == kPower) return std::ldexp(1.0F, block.scale - 128);
  return format.has_float_scale() ? block.float_scale : f16_to_float(block.scale);
}

bool all_below(std::span<const float> weights, float limit) {
  size_t below = 0;
  for (const float weight : weights) below += std::abs(weight) < limit;
  return below == weights.size();
}

void expand(const FormatInfo& format, const Block& block, float* weights) {
  std::array<float, kBlockWeights> levels;
  if (format.float8_codes)
    std::ranges::transform(block.codes, levels.begin(), finite_e4m3);
  else
    for (int i = 0; i < kBlockWeights; ++i) levels[i] = float(level(format, block.codes[i]));
  for (int half = 0; half < 2; ++half) {
    const int8_t sub_scale = block.sub_scale[half];
    const float scale =
        scale_of(format, block) * (format.scaling == kFloat8 ? finite_e4m3(sub_scale) : float(sub_scale));
    const auto unit = [&] { return format.scaling == kZeroPoint ? scale : float(block.sub_offset[half]); };
    // Adding -0 changes nothing, not even a zero's sign.
    const float offset = format.offset ? f16_to_float(block.offset) * unit() : -0.0F;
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

void pack(Format format, std::span<const Block> blocks, std::byte* data) {
  const FormatInfo& layout = info(format);
  std::fill_n(data, stored_bytes(format, std::ssize(blocks) * kBlockWeights), std::byte{});
  const size_t step = layout.file_block_weights / kBlockWeights;
  for (size_t b = 0; b < blocks.size(); b += step, data += layout.file_block_bytes)
    layout.pack(&blocks[b], reinterpret_cast<uint8_t*>(data));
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

void read_records(Format format, const std::byte* data, std::span<Record> records, bool paired) {
  const FormatInfo& layout = info(format);
  for (size_t b = 0; b < records.size(); b += 8, data += layout.file_block_bytes)
    layout.read_records(reinterpret_cast<Data>(data), &records[b], paired);
}

void widen_int4(const std::byte* data, int64_t weights, std::byte* to) {
  std::vector<Block> blocks(weights / kBlockWeights);
  unpack(kINT4, data, blocks);
  for (Block& block : blocks) {
    const int shift = info(kQ5_0).zero + int(f16_to_float(block.offset));
    for (uint8_t& code : block.codes) code += shift;
  }
  pack(kQ5_0, blocks, to);
}

}  // namespace plancha

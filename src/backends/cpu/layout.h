#pragma once

#include <cstddef>
#include <cstdint>

#include "checkpoint/grid.h"

// How the operands of a matrix product lie in memory.
namespace plancha::cpu {

/// Products run over this many inputs at a time, so that the weights in use stay in the first-level cache.
constexpr int kChunk = 256;
constexpr int kChunkBlocks = kChunk / kBlockWeights;

/// What a product multiplies: floats, or integers whose sums are then scaled.
enum class Arithmetic { kFloat, kInt16, kInt8 };

// Inputs lie as [chunk][row], each row one of these three, with zeros up to a whole block.

struct alignas(64) FloatInputs {
  float values[kChunk + 16];  // the spare line spreads rows over the cache's sets
};

/// Scaled to a length of 32767, as the weights are. By Cauchy-Schwarz no dot product leaves 32 bits, and
/// the rounding is about that of float16, with the range of float32.
struct alignas(64) Int16Inputs {
  int16_t values[kChunk];
  float scale;
};

struct alignas(64) Int8Inputs {
  int8_t values[kChunk];
  float scales[kChunkBlocks];
  float block_sums[kChunkBlocks], half_sums[2 * kChunkBlocks];  // of `values`, for the weights' offsets

  float sum(int group_weights, int group) const {
    return group_weights == 16 ? half_sums[group] : block_sums[group];
  }
};

constexpr int input_bytes(Arithmetic arithmetic) {
  return arithmetic == Arithmetic::kFloat   ? sizeof(FloatInputs)
         : arithmetic == Arithmetic::kInt16 ? sizeof(Int16Inputs)
                                            : sizeof(Int8Inputs);
}

/// Where the parts of a quantised chunk start, in bytes. Each is a list of arrays with an element an output.
/// Scales and offsets are one for every FormatInfo::scale_blocks, or a chunk each with a byte a group as
/// sub-scale and sub-offset. Codes go a block at a time, in planes of 8, 4, 2 or 1 bits: a 32-bit word of a
/// plane holds four neighbouring weights in its bytes, and the next fours in the bits above them. A grid has
/// an f16 scale, and Records for codes: their whole words, then any pair of bytes left, then any byte.
struct QuantisedParts {
  int offsets = 0, sub_scales = 0, sub_offsets = 0, codes = 0, end = 0;

  constexpr QuantisedParts(const FormatInfo& format, int strip, int blocks) {
    if (const Grid grid = grid_of(format.format)) {
      offsets = sub_scales = sub_offsets = codes = 2 * strip;
      end = codes + blocks * strip * grid.record_bytes();
      return;
    }
    const int scales = strip * (format.two_level ? 1 : blocks / format.scale_blocks);
    const int sub_bytes = format.two_level ? strip * kChunk / format.group : 0;
    offsets = scales * format.scale_bytes();
    sub_scales = offsets + (format.offset ? 2 * scales : 0);
    sub_offsets = sub_scales + (shares_sub_byte(format) ? 0 : sub_bytes);
    codes = sub_offsets + (format.offset ? sub_bytes : 0);
    end = codes + blocks * strip * 4 * format.bits;
  }

  /// The sub-scale is the low nibble and the sub-offset the high one.
  static constexpr bool shares_sub_byte(const FormatInfo& format) {
    return format.bits == 2 && format.offset;
  }
};

/// The bits of a code that go in its first plane; the rest go in a second.
constexpr int low_plane_bits(int bits) { return bits >= 8 ? 8 : bits >= 4 ? 4 : bits >= 2 ? 2 : 1; }

/// A chunk of FP8 is a float for each output, which is its scale as 16-bit integers; then one for each
/// output and kFloat8Run inputs; then [input][output] bytes.
constexpr int kFloat8Run = 128;
constexpr int float8_codes_start(int strip, int depth) { return 4 * strip * (1 + depth / kFloat8Run); }

/// A matrix in strips of outputs, two vectors wide, each strip a run of chunks. A lane is an output, so a
/// product needs no sums across lanes and reads memory in order. Outputs and inputs are padded with zeros.
/// A chunk of floats is [input][output], in the stored format; as 16-bit integers, a float scale an
/// output and then [input / 2][output][2]; if quantised, see QuantisedParts.
/// A stack of experts is `count` such matrices, each with these sizes.
struct Matrix {
  Format format = Format::kF32;
  Arithmetic arithmetic = Arithmetic::kFloat;
  int outputs = 0, inputs = 0;
  int chunk_bytes = 0;      // the last of a strip may be shorter
  int64_t strip_bytes = 0;  // from one strip to the next
  std::byte* data = nullptr;
  int count = 1;
  int64_t expert_bytes = 0;  // from one of them to the next

  Matrix expert(int index) const {
    Matrix one = *this;
    one.data += index * expert_bytes;
    one.count = 1;
    return one;
  }
};

}  // namespace plancha::cpu

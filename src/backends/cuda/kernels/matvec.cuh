#pragma once

#include <span>

#include "backends/cuda/kernels/weights.cuh"

// What the products of one row share. A block's groups of eight rows are one run of *chunks* of two tiles.
// Each warp streams an equal share of that run through a ring in shared memory, behind the staged input.
namespace plancha::cuda {

constexpr int kMostWarps = 16, kFewestSharingWarps = 10;
constexpr int kChunkItems = 64;
constexpr int kByteItem = 48;  // an item's input: 32 bytes, then both halves' scales and sums

constexpr int stage_offset(Codec codec, int plane) {
  const auto before = [&](int other) { return other < plane ? codec.eight_bytes[other] : 0; };
  return kChunkItems / 8 *
         (before(gpu::kLow) + before(gpu::kHigh) + before(gpu::kScales) + before(gpu::kSupers));
}

constexpr int stage_bytes(Codec codec) { return stage_offset(codec, gpu::kPlanes); }
// Two blocks' rings fit in a Hopper core.
constexpr int stages(Codec codec) {
  return stage_bytes(codec) <= 1280 ? 4 : stage_bytes(codec) <= 1700 ? 3 : 2;
}

// Rows of an odd number of items leave scales of one byte aligned only so far.
constexpr int scale_piece(Codec codec) { return codec.scaling == Scaling::kPower ? 8 : 16; }

// A warp's copies. A short chunk at the end of a row is copied whole, and the excess ignored.
struct Feed {
  INLINE Feed(Codec codec, const Matrix& matrix, int group, int column)
      : eighth(uint32_t(group) * matrix.row_items + column * 8), items_left(matrix.row_items - column * 8) {
    const int lane = threadIdx.x % 32, start = lane * scale_piece(codec);
    const int eight_scales = codec.eight_bytes[gpu::kScales], super = codec.eight_bytes[gpu::kSupers];
    const int scale_bytes = eight_scales * (kChunkItems / 8);
    const bool is_super = start >= scale_bytes;
    starts[2] =
        is_super ? matrix.planes[gpu::kSupers] + start - scale_bytes : matrix.planes[gpu::kScales] + start;
    scale_step = is_super ? super : eight_scales;
    UNROLLED (i, 2) starts[i] = matrix.planes[i] + 16 * lane;
    UNROLLED (i, 3) keep(starts[i]);
    keep(scale_step);
  }

  INLINE void copy(Codec codec, const Matrix& matrix, char* stage) {
    const int own = threadIdx.x % 32 * 16;
    UNROLLED (plane, 3) {
      const int start = stage_offset(codec, plane),
                bytes = stage_offset(codec, plane < 2 ? plane + 1 : 4) - start;
      const char* from =
          starts[plane] + size_t(eighth) * uint32_t(plane < 2 ? codec.eight_bytes[plane] : scale_step);
      if (plane == 2 && scale_piece(codec) == 8) {
        if (own / 2 < bytes) start_short_copy(stage + start + own / 2, from);
      } else if (bytes >= 512 || own < bytes) {
        start_copy(stage + start + own, from);
      }
      if (bytes > 512) start_copy(stage + start + own + 512, from + 512);
    }
    eighth += min(items_left, 8);
    items_left = items_left > 8 ? items_left - 8 : matrix.row_items;
  }

  /// To the same place in a matrix that lies so many bytes further on.
  INLINE void move(int64_t bytes) {
    for (const char*& start : starts) start += bytes;
  }

  uint32_t eighth;        // the next chunk's first item, over eight
  int items_left;         // in its row
  const char* starts[3];  // this lane's, in the planes of codes and in one of the planes of scales
  int scale_step;
};

INLINE int dot_bytes(bool is_signed, uint32_t weights, uint32_t x, int sum) {
  if (is_signed) return __dp4a(int(weights), int(x), sum);
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(weights), "r"(x));
  return sum;
}

// Half of an item times its input. Nibbles are multiplied where they lie, so the second half counts 16 times.
template <Format kFormat>
INLINE int half_product(Fixed<kFormat> format, const Item& item, int h, uint4 x) {
  constexpr Codec kCodec = codec_of(kFormat);
  int product = 0, negative = 0;
  UNROLLED (i, 4) {
    if constexpr (kCodec.is_float4()) {
      // A code with its sign set picks 0. The input is in the order of the nibbles.
      constexpr auto kLevels = __builtin_bit_cast(uint4, kFp4Codebook);
      const uint32_t codes = element(item.low, 2 * h + i / 2) >> i % 2 * 16;
      product = dot_bytes(true, pick_levels(kLevels.x, kLevels.y, codes), element(x, i), product);
      negative = dot_bytes(true, pick_levels(kLevels.x, kLevels.y, codes ^ 0x8888), element(x, i), negative);
    } else {
      const uint32_t weights = kCodec.is_nibble() && h == 1 ? element(item.low, i) & 0xf0f0f0f0
                                                            : item_bytes(format, item, 4 * h + i);
      product = dot_bytes(kCodec.is_signed(), weights, element(x, i), product);
    }
  }
  return product - negative;
}

template <Format kFormat>
INLINE float add_bytes(Fixed<kFormat> format, const Item& item, const char* input, float sum) {
  constexpr Codec codec = codec_of(kFormat);
  const float4 about = at(input, 2);
  float products[2];
  UNROLLED (h, 2) {
    products[h] = float(half_product(format, item, h, at<uint4>(input, h))) * element(about, 2 * h);
    if (codec.zero != 0) products[h] -= codec.zero * element(about, 2 * h + 1);
  }
  const float2 low = item_scale(format, item, 0), high = item_scale(format, item, 1);
  sum = codec.split ? sum + low.x * products[0] + high.x * products[1]
                    : sum + low.x * (products[0] + products[1]);
  if (!codec.offset) return sum;
  return codec.split ? sum + low.y * about.y + high.y * about.w : sum + low.y * (about.y + about.w);
}

template <Format kFormat>
INLINE float add_floats(Fixed<kFormat> format, const Item& item, const char* input, float sum) {
  constexpr Codec kCodec = codec_of(kFormat);
  if constexpr (kCodec.is_float8()) {
    float parts[2] = {};
    UNROLLED (i, 8)
      parts[i % 2] = dot(from_halves(float8_halves(format, item, i)), at(input, i), parts[i % 2]);
    return fmaf(parts[0] + parts[1], 256 * item_scale(format, item, 0).x, sum);
  } else {
    // Integers meet floats only in float32, which is not worth the code.
#pragma unroll(kCodec.quantised() ? 1 : 2)
    for (int i = 0; i < kCodec.item_weights() / 4; ++i)
      sum = dot(item_floats(format, item, i), at(input, i), sum);
    return sum;
  }
}

// Two neighbouring threads quantise 16 numbers.
INLINE void stage_bytes(const float4 (&x)[2], int eight, Codec codec, char* input) {
  // max() and the rounding would drop a NaN, which has to reach the logits. It is the largest as an integer.
  const int own = as<int>(peak_of(x[0], peak_of(x[1])) + 0 * sum_of(x[0] + x[1]));
  const float peak = as<float>(max(own, __shfl_xor_sync(kWarp, own, 1)));
  const float factor = peak > 1e-30F ? __fdividef(127, peak) : 0;
  uint32_t words[2];
  UNROLLED (i, 2) {
    const uint4 levels =
        as<uint4>(x[i] * factor + 12582912.0F);  // 1.5 * 2^23 leaves integers in the low bits
    words[i] =
        __byte_perm(__byte_perm(levels.x, levels.z, 0x40), __byte_perm(levels.y, levels.w, 0x40), 0x5410);
  }
  int sum = __dp4a(int(words[0]), 0x01010101, __dp4a(int(words[1]), 0x01010101, 0));
  sum += __shfl_xor_sync(kWarp, sum, 1);
  char* item = input + eight / 4 * kByteItem;
  at<uint2>(item, eight % 4) = codec.is_float4() ? uint2{__byte_perm(words[0], words[1], 0x5140),
                                                         __byte_perm(words[0], words[1], 0x7362)}
                                                 : uint2{words[0], words[1]};
  at<float>(item, 8 + eight % 4) = peak * (1.0F / 127) *
                                   (eight % 2                             ? sum
                                    : codec.is_nibble() && eight % 4 == 2 ? 0.0625F
                                                                          : 1);
}

/// Of shared memory, for the input of one item. Long ones are padded, to spread them over the banks.
constexpr int input_bytes(Codec codec, bool bytes) {
  return bytes && codec.has_integer_levels() ? kByteItem : codec.quantised() ? 144 : 32;
}

/// Writes eight numbers of an input. Two neighbouring threads call it together.
INLINE void stage_eight(Codec codec, bool bytes, const float4 (&x)[2], int eight, char* input) {
  if (bytes && codec.has_integer_levels()) return stage_bytes(x, eight, codec, input);
  UNROLLED (i, 2) at(input, 2 * eight + (codec.quantised() ? eight / 4 : 0) + i) = x[i];
}

/// A warp's share of its block's `groups`.
struct Share {
  INLINE Share(const auto& kernel, const Matrix& matrix, int groups, char* shared)
      : matrix(matrix),
        warp(__shfl_sync(kWarp, threadIdx.x / 32, 0)),  // this tells the compiler that a warp agrees on it
        chunks((matrix.row_items + 7) / 8),
        run(ceil_div(groups * chunks, kernel.warps)),
        count(min(run, groups * chunks - warp * run)),
        group(warp * run / chunks),
        column(warp * run % chunks),
        ring(shared + kernel.input_bytes + warp * kernel.ring_bytes),
        table(shared + kernel.input_bytes + kernel.warps * kernel.ring_bytes),
        sums(reinterpret_cast<float (*)[8]>(table + matrix.codec.grid.table_bytes())) {}

  // Neighbouring lanes have one item of two rows, so that they read the same input.
  static INLINE int row() { return threadIdx.x % 32 / 8 * 2 + threadIdx.x % 2; }
  static INLINE int across() { return threadIdx.x / 2 % 4; }

  INLINE void fill_ring(Codec codec, auto& feed) {
#pragma unroll 1
    for (int stage = 0; stage < stages(codec); ++stage) {
      if (stage < count) feed.copy(codec, matrix, ring + stage * stage_bytes(codec));
      end_copy_group();
    }
    stage_table(matrix, table);
    UNROLLED (j, 2)
      keep(last_indices[j] = item_index(matrix.row_items - (chunks - 1) * 8, row(), j * 4 + across()));
  }

  /// `input_of` gives the staged input of one of the block's groups.
  template <bool kBytes>
  INLINE void multiply(auto& feed, const auto& input_of) {
    const auto stream = [&](auto format) {
      constexpr Codec codec = codec_of(format.value);
      const char* input = input_of(group);
      float sum = 0;
#pragma unroll 1
      for (int i = 0, stage = 0; i < count; ++i) {
        char* own = ring + stage * stage_bytes(codec);
        const char* planes[] = {own, own + stage_offset(codec, 1), own + stage_offset(codec, 2),
                                own + stage_offset(codec, 3)};
        const bool ends_row = column == chunks - 1;
        await_copies(stages(codec) - 1);
        __syncwarp();
        Item items[2];
        UNROLLED (j, 2)
          items[j] = load_item(format, planes, ends_row ? last_indices[j] : j * 32 + row() * 4 + across(),
                               row(), reinterpret_cast<const uint32_t*>(table));
        UNROLLED (j, 2) {
          const char* x = input + (column * 8 + j * 4 + across()) * input_bytes(codec, kBytes);
          if constexpr (kBytes && codec.has_integer_levels())
            sum = add_bytes(format, items[j], x, sum);
          else
            sum = add_floats(format, items[j], x, sum);
        }
        __syncwarp();
        if (i + stages(codec) < count) feed.copy(codec, matrix, own);
        end_copy_group();

        stage = stage + 1 == stages(codec) ? 0 : stage + 1;
        ++column;
        if (ends_row || i + 1 == count) {
          sum += __shfl_xor_sync(kWarp, sum, 2);
          sum += __shfl_xor_sync(kWarp, sum, 4);
          if (across() == 0) sums[warp + group][row()] = sum;
          sum = 0, column = 0, input = input_of(++group);
        }
      }
    };
    with_format<false, int(kBytes ? Format::kF16 : Format::kF32)>(matrix.format, stream);
  }

  /// Of one of the block's rows, once every warp has multiplied.
  INLINE float row_sum(int local_row) const {
    const float per_run = __fdividef(1, run);
    const int own = local_row / 8, last = int((own * chunks + chunks - 0.5F) * per_run);
    float sum = 0;
    for (int i = int((own * chunks + 0.5F) * per_run); i <= last; ++i) sum += sums[i + own][local_row % 8];
    return sum;
  }

  const Matrix& matrix;
  const int warp, chunks, run, count;  // chunks in a row, in a whole share and in this one
  int group, column;                   // of the next chunk
  char *ring, *table;
  float (*sums)[8];  // a warp's for a group are at warp + group: both only rise along the run, so no two meet
  int last_indices[2];  // in a row's last chunk
};

/// Sets the warps and the shared memory of a kernel whose input_bytes are known. False if they do not fit.
bool fit_rings(const Card& card, std::span<const Matrix> matrices, int block_groups, auto& kernel) {
  int all_chunks = 0;
  for (const Matrix& matrix : matrices)
    all_chunks = std::max(all_chunks, block_groups * ceil_div(matrix.row_items, 8));
  for (kernel.warps = std::clamp(all_chunks, 4, kMostWarps); kernel.warps >= 4; --kernel.warps) {
    kernel.ring_bytes = 0;
    for (const Matrix& matrix : matrices) {
      const Codec codec = matrix.codec;
      const int used = std::min(stages(codec), ceil_div(all_chunks, kernel.warps));
      kernel.ring_bytes = std::max(kernel.ring_bytes, used * stage_bytes(codec));
    }
    kernel.shared_bytes = kernel.input_bytes + kernel.warps * (kernel.ring_bytes + 32) + block_groups * 32 +
                          table_bytes(matrices);
    // A few warps are worth giving up, to leave the next kernel its half of the core.
    const bool shares =
        card.overlaps &&
        kernel.shared_bytes - (kernel.warps - kFewestSharingWarps) * kernel.ring_bytes <= in_halves(card, 0);
    if (kernel.shared_bytes <= (shares ? in_halves(card, 0) : card.shared_bytes)) return true;
  }
  return false;
}

}  // namespace plancha::cuda

// The one decoder of quantised chunks, and its three uses: straight into a product with one row, into plain
// bytes that stay in the first-level cache for the tiles, and into floats.
namespace plancha::cpu::HWY_NAMESPACE {

enum Traits { kOffset = 1, kTwoLevel = 2, kLookUp = 4, kTwoShare = 8, kFourShare = 16 };

/// The bits of the unsigned numbers that a product multiplies.
constexpr int value_bits(int bits, bool looks_up, Scaling scaling) {
  return !looks_up ? std::max(bits, 2) : scaling == Scaling::kHalf ? 8 : 7;
}

/// A codebook's levels, made positive.
HWY_INLINE Bytes biased_levels(const FormatInfo& format, int bias) {
  return hn::LoadDup128(kB, as<uint8_t>(format.codebook->data())) + hn::Set(kB, bias);
}

/// Bit `from` of each word goes to bit `to`.
HWY_INLINE Ints moved(Ints words, int from, int to) {
  return from == to  ? words
         : from < to ? hn::ShiftLeftSame(words, to - from)
                     : hn::ShiftRightSame(words, from - to);
}

/// Reads codes. A block is 16 vectors of them, the two halves of the strip in turn.
template <int kCodeBits, int kGroupWeights, int kCodeTraits = 0, Scaling kScaling = Scaling::kHalf>
struct Codes {
  static constexpr int kBits = kCodeBits, kGroup = kGroupWeights, kTraits = kCodeTraits;
  static constexpr FormatInfo kFormat = {.bits = kBits,
                                         .offset = (kTraits & kOffset) != 0,
                                         .two_level = (kTraits & kTwoLevel) != 0,
                                         .group = kGroup,
                                         .scaling = kScaling,
                                         .scale_blocks = std::max(kTraits / kTwoShare * 2, 1)};
  static constexpr bool kLooksUp = (kTraits & kLookUp) != 0;
  static constexpr int kBlockBytes = kBits * 4 * kStrip, kValueBits = value_bits(kBits, kLooksUp, kScaling);
  static constexpr int kLevelBias = 1 << (kValueBits - 1);

  Bytes levels;

  static HWY_INLINE bool fits(const FormatInfo& format) {
    const int traits = format.offset * kOffset | format.two_level * kTwoLevel |
                       (format.codebook ? kLookUp : 0) | format.scale_blocks / 2 * kTwoShare;
    return format.bits == kBits && format.group == kGroup && traits == kTraits && format.scaling == kScaling;
  }

  static HWY_INLINE Codes of(const FormatInfo& format) {
    return {kLooksUp ? biased_levels(format, kLevelBias) : hn::Zero(kB)};
  }

  HWY_INLINE Ints get(const uint8_t* block, int vector) const {
    constexpr int kLow = low_plane_bits(kBits);
    block += vector % 2 * 4 * kLanes;
    Ints codes = field<kLow>(block, vector / 2, kBits == 1);
    if constexpr (kBits > kLow) codes |= field<kBits - kLow>(block + kLow * 4 * kStrip, vector / 2, kLow);
    if constexpr (!kLooksUp) return codes;
    return hn::TableLookupBytes(levels, codes);
  }

  /// Field `index` of a plane's bytes, which hold fields of kWidth bits, moved to bit `place`.
  template <int kWidth>
  static HWY_INLINE Ints field(const uint8_t* plane, int index, int place) {
    constexpr int kFields = 8 / kWidth;
    const Ints words =
        moved(load_words(plane + index / kFields * 4 * kStrip), index % kFields * kWidth, place);
    return words & hn::BitCast(kI, hn::Set(kB, ((1 << kWidth) - 1) << place));
  }
};

/// The four digits in base 3 of numbers below 81, a byte each.
HWY_INLINE Ints ternary_digits(Ints numbers) {
  constexpr hn::ScalableTag<uint16_t> kPairs;
  alignas(16) static constexpr uint8_t kDigits[2][16] = {{0, 1, 2, 0, 1, 2, 0, 1, 2},
                                                         {0, 0, 0, 1, 1, 1, 2, 2, 2}};
  const auto whole = hn::BitCast(kPairs, numbers), high = hn::MulHigh(whole, hn::Set(kPairs, 65536 / 9 + 1));
  const Ints pairs =
      hn::BitCast(kI, whole - high * hn::Set(kPairs, 9)) | hn::ShiftLeft<16>(hn::BitCast(kI, high));
  return hn::TableLookupBytes(hn::LoadDup128(kB, kDigits[0]), pairs) |
         hn::ShiftLeft<8>(hn::TableLookupBytes(hn::LoadDup128(kB, kDigits[1]), pairs));
}

/// As Codes, for a grid, whose vectors must be read in order.
template <Format kStored>
struct Points {
  static constexpr Grid kGrid = grid_of(kStored);
  static constexpr int kGroup = kBlockWeights / kGrid.sub_scales;
  static constexpr FormatInfo kFormat = {.format = kStored, .two_level = true};
  static constexpr bool kLooksUp = kGrid.sign_bits != 0;
  static constexpr int kBlockBytes = kGrid.record_bytes() * kStrip;
  static constexpr int kValueBits = value_bits(2, kLooksUp, Scaling::kFloat);
  static constexpr int kLevelBias = 1 << (kValueBits - 1);

  Bytes levels;
  Ints signs[2], points[2];
  const int32_t* table;

  static HWY_INLINE bool fits(const FormatInfo& format) { return format.format == kStored; }

  static HWY_INLINE Points of(const FormatInfo& format) {
    const Ints none = hn::Zero(kI);
    return {kLooksUp ? biased_levels(format, kLevelBias) : hn::Zero(kB),
            {none, none},
            {none, none},
            as<int32_t>(format.points.data())};
  }

  HWY_INLINE Ints get(const uint8_t* block, int vector) {
    constexpr int kWords = kGrid.point_weights / 4;
    const int half = vector % 2, word = vector / 2;
    if (kLooksUp && word == 0) signs[half] = signs_of(block, half);
    if (word % kWords == 0) {
      const Ints indexes = field(block, half, word / kWords * kGrid.index_bits, kGrid.index_bits);
      if constexpr (!kLooksUp) return ternary_digits(indexes);
      points[half] = hn::GatherIndex(kI, table, indexes) | top_bits(signs[half], word);
    }
    if constexpr (kWords == 1) return hn::TableLookupBytes(levels, points[half]);
    return hn::TableLookupBytes(levels, moved(points[half], word % 2 * 4, 0) & hn::Set(kI, 0x0f0f0f0f));
  }

  /// Of the codes of the point that starts at `word`.
  static HWY_INLINE Ints top_bits(Ints signs, int word) {
    if constexpr (kGrid.point_weights == 4)
      return moved(signs, word / 2 + word % 2 * 4, 3) & hn::Set(kI, 0x08080808);
    else if constexpr (kGrid.shifts())
      return hn::ShiftRight<31>(moved(signs, word / 2 % kGrid.sign_bits, 31)) & hn::Set(kI, 0x44444444);
    else
      return moved(signs, word / 2, 2) & hn::Set(kI, 0x44444444);
  }

  static HWY_INLINE Ints signs_of(const uint8_t* block, int half) {
    const Ints stored = field(block, half, kGrid.signs_start(), kGrid.sign_bits);
    if constexpr (kGrid.sign_bits != 28) return stored;
    Ints parity = stored ^ hn::ShiftLeft<16>(stored);
    parity ^= hn::ShiftLeft<8>(parity);
    return stored | ((parity ^ hn::ShiftLeft<4>(parity)) & hn::Set(kI, ~0x0fffffff));
  }

  static HWY_INLINE Ints field(const uint8_t* block, int half, int start, int bits) {
    constexpr hn::ScalableTag<uint32_t> kU;
    Ints low =
        hn::BitCast(kI, hn::ShiftRightSame(hn::BitCast(kU, word(block, half, start / 32)), start % 32));
    if (start % 32 + bits > 32) low |= hn::ShiftLeftSame(word(block, half, start / 32 + 1), 32 - start % 32);
    return bits == 32 ? low : low & hn::Set(kI, (1 << bits) - 1);
  }

  static HWY_INLINE Ints word(const uint8_t* block, int half, int index) {
    constexpr int kBytes = kGrid.record_bytes();
    const uint8_t* start = block + 4 * index * kStrip;
    if (index < kBytes / 4) return load_words(start + 4 * half * kLanes);
    Ints rest = hn::Zero(kI);
    if constexpr (kBytes % 4 >= 2)
      rest = hn::PromoteTo(kI, hn::LoadU(kNarrow<uint16_t>, as<uint16_t>(start) + half * kLanes));
    if constexpr (kBytes % 2 == 1) {
      const auto last = hn::LoadU(kNarrow<uint8_t>, block + (kBytes - 1) * kStrip + half * kLanes);
      rest |= moved(hn::PromoteTo(kI, last), 0, (kBytes & 2) * 8);
    }
    return rest;
  }
};

/// Calls Use<Code>::run(format, arguments...) with the Codes or Points that fit the format. Listing them lets
/// each loop be compiled without branches; a format with new traits needs an entry.
template <template <class> class Use, class... Code, class... Arguments>
HWY_INLINE void with_one_of(const FormatInfo& format, Arguments&&... arguments) {
  (void)((Code::fits(format) && (Use<Code>::run(format, arguments...), true)) || ...);
}

template <template <class> class Use, class... Arguments>
HWY_INLINE void with_codes(const FormatInfo& format, Arguments&&... arguments) {
  using enum Scaling;
  using enum Format;
  with_one_of<Use, Codes<4, 32, kTwoLevel | kOffset>, Codes<6, 16, kTwoLevel>, Codes<4, 32>, Codes<8, 32>,
              Codes<5, 32, kTwoLevel | kOffset>, Codes<5, 32>, Codes<4, 32, kOffset>, Codes<5, 32, kOffset>,
              Codes<3, 16, kTwoLevel>, Codes<2, 16, kTwoLevel | kOffset>, Codes<4, 32, kLookUp>,
              Codes<4, 32, kLookUp | kTwoLevel>, Codes<4, 16, kLookUp | kTwoLevel, kFloat8>,
              Codes<4, 32, kLookUp, kPower>, Codes<4, 32, kOffset | kFourShare, kZeroPoint>,
              Codes<2, 32, kTwoShare>, Codes<2, 32, kFourShare>, Codes<1, 32, kFourShare>, Points<kIQ3_S>,
              Points<kIQ3_XXS>, Points<kIQ2_S>, Points<kIQ2_XS>, Points<kIQ2_XXS>, Points<kIQ1_S>,
              Points<kIQ1_M>, Points<kTQ1_0>>(format, arguments...);
}

/// Reads a chunk's scales and offsets, for codes from which the product first takes `taken`.
template <class Code>
class Scales {
 public:
  HWY_INLINE Scales(const std::byte* chunk, int blocks, int zero, int taken)
      : parts_(Code::kFormat, kStrip, blocks),
        chunk_(chunk),
        zero_(splat(float((Code::kLooksUp ? Code::kLevelBias : zero) - taken))) {}

  HWY_INLINE const uint8_t* codes() const { return as<uint8_t>(chunk_ + parts_.codes); }

  /// weight = scale * code + offset
  HWY_INLINE void get(int group, int half, Floats& scale, Floats& offset) const {
    constexpr FormatInfo kFormat = Code::kFormat;
    const int place = group * kStrip + half * kLanes;
    const int top = (kFormat.two_level ? 0 : group / kFormat.scale_blocks * kStrip) + half * kLanes;
    scale = top_scale(top);
    offset = kFormat.offset ? load(as<Half>(chunk_ + parts_.offsets) + top) : splat(0);
    if constexpr (constexpr Grid kGrid = grid_of(kFormat.format); bool(kGrid)) {
      const uint8_t* block = codes() + group / kGrid.sub_scales * Code::kBlockBytes;
      const Ints stored = Code::field(block, half, kGrid.sub_scale_start(group), kGrid.sub_scale_bits);
      scale *= hn::MulAdd(hn::ConvertTo(kF, stored), splat(2 * kGrid.unit()), splat(kGrid.unit()));
    } else if constexpr (kFormat.scaling == Scaling::kZeroPoint) {
      offset *= scale;
    } else if constexpr (kFormat.scaling == Scaling::kFloat8) {
      scale = scale * splat(256) * load_float8(as<int8_t>(chunk_ + parts_.sub_scales) + place);
    } else if constexpr (QuantisedParts::shares_sub_byte(kFormat)) {
      const Floats both = load(as<uint8_t>(chunk_ + parts_.sub_scales) + place);
      const Floats high = hn::Floor(both * splat(1.0F / 16));
      scale *= hn::NegMulAdd(high, splat(16), both);
      offset *= high;
    } else if constexpr (kFormat.two_level) {
      scale *= load(as<int8_t>(chunk_ + parts_.sub_scales) + place);
      if (kFormat.offset) offset *= load(as<uint8_t>(chunk_ + parts_.sub_offsets) + place);
    }
    offset = hn::NegMulAdd(zero_, scale, offset);
  }

 private:
  HWY_INLINE Floats top_scale(int index) const {
    if constexpr (Code::kFormat.has_float_scale()) return load(as<float>(chunk_) + index);
    if constexpr (Code::kFormat.scaling != Scaling::kPower) return load(as<Half>(chunk_) + index);
    // The two smallest powers would be subnormal, and read as 0.
    const Ints powers = hn::PromoteTo(kI, hn::LoadU(kNarrow<uint8_t>, as<uint8_t>(chunk_) + index));
    return hn::BitCast(kF, hn::ShiftLeft<23>(hn::Max(powers - hn::Set(kI, 1), hn::Zero(kI))));
  }

  QuantisedParts parts_;
  const std::byte* chunk_;
  Floats zero_;
};

/// A fetch that the compiler does not gather with its neighbours.
HWY_INLINE void prefetch_here(const std::byte* line) {
  __builtin_prefetch(line);
  asm volatile("");
}

template <bool kDotInstructions>
struct OneRow {
  /// sums += inputs * chunk. It fetches as many bytes, from `upcoming` on.
  template <class Code>
  struct Product {
    using Dot = ByteDot<kDotInstructions, Code::kValueBits>;

    static HWY_NOINLINE void run(const FormatInfo& format, const std::byte* chunk, int blocks,
                                 const std::byte* upcoming, const Int8Inputs& inputs, float* sums) {
      constexpr int kGroups = kBlockWeights / Code::kGroup, kVectors = 16 / kGroups;
      constexpr int kFetch = QuantisedParts(Code::kFormat, kStrip, kChunkBlocks).end / kChunkBlocks;
      constexpr int kLines = ceil_div(kFetch, 64);
      const Scales<Code> scales(chunk, blocks, format.zero, Dot::kSigned ? 128 : 0);
      const Ints sign = hn::BitCast(kI, hn::Set(kB, Dot::kSigned ? 128 : 0));
      Code code = Code::of(format);
      const uint8_t* codes = scales.codes();
      Floats totals[] = {load(sums), load(sums + kLanes)};
      for (int block = 0; block < blocks; ++block, codes += Code::kBlockBytes) {
#pragma GCC unroll 2
        for (int part = 0; part < kGroups; ++part) {
          Ints dots[] = {hn::Zero(kI), hn::Zero(kI)};
#pragma GCC unroll 16
          for (int vector = part * kVectors; vector < (part + 1) * kVectors; ++vector) {
            // A burst of fetches would overflow the processor's queue for them.
#pragma GCC unroll 2
            for (int line = vector * kLines / 16; line < (vector + 1) * kLines / 16; ++line)
              prefetch_here(upcoming + block * kFetch + line * 64);
            const Ints x = splat_word(inputs.values + block * kBlockWeights + vector / 2 * 4);
            dots[vector % 2] = Dot::add(dots[vector % 2], code.get(codes, vector) ^ sign, x);
          }
          const int group = block * kGroups + part;
          const Floats sum = splat(inputs.sum(Code::kGroup, group));
#pragma GCC unroll 2
          for (int half = 0; half < 2; ++half) {
            Floats scale, offset;
            scales.get(group, half, scale, offset);
            const Floats dot = hn::MulAdd(hn::ConvertTo(kF, Dot::total(dots[half])), scale, sum * offset);
            totals[half] = hn::MulAdd(dot, splat(inputs.scales[block]), totals[half]);
          }
        }
      }
      hn::Store(totals[0], kF, sums);
      hn::Store(totals[1], kF, sums + kLanes);
    }
  };
};

template <class Code>
struct Expand {
  static HWY_NOINLINE void run(const FormatInfo& format, const std::byte* chunk, int blocks, int taken,
                               PlainChunk& plain) {
    const Scales<Code> scales(chunk, blocks, format.zero, taken);
    for (int group = 0; group < blocks * kBlockWeights / Code::kGroup; ++group) {
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        Floats scale, offset;
        scales.get(group, half, scale, offset);
        hn::Store(scale, kF, plain.scales[group] + half * kLanes);
        hn::Store(offset, kF, plain.offsets[group] + half * kLanes);
      }
    }
    const uint8_t* codes = plain.codes = scales.codes();
    if constexpr (Code::kBlockBytes == kBlockWeights * kStrip) return;  // already bytes
    plain.codes = plain.buffer;
    Code code = Code::of(format);
    for (int block = 0; block < blocks; ++block, codes += Code::kBlockBytes) {
#pragma GCC unroll 16
      for (int vector = 0; vector < 16; ++vector)
        hn::Store(hn::BitCast(kB, code.get(codes, vector)), kB,
                  plain.buffer + (block * 16 + vector) * 4 * kLanes);
    }
  }
};

/// To [depth, kStrip] floats, for products in float32.
inline void expand_to_floats(const FormatInfo& format, const std::byte* chunk, int depth, float* to) {
  PlainChunk plain;
  with_codes<Expand>(format, chunk, depth / kBlockWeights, 0, plain);
  for (int k = 0; k < depth; ++k) {
    const int group = format.group == 16 ? k / 16 : k / 32;
    for (int lane = 0; lane < kStrip; lane += kLanes) {
      const Ints words = load_words(plain.codes + (k / 4 * kStrip + lane) * 4);
      const Floats codes = hn::ConvertTo(kF, hn::ShiftRightSame(words, k % 4 * 8) & hn::Set(kI, 255));
      const Floats weights =
          hn::MulAdd(codes, load(plain.scales[group] + lane), load(plain.offsets[group] + lane));
      hn::Store(weights, kF, to + k * kStrip + lane);
    }
  }
}

}  // namespace plancha::cpu::HWY_NAMESPACE

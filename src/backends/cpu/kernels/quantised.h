// The one decoder of quantised chunks, and its three uses: straight into a product with one row, into plain
// bytes that stay in the first-level cache for the tiles, and into floats.
namespace plancha::cpu::HWY_NAMESPACE {

enum Traits { kOffset = 1, kTwoLevel = 2, kLookUp = 4, kFourShare = 8 };

/// The bits of the unsigned numbers that a product multiplies.
constexpr int value_bits(int bits, bool looks_up, Scaling scaling) {
  return !looks_up ? std::max(bits, 2) : scaling == Scaling::kHalf ? 8 : 7;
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
                                         .scale_blocks = kTraits & kFourShare ? 4 : 1};
  static constexpr bool kLooksUp = (kTraits & kLookUp) != 0;
  static constexpr int kBlockBytes = kBits * 4 * kStrip, kValueBits = value_bits(kBits, kLooksUp, kScaling);
  static constexpr int kLevelBias = 1 << (kValueBits - 1);

  /// A codebook's levels, made positive.
  static HWY_INLINE Bytes levels(const FormatInfo& format) {
    if constexpr (!kLooksUp) return hn::Zero(kB);
    return hn::LoadDup128(kB, as<uint8_t>(format.codebook->data())) + hn::Set(kB, kLevelBias);
  }

  static HWY_INLINE Ints get(const uint8_t* block, int vector, Bytes levels) {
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
    Ints words = load_words(plane + index / kFields * 4 * kStrip);
    const int shift = place - index % kFields * kWidth;
    if (shift) words = shift > 0 ? hn::ShiftLeftSame(words, shift) : hn::ShiftRightSame(words, -shift);
    return words & hn::BitCast(kI, hn::Set(kB, ((1 << kWidth) - 1) << place));
  }
};

/// Calls Use<Codes<...>>::run(format, arguments...) with the Codes that fit the format. Listing them lets
/// each loop be compiled without branches; a format with new traits needs an entry.
template <template <class> class Use, class... Arguments>
HWY_INLINE void with_codes(const FormatInfo& format, Arguments&&... arguments) {
  const int traits = format.offset * kOffset | format.two_level * kTwoLevel |
                     (format.codebook ? kLookUp : 0) | (format.scale_blocks > 1 ? kFourShare : 0);
  const auto among = [&]<class... Code>(Code...) {
    return ((format.bits == Code::kBits && format.group == Code::kGroup && traits == Code::kTraits &&
             format.scaling == Code::kFormat.scaling && (Use<Code>::run(format, arguments...), true)) ||
            ...);
  };
  using enum Scaling;
  constexpr int kGrid = kLookUp | kTwoLevel;
  among(Codes<4, 32, kTwoLevel | kOffset>(), Codes<6, 16, kTwoLevel>(), Codes<4, 32>(), Codes<8, 32>(),
        Codes<5, 32, kTwoLevel | kOffset>(), Codes<5, 32>(), Codes<4, 32, kOffset>(), Codes<5, 32, kOffset>(),
        Codes<3, 16, kTwoLevel>(), Codes<2, 16, kTwoLevel | kOffset>(), Codes<4, 32, kLookUp>(),
        Codes<4, 32, kGrid>(), Codes<4, 32, kGrid, kFloat>(), Codes<3, 32, kGrid, kFloat>(),
        Codes<3, 16, kGrid, kFloat>(), Codes<2, 32, kGrid, kFloat>(), Codes<4, 16, kGrid, kFloat8>(),
        Codes<4, 32, kLookUp, kPower>(), Codes<4, 32, kOffset | kFourShare, kZeroPoint>(), Codes<2, 32>(),
        Codes<2, 32, kFourShare>(), Codes<1, 32, kFourShare>());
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
    if constexpr (kFormat.scaling == Scaling::kZeroPoint) {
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
      const Bytes levels = Code::levels(format);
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
            dots[vector % 2] = Dot::add(dots[vector % 2], Code::get(codes, vector, levels) ^ sign, x);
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
    const Bytes levels = Code::levels(format);
    for (int block = 0; block < blocks; ++block, codes += Code::kBlockBytes) {
#pragma GCC unroll 16
      for (int vector = 0; vector < 16; ++vector)
        hn::Store(hn::BitCast(kB, Code::get(codes, vector, levels)), kB,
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

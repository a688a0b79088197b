// The one decoder of quantised chunks. Its result stays in the first-level cache for the tiles.
namespace plancha::cpu::HWY_NAMESPACE {

/// Field `index` of every byte, where a byte holds fields of kBits, moved up to bit `place`.
template <int kBits>
HWY_INLINE Ints bit_field(const uint8_t* plane, int index, int place) {
  constexpr int kFields = 8 / kBits;
  const Ints words = load_words(plane + index / kFields * 4 * kStrip);
  const int shift = place - index % kFields * kBits;
  const Ints moved = shift == 0  ? words
                     : shift > 0 ? hn::ShiftLeftSame(words, shift)
                                 : hn::ShiftRightSame(words, -shift);
  return moved & hn::BitCast(kI, hn::Set(kB, ((1 << kBits) - 1) << place));
}

template <int kBits, bool kLookUp = false>
void expand_codes(const uint8_t* planes, int blocks, Prefetcher ahead, uint8_t* to) {
  constexpr int kLow = low_plane_bits(kBits), kHigh = kBits - kLow;
  const Bytes levels = hn::LoadDup128(kB, as<uint8_t>(kCodebook.data())) ^ hn::Set(kB, 128);
  for (int block = 0; block < blocks; ++block, planes += kBits * 4 * kStrip, to += kBlockWeights * kStrip) {
    ahead.step();
#pragma GCC unroll 16
    for (int vector = 0; vector < 16; ++vector) {
      const uint8_t* from = planes + vector % 2 * 4 * kLanes;
      Ints codes = bit_field<kLow>(from, vector / 2, 0);
      if constexpr (kHigh > 0) codes |= bit_field<kHigh>(from + kLow * 4 * kStrip, vector / 2, kLow);
      const Bytes bytes = hn::BitCast(kB, codes);
      hn::Store(kLookUp ? hn::TableLookupBytes(levels, bytes) : bytes, kB, to + vector * 4 * kLanes);
    }
  }
}

/// The offsets suit codes from which the product takes `taken` first. `ahead` steps once a block.
inline void expand(const FormatInfo& format, const std::byte* chunk, int blocks, int taken, Prefetcher ahead,
                   PlainChunk& plain) {
  const QuantisedParts parts(format, kStrip, blocks);
  const Floats zero = splat(float((format.codebook ? 128 : format.zero) - taken));
  const int groups = format.group == 16 ? 2 * blocks : blocks;
  const bool two_level = format.two_level, has_offset = format.offset;
  const bool shared = QuantisedParts::shares_sub_byte(format);
  for (int lane = 0; lane < kStrip; lane += kLanes) {
    Floats scale = splat(0), offset = scale;
    for (int group = 0, i = lane; group < groups; ++group, i += kStrip) {
      if (!two_level || group == 0) {
        scale = load(as<Half>(chunk) + i);
        if (has_offset) offset = load(as<Half>(chunk + parts.offsets) + i);
      }
      Floats group_scale = scale, group_offset = offset;
      if (shared) {
        const Floats both = load(as<uint8_t>(chunk + parts.sub_scales) + i),
                     high = hn::Floor(both * splat(0x1p-4F));
        group_scale *= hn::NegMulAdd(high, splat(16), both);
        group_offset *= high;
      } else if (two_level) {
        group_scale *= load(as<int8_t>(chunk + parts.sub_scales) + i);
        if (has_offset) group_offset *= load(as<uint8_t>(chunk + parts.sub_offsets) + i);
      }
      hn::Store(group_scale, kF, plain.scales[group] + lane);
      hn::Store(hn::NegMulAdd(zero, group_scale, group_offset), kF, plain.offsets[group] + lane);
    }
  }

  const auto* planes = as<uint8_t>(chunk + parts.codes);
  plain.codes = format.bits == 8 ? planes : plain.buffer;
  if (format.codebook) return expand_codes<4, true>(planes, blocks, ahead, plain.buffer);
  if (format.bits == 2) return expand_codes<2>(planes, blocks, ahead, plain.buffer);
  if (format.bits == 3) return expand_codes<3>(planes, blocks, ahead, plain.buffer);
  if (format.bits == 4) return expand_codes<4>(planes, blocks, ahead, plain.buffer);
  if (format.bits == 5) return expand_codes<5>(planes, blocks, ahead, plain.buffer);
  if (format.bits == 6) return expand_codes<6>(planes, blocks, ahead, plain.buffer);
}

/// To [depth, kStrip] floats, for products in float32.
inline void expand_to_floats(const FormatInfo& format, const std::byte* chunk, int depth, float* to) {
  PlainChunk plain;
  expand(format, chunk, depth / kBlockWeights, 0, {}, plain);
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

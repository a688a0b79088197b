// Integer dot products within each 32-bit lane, which Highway 1.0 lacks. The optional instructions are
// written as assembly so that one compiled target serves processors with and without them.
namespace plancha::cpu::HWY_NAMESPACE {

#if HWY_ARCH_X86

#if HWY_TARGET == HWY_AVX3
#define PLANCHA_VNNI(name, sum, a, b) asm(name " %2, %1, %0" : "+v"((sum).raw) : "v"((a).raw), "v"((b).raw))
#else
#define PLANCHA_VNNI(name, sum, a, b) \
  asm("%{vex%} " name " %2, %1, %0" : "+x"((sum).raw) : "x"((a).raw), "x"((b).raw))
#endif

constexpr hn::ScalableTag<int16_t> kS;
using Shorts = hn::Vec<decltype(kS)>;

/// Left alone, GCC makes all of a loop's products before any of its sums, and runs out of registers.
HWY_INLINE Ints summed_here(Ints sum) {
  asm("" : "+v"(sum.raw));
  return sum;
}

/// Pairs of 16-bit integers.
template <bool kDotInstructions>
HWY_INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
  if constexpr (kDotInstructions) {
    PLANCHA_VNNI("vpdpwssd", sum, a, b);
    return sum;
  }
  Ints unused = sum;
  return summed_here(hn::ReorderWidenMulAccumulate(kI, hn::BitCast(kS, a), hn::BitCast(kS, b), sum, unused));
}

/// Unsigned bytes times signed ones, summed in pairs, which must fit 16 bits.
HWY_INLINE Shorts multiply_bytes(Ints a, Ints b) {
#if HWY_TARGET == HWY_AVX3
  return {_mm512_maddubs_epi16(a.raw, b.raw)};
#elif HWY_TARGET == HWY_AVX2
  return {_mm256_maddubs_epi16(a.raw, b.raw)};
#else
  return {_mm_maddubs_epi16(a.raw, b.raw)};
#endif
}

/// The same for signed bytes in `a`, whose signs move to `b`.
HWY_INLINE Shorts multiply_signed_bytes(Ints a, Ints b) {
#if HWY_TARGET == HWY_AVX3
  const auto moved = _mm512_mask_sub_epi8(b.raw, _mm512_movepi8_mask(a.raw), _mm512_setzero_si512(), b.raw);
  return multiply_bytes({_mm512_abs_epi8(a.raw)}, {moved});
#elif HWY_TARGET == HWY_AVX2
  return multiply_bytes({_mm256_abs_epi8(a.raw)}, {_mm256_sign_epi8(b.raw, a.raw)});
#else
  return multiply_bytes({_mm_abs_epi8(a.raw)}, {_mm_sign_epi8(b.raw, a.raw)});
#endif
}

/// Sums of up to 32 products of codes, of at most kBits, with inputs within 127 of zero, four at a time.
template <bool kDotInstructions, int kBits>
struct ByteDot {
  /// The codes must be given less 128.
  static constexpr bool kSigned = !kDotInstructions && kBits == 8;
  /// The sums fit 16 bits until the end.
  static constexpr bool kShort = !kDotInstructions && kBits <= 4;

  static HWY_INLINE Ints add(Ints sum, Ints codes, Ints inputs) {
    if constexpr (kDotInstructions) {
      PLANCHA_VNNI("vpdpbusd", sum, codes, inputs);
      return sum;
    }
    const Shorts pairs = kSigned ? multiply_signed_bytes(codes, inputs) : multiply_bytes(codes, inputs);
    if constexpr (kShort) return summed_here(hn::BitCast(kI, hn::BitCast(kS, sum) + pairs));
    return dot_pairs<false>(sum, hn::BitCast(kI, pairs), hn::Set(kI, 0x10001));
  }

  static HWY_INLINE Ints total(Ints sum) {
    return kShort ? dot_pairs<false>(hn::Zero(kI), sum, hn::Set(kI, 0x10001)) : sum;
  }
};

#undef PLANCHA_VNNI

#else

template <bool kDotInstructions>
HWY_INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
  const int16x8_t x = vreinterpretq_s16_s32(a.raw), y = vreinterpretq_s16_s32(b.raw);
  return sum + Ints(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
}

template <bool kDotInstructions, int kBits>
struct ByteDot {
  static constexpr bool kSigned = kBits == 8;

  static HWY_INLINE Ints add(Ints sum, Ints codes, Ints inputs) {
    if constexpr (kDotInstructions) {
      asm(".arch armv8.2-a+dotprod\nsdot %0.4s, %1.16b, %2.16b"
          : "+w"(sum.raw)
          : "w"(codes.raw), "w"(inputs.raw));
      return sum;
    }
    const int8x16_t x = vreinterpretq_s8_s32(codes.raw), y = vreinterpretq_s8_s32(inputs.raw);
    return Ints(
        vpadalq_s16(sum.raw, vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y))));
  }

  static HWY_INLINE Ints total(Ints sum) { return sum; }
};

#endif

/// The 32 bits at `from` in every lane.
HWY_INLINE Ints splat_word(const void* from) {
  int32_t word = 0;
  std::memcpy(&word, from, sizeof word);
  return hn::Set(kI, word);
}

HWY_INLINE Ints load_words(const void* from) { return hn::BitCast(kI, hn::LoadU(kB, as<uint8_t>(from))); }

}  // namespace plancha::cpu::HWY_NAMESPACE

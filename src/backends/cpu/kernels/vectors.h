// Vector types and elementary functions. Like its neighbours, part of kernels.cpp, once for each target.
namespace plancha::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kF;
constexpr hn::ScalableTag<int32_t> kI;
constexpr hn::ScalableTag<uint8_t> kB;
using Floats = hn::Vec<decltype(kF)>;
using Ints = hn::Vec<decltype(kI)>;
using Bytes = hn::Vec<decltype(kB)>;
using Half = hwy::float16_t;
/// As many lanes as Floats has, of a narrower type.
template <class T>
constexpr hn::Rebind<T, decltype(kF)> kNarrow;

constexpr int kLanes = hn::MaxLanes(kF);
constexpr int kStrip = 2 * kLanes;
constexpr int kRegisters = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_NEON ? 32 : 16;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class T>
HWY_INLINE const T* as(const void* data) {
  return static_cast<const T*>(data);
}

HWY_INLINE Floats splat(float value) { return hn::Set(kF, value); }
HWY_INLINE float sum_of(Floats values) { return hn::GetLane(hn::SumOfLanes(kF, values)); }
HWY_INLINE float max_of(Floats values) { return hn::GetLane(hn::MaxOfLanes(kF, values)); }

HWY_INLINE Floats load(const float* from) { return hn::LoadU(kF, from); }
template <class T>
HWY_INLINE Floats load(const T* from) {
  if constexpr (std::is_integral_v<T>) {
    return hn::ConvertTo(kF, hn::PromoteTo(kI, hn::LoadU(kNarrow<T>, from)));
  } else {
    return hn::PromoteTo(kF, hn::LoadU(kNarrow<T>, from));
  }
}

/// E4M3 floats over 256: their bits are those of an f16 with another bias.
HWY_INLINE Floats load_float8(const int8_t* from) {
  const auto shifted = hn::ShiftLeft<7>(hn::PromoteTo(kNarrow<int16_t>, hn::LoadU(kNarrow<int8_t>, from)));
  return hn::PromoteTo(kF, hn::BitCast(kNarrow<Half>, shifted & hn::Set(kNarrow<int16_t>, ~0x4000)));
}

/// `values` in the first `count` lanes and `other` in the rest. `count` may be any number.
HWY_INLINE Floats first_lanes(int count, Floats values, float other = 0) {
  if (count >= kLanes) return values;
  return hn::IfThenElse(hn::FirstN(kF, std::max(count, 0)), values, splat(other));
}

/// For arrays with no slack after them: reads at most `count`, and gives `other` in the lanes left.
template <class T>
HWY_INLINE Floats load_first(int count, const T* from, float other = 0) {
  if (HWY_LIKELY(count >= kLanes)) return load(from);
  T lanes[kLanes] = {};
  std::memcpy(lanes, from, count * sizeof(T));
  return first_lanes(count, load(lanes), other);
}

HWY_INLINE void store_first(int count, Floats values, float* to) {
  if (HWY_LIKELY(count >= kLanes)) return hn::StoreU(values, kF, to);
  float lanes[kLanes];
  hn::StoreU(values, kF, lanes);
  std::memcpy(to, lanes, count * sizeof(float));
}

template <class... Rest>
HWY_INLINE Floats polynomial(Floats x, float lowest, Rest... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(lowest);
  } else {
    return hn::MulAdd(polynomial(x, higher...), x, splat(lowest));
  }
}

/// For x up to 88, within 3e-7. Exactly 0 where the result would be subnormal, which is slow.
HWY_INLINE Floats exp(Floats x) {
  // Adding this leaves round(x / ln 2) + 127 in the low bits: the exponent field of 2^n.
  const Floats shifter = splat(0x1.8p23F + 127);
  const Floats shifted = hn::MulAdd(x, splat(std::numbers::log2e_v<float>), shifter), n = shifted - shifter;
  // ln 2 in two parts, the first of which multiplies exactly.
  const Floats r = hn::MulAdd(n, splat(2.12194440e-4F), hn::MulAdd(n, splat(-0.693359375F), x));
  const Floats power = hn::BitCast(kF, hn::ShiftLeft<23>(hn::BitCast(kI, shifted)));
  const Floats series = polynomial(r, 1, 1.0F, 1.0F / 2, 1.0F / 6, 1.0F / 24, 1.0F / 120, 1.0F / 720);
  return hn::IfThenZeroElse(x < splat(-80), series * power);
}

/// numerator / (1 + exp(-x))
HWY_INLINE Floats times_sigmoid(Floats numerator, Floats x) {
  return numerator / (splat(1) + exp(hn::Min(splat(80), hn::Neg(x))));
}

HWY_INLINE Floats gelu(Floats x) {
  // erfc(|x| / sqrt 2) / 2 by Abramowitz and Stegun's 7.1.26, within 1e-7.
  const Floats size = hn::Abs(x), t = splat(1) / hn::MulAdd(size, splat(0.231641888F), splat(1));
  const Floats tail = t *
                      polynomial(t, 0.127414796F, -0.142248368F, 0.710706871F, -0.726576014F, 0.530702715F) *
                      exp(splat(-0.5F) * x * x);
  return hn::NegMulAdd(size, tail, hn::Max(x, splat(0)));
}

/// Near 0 the sigmoid would cancel, and a soft cap magnifies that.
HWY_INLINE Floats tanh(Floats x) {
  const Floats series = x * polynomial(x * x, 1, -1.0F / 3, 2.0F / 15, -17.0F / 315, 62.0F / 2835);
  return hn::IfThenElse(hn::Abs(x) < splat(0.3F), series, times_sigmoid(splat(2), x + x) - splat(1));
}

HWY_INLINE Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kSilu:
      return times_sigmoid(x, x);
    case Activation::kGelu:
      return gelu(x);
    case Activation::kGeluTanh:  // (1 + tanh y) / 2 = sigmoid(2 y)
      return times_sigmoid(x, x * polynomial(x * x, 1.59576912F, 1.59576912F * 0.044715F));
    case Activation::kRelu:
      return hn::IfThenZeroElse(x < splat(0), x);
    case Activation::kTanh:
      return tanh(x);
    case Activation::kSigmoid:
      return times_sigmoid(splat(1), x);
  }
  return x;
}

/// Asks for memory ahead of its use, a little at each step of a loop, so that fetching overlaps computing.
struct Prefetcher {
  const std::byte* next = nullptr;
  int stride = 0;

  HWY_INLINE void step() {
    for (int line = 0; line < stride; line += 64) __builtin_prefetch(next + line, 0, 3);
    next += stride;
  }
};

}  // namespace plancha::cpu::HWY_NAMESPACE

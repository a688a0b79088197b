// Kernels over one row: conversions, norms, RoPE and the passes of sampling.
namespace plancha::cpu::HWY_NAMESPACE {

template <class T>
void widen_from(const T* from, int count, float* to) {
  for (int i = 0; i < count; i += kLanes) store_first(count - i, load_first(count - i, from + i), to + i);
}

inline void widen(Format format, const std::byte* from, int count, float* to) {
  if (format == Format::kF16) return widen_from(as<Half>(from), count, to);
  if (format == Format::kBF16) return widen_from(as<hwy::bfloat16_t>(from), count, to);
  std::memcpy(to, from, count * sizeof(float));
}

/// The sum of (value - centre)^2.
HWY_INLINE float squared_distance(const float* values, int count, float centre = 0) {
  Floats even = splat(0), odd = even;
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = first_lanes(count - i, load(values + i) - splat(centre));
    even = hn::MulAdd(x, x, even);
    std::swap(even, odd);
  }
  return sum_of(even + odd);
}

inline void encode_int16(const float* from, int count, Int16Inputs& to) {
  // The floor covers squares that underflow.
  const float length = std::sqrt(squared_distance(from, count) + 1e-35F);
  to.scale = length / 32767;
  const Floats factor = splat(32767 / length);
  for (int i = 0; i < round_up(count, kBlockWeights); i += kLanes) {
    const Ints rounded = hn::NearestInt(first_lanes(count - i, load(from + i)) * factor);
    hn::StoreU(hn::DemoteTo(kNarrow<int16_t>, rounded), kNarrow<int16_t>, to.values + i);
  }
}

/// Returns the scale: the largest magnitude over 127. Writes whole vectors.
HWY_INLINE float round_to_bytes(const float* from, int count, int8_t* to) {
  // Compared as integers, NaN is the largest, and so reaches the products through the scale.
  Ints sizes = hn::Zero(kI);
  for (int i = 0; i < count; i += kLanes)
    sizes = hn::Max(sizes, hn::BitCast(kI, hn::Abs(first_lanes(count - i, load(from + i)))));
  const Floats largest = hn::BitCast(kF, hn::MaxOfLanes(kI, sizes)) + splat(1e-30F);
  const Floats factor = splat(127) / largest;
  for (int i = 0; i < count; i += kLanes)
    hn::StoreU(hn::DemoteTo(kNarrow<int8_t>, hn::NearestInt(load(from + i) * factor)), kNarrow<int8_t>,
               to + i);
  return hn::GetLane(largest) * (1.0F / 127);
}

/// `count` is whole blocks, as it is for every quantised matrix.
inline void encode_int8(const float* from, int count, Int8Inputs& to) {
  for (int i = 0; i < count; i += kBlockWeights)
    to.scales[i / kBlockWeights] = round_to_bytes(from + i, kBlockWeights, to.values + i);
  uint64_t eights[kChunk / 8];  // of the values plus 128
  for (int i = 0; i < count; i += 4 * kLanes) {
    const Bytes shifted = hn::LoadU(kB, as<uint8_t>(to.values + i)) ^ hn::Set(kB, 128);
    hn::StoreU(hn::SumsOf8(shifted), hn::ScalableTag<uint64_t>(), eights + i / 8);
  }
  for (int half = 0; half < count / 16; ++half)
    to.half_sums[half] = float(int(eights[2 * half] + eights[2 * half + 1]) - 16 * 128);
  for (int block = 0; block < count / kBlockWeights; ++block)
    to.block_sums[block] = to.half_sums[2 * block] + to.half_sums[2 * block + 1];
}

inline void encode(Arithmetic arithmetic, const float* from, int count, std::byte* to) {
  if (arithmetic == Arithmetic::kInt8) return encode_int8(from, count, *reinterpret_cast<Int8Inputs*>(to));
  if (arithmetic == Arithmetic::kInt16) return encode_int16(from, count, *reinterpret_cast<Int16Inputs*>(to));
  for (int i = 0; i < round_up(count, kBlockWeights); i += kLanes)
    hn::Store(first_lanes(count - i, load(from + i)), kF, reinterpret_cast<FloatInputs*>(to)->values + i);
}

inline void norm(const float* in, int width, const float* weight, const float* bias, float epsilon,
                 bool centred, float* out) {
  Floats sums = splat(0);
  for (int i = 0; centred && i < width; i += kLanes) sums += first_lanes(width - i, load(in + i));
  const float mean = sum_of(sums) / float(width);
  const Floats factor = splat(1 / std::sqrt(squared_distance(in, width, mean) / float(width) + epsilon));
  for (int i = 0; i < width; i += kLanes) {
    const Floats scaled = (load(in + i) - splat(mean)) * factor * load(weight + i);
    store_first(width - i, bias ? scaled + load(bias + i) : scaled, out + i);
  }
}

inline void map(const MapTask& task) {
  for (int i = 0; i < task.width; i += kLanes) {
    Floats x = activate(task.activation, load(task.in + i) * splat(task.in_scale)) * splat(task.scale);
    if (task.vector) x *= load(task.vector + i);
    if (task.factor) x *= load(task.factor + i);
    if (task.addend) x += load(task.addend + i);
    store_first(task.width - i, x, task.out + i);
  }
}

inline void rotate(const float* in, const float* rotations, int head_dim, float* out) {
  const int half = head_dim / 2;
  for (int i = 0; i < half; i += kLanes) {
    const Floats x = load(in + i), y = load(in + half + i);
    const Floats cos = load(rotations + i), sin = load(rotations + half + i);
    store_first(half - i, hn::NegMulAdd(y, sin, x * cos), out + i);
    store_first(half - i, hn::MulAdd(x, sin, y * cos), out + half + i);
  }
}

inline bool all_finite(std::span<const float> values) {
  const int count = int(values.size());
  auto finite = hn::FirstN(kF, kLanes);
  for (int i = 0; i < count; i += kLanes)
    finite = hn::And(finite, hn::IsFinite(load_first(count - i, &values[i])));
  return hn::AllTrue(kF, finite);
}

inline Softmax softmax(std::span<const float> logits) {
  const int count = int(logits.size());
  Floats largest = splat(-kInfinity), total = splat(0);
  for (int i = 0; i < count; i += kLanes)
    largest = hn::Max(largest, load_first(count - i, &logits[i], -kInfinity));
  largest = hn::MaxOfLanes(kF, largest);
  // In runs, so that small terms are not lost against a large total.
  for (int run = 0; run < count; run += 64 * kLanes) {
    Floats part = splat(0);
    for (int i = run; i < std::min(run + 64 * kLanes, count); i += kLanes)
      part += exp(load_first(count - i, &logits[i], -kInfinity) - largest);
    total += part;
  }
  return {hn::GetLane(largest), sum_of(total)};
}

inline void exponentiate(std::span<float> values, float largest, float factor) {
  const int count = int(values.size());
  for (int i = 0; i < count; i += kLanes)
    store_first(count - i, exp((load_first(count - i, &values[i]) - splat(largest)) * splat(factor)),
                &values[i]);
}

inline int find_at_least(std::span<const float> values, int first, float floor) {
  const int count = int(values.size());
  for (int i = first; i < count; i += kLanes) {
    const auto lane = hn::FindFirstTrue(kF, load_first(count - i, &values[i], floor) >= splat(floor));
    if (lane >= 0) return i + int(lane);
  }
  return count;
}

inline float stream(std::span<const std::byte> memory) {
  Ints bits = hn::Zero(kI);
  for (size_t i = 0; i < memory.size(); i += 64) {
    __builtin_prefetch(&memory[i] + 4096);
    bits |= load_words(&memory[i]);
  }
  return sum_of(hn::ConvertTo(kF, bits));
}

}  // namespace plancha::cpu::HWY_NAMESPACE

// The innermost products: a few rows of inputs times one strip of weights, with the sums in registers.
// A tile's rows are a template parameter, and its loops over them are unrolled.
namespace plancha::cpu::HWY_NAMESPACE {

/// Two sums a row, two vectors of weights and an input must fit in the registers.
constexpr int kTileRows = kRegisters == 32 ? 12 : 6;
/// Inputs between two steps of a Prefetcher.
constexpr int kPrefetchDepth = 16;

/// Calls Tile::run<rows>(arguments...).
template <class Tile, int kRows = Tile::kMaxRows, class... Arguments>
HWY_INLINE void run_tile(int rows, Arguments... arguments) {
  if (rows == kRows) return Tile::template run<kRows>(arguments...);
  if constexpr (kRows > 1) run_tile<Tile, kRows - 1>(rows, arguments...);
}

/// At input `k` of a tile that takes kStep at a time, fetches its share of the next tile's inputs.
template <int kRows, int kStep, class Inputs>
HWY_INLINE void prefetch_next_tile(const Inputs* inputs, int k) {
  constexpr int kStride = ceil_div<int>(kRows * sizeof(Inputs), kChunk);
  for (int line = 0; line < kStride * kStep; line += 64)
    __builtin_prefetch(as<std::byte>(inputs + kRows) + k * kStride + line);
}

/// Rows of sums, which a tile adds to, or replaces if they are `fresh`.
struct Sums {
  float* data;
  int stride;
  bool fresh;

  /// As a strip's sums, which start at zero.
  Sums(float* data, int stride = kStrip, bool fresh = false) : data(data), stride(stride), fresh(fresh) {}

  HWY_INLINE Floats get(int row, int half) const {
    return fresh ? splat(0) : load(data + row * stride + half * kLanes);
  }
  HWY_INLINE void set(int row, int half, Floats values) const {
    hn::StoreU(values, kF, data + row * stride + half * kLanes);
  }
};

/// Weights of type T, [depth, stride]. Also both products of attention.
template <class T>
struct FloatTile {
  static constexpr int kMaxRows = kTileRows;
  static constexpr int kInputStride = sizeof(FloatInputs) / sizeof(float);

  template <int kRows>
  static HWY_NOINLINE void run(const float* inputs, const T* weights, int stride, int depth, Sums sums,
                               Prefetcher ahead) {
    Floats left[kRows], right[kRows];
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r) left[r] = sums.get(r, 0), right[r] = sums.get(r, 1);
    for (int k = 0; k < depth; ++k, weights += stride) {
      if (k % kPrefetchDepth == 0) ahead.step();
      const Floats first = load(weights), second = load(weights + kLanes);
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        const Floats x = splat(inputs[r * kInputStride + k]);
        left[r] = hn::MulAdd(first, x, left[r]);
        right[r] = hn::MulAdd(second, x, right[r]);
      }
    }
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r) sums.set(r, 0, left[r]), sums.set(r, 1, right[r]);
  }
};

/// sums[row][half] += values * factor, in [rows, kStrip] sums.
HWY_INLINE void accumulate(float* sums, int row, int half, Floats values, Floats factor) {
  float* place = sums + row * kStrip + half * kLanes;
  hn::Store(hn::MulAdd(values, factor, load(place)), kF, place);
}

template <bool kDotInstructions>
struct Int16Tile {
  static constexpr int kMaxRows = kTileRows;

  template <int kRows>
  static HWY_NOINLINE void run(const Int16Inputs* inputs, const std::byte* chunk, int depth, float* sums,
                               Prefetcher ahead) {
    const auto* scales = as<float>(chunk);
    const auto* pairs = as<int32_t>(scales + kStrip);
    Ints left[kRows], right[kRows];
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r) left[r] = right[r] = hn::Zero(kI);
    for (int k = 0; k < depth; k += 2, pairs += kStrip) {
      if (k % kPrefetchDepth == 0) ahead.step();
      if constexpr (kRows == kMaxRows) prefetch_next_tile<kRows, 2>(inputs, k);
      const Ints first = load_words(pairs), second = load_words(pairs + kLanes);
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        const Ints x = splat_word(inputs[r].values + k);
        left[r] = dot_pairs<kDotInstructions>(left[r], first, x);
        right[r] = dot_pairs<kDotInstructions>(right[r], second, x);
      }
    }
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r) {
      accumulate(sums, r, 0, hn::ConvertTo(kF, left[r]) * load(scales), splat(inputs[r].scale));
      accumulate(sums, r, 1, hn::ConvertTo(kF, right[r]) * load(scales + kLanes), splat(inputs[r].scale));
    }
  }
};

/// A chunk of any quantised format, made plain: weight = scale * code + offset.
struct PlainChunk {
  alignas(64) uint8_t buffer[kChunk * kStrip];
  alignas(64) float scales[kChunk / 16][kStrip], offsets[kChunk / 16][kStrip];  // a row a group
  const uint8_t* codes;                                                         // [input / 4][output][4]
};

template <class Dot, int kGroup>
struct Int8Tile {
  static constexpr int kMaxRows = kRegisters == 32 ? 12 : 4;

  template <int kRows>
  static HWY_NOINLINE void run(const Int8Inputs* inputs, const PlainChunk* chunk, int depth, float* sums,
                               Prefetcher ahead) {
    const uint8_t* codes = chunk->codes;
    const Ints sign = hn::BitCast(kI, hn::Set(kB, Dot::kSigned ? 128 : 0));
    for (int group = 0; group < depth / kGroup; ++group) {
      Ints left[kRows], right[kRows];
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) left[r] = right[r] = hn::Zero(kI);
#pragma GCC unroll 8
      for (int step = 0; step < kGroup; step += 4, codes += 4 * kStrip) {
        const int k = group * kGroup + step;
        if (step % kPrefetchDepth == 0) ahead.step();
        if constexpr (kRows == kMaxRows) prefetch_next_tile<kRows, 4>(inputs, k);
        const Ints first = load_words(codes) ^ sign, second = load_words(codes + 4 * kLanes) ^ sign;
#pragma GCC unroll 12
        for (int r = 0; r < kRows; ++r) {
          const Ints x = splat_word(inputs[r].values + k);
          left[r] = Dot::add(left[r], first, x);
          right[r] = Dot::add(right[r], second, x);
        }
      }
      const Floats scales[] = {load(chunk->scales[group]), load(chunk->scales[group] + kLanes)};
      const Floats offsets[] = {load(chunk->offsets[group]), load(chunk->offsets[group] + kLanes)};
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        const Floats scale = splat(inputs[r].scales[group * kGroup / kBlockWeights]);
        const Floats sum = splat(inputs[r].sum(kGroup, group));
#pragma GCC unroll 2
        for (int half = 0; half < 2; ++half) {
          const Floats dot = hn::ConvertTo(kF, Dot::total(half ? right[r] : left[r]));
          accumulate(sums, r, half, hn::MulAdd(dot, scales[half], sum * offsets[half]), scale);
        }
      }
    }
  }
};

}  // namespace plancha::cpu::HWY_NAMESPACE

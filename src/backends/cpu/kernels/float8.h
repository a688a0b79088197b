// The decoder of FP8 chunks, whose levels are no small integers: they multiply as floats or 16-bit integers.
namespace plancha::cpu::HWY_NAMESPACE {

/// Calls use(k, half, weights of input k, those of input k + 1) for every even k, with the weights in units
/// of `unit(half)`.
template <class Unit, class Use>
HWY_INLINE void decode_float8(const std::byte* chunk, int depth, Unit unit, Use use) {
  const int8_t* codes = as<int8_t>(chunk + float8_codes_start(kStrip, depth));
  for (int start = 0; start < depth; start += kFloat8Run) {
    const float* scales = as<float>(chunk) + (1 + start / kFloat8Run) * kStrip;
    const Floats factors[] = {load(scales) * splat(256) / unit(0),
                              load(scales + kLanes) * splat(256) / unit(1)};
    for (int k = start; k < start + kFloat8Run; k += 2, codes += 2 * kStrip) {
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half)
        use(k, half, load_float8(codes + half * kLanes) * factors[half],
            load_float8(codes + kStrip + half * kLanes) * factors[half]);
    }
  }
}

/// To [depth, kStrip] floats.
inline void float8_to_floats(const std::byte* chunk, int depth, float* to) {
  decode_float8(
      chunk, depth, [](int) HWY_ATTR { return splat(1); },
      [&](int k, int half, Floats even, Floats odd) HWY_ATTR {
        hn::Store(even, kF, to + k * kStrip + half * kLanes);
        hn::Store(odd, kF, to + (k + 1) * kStrip + half * kLanes);
      });
}

/// To a chunk of 16-bit integers.
inline void float8_to_int16(const std::byte* chunk, int depth, int32_t* to) {
  std::memcpy(to, chunk, kStrip * sizeof(float));
  // Outputs past the matrix's end have a scale of 0.
  const auto unit = [&](int half)
                        HWY_ATTR { return hn::Max(load(as<float>(chunk) + half * kLanes), splat(1e-30F)); };
  decode_float8(chunk, depth, unit, [&](int k, int half, Floats even, Floats odd) HWY_ATTR {
    const Ints pairs = (hn::NearestInt(even) & hn::Set(kI, 0xffff)) | hn::ShiftLeft<16>(hn::NearestInt(odd));
    hn::Store(pairs, kI, to + (1 + k / 2) * kStrip + half * kLanes);
  });
}

/// sums += inputs * chunk, for one row. It fetches as many bytes, from `upcoming` on.
inline void multiply_float8_row(const std::byte* chunk, int depth, const std::byte* upcoming,
                                const Int16Inputs& inputs, float* sums) {
  constexpr int kStep = 4;  // sums for each half, so that one need not wait for the last
  alignas(64) float x[kChunk];
  for (int k = 0; k < depth; k += kLanes) hn::Store(load(inputs.values + k), kF, x + k);
  const int8_t* codes = as<int8_t>(chunk + float8_codes_start(kStrip, depth));
  Prefetcher ahead{upcoming, ceil_div(float8_codes_start(kStrip, kChunk) + kStrip * kChunk, kChunk / kStep)};
  for (int start = 0; start < depth; start += kFloat8Run) {
    Floats dots[2 * kStep];
#pragma GCC unroll 8
    for (int i = 0; i < 2 * kStep; ++i) dots[i] = splat(0);
    for (int k = start; k < start + kFloat8Run; k += kStep, codes += kStep * kStrip) {
      ahead.step();
#pragma GCC unroll 8
      for (int i = 0; i < 2 * kStep; ++i)
        dots[i] = hn::MulAdd(load_float8(codes + i * kLanes), splat(x[k + i / 2]), dots[i]);
    }
    const float* scales = as<float>(chunk) + (1 + start / kFloat8Run) * kStrip;
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      const Floats dot = dots[half] + dots[2 + half] + dots[4 + half] + dots[6 + half];
      accumulate(sums, 0, half, dot * load(scales + half * kLanes), splat(256 * inputs.scale));
    }
  }
}

}  // namespace plancha::cpu::HWY_NAMESPACE

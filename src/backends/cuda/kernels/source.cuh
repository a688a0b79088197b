#pragma once

#include "backends/cuda/kernels/common.cuh"

// Reading a Source and writing a Sink, four numbers at a time.
namespace plancha::cuda {

/// Columns from `column` on, of which `count` exist: none if it is not positive.
struct Place {
  int row, column, count;
};

static __device__ __noinline__ float4 load_singly(Source source, Place place) {
  float x[4] = {};
  UNROLLED (i, 4) {
    if (i >= place.count) break;
    size_t index = size_t(place.row) * source.stride + place.column + i;
#pragma unroll 1
    for (int part = 0; part < source.parts; ++part, index += source.part_stride)
      x[i] += source.halves ? float(at<half>(source.data, index)) : at<float>(source.data, index);
    if (source.row_scales) x[i] *= source.row_scales[place.row];
    if (source.bias) x[i] += source.bias[place.column + i];
  }
  return {x[0], x[1], x[2], x[3]};
}

/// Loads several places together, so that their waits overlap. Columns that do not exist read as zero.
/// Unless `ragged`, each place is aligned, and whole or empty.
template <int kCount>
INLINE void load(const Source& source, const Place (&places)[kCount], bool ragged, float4 (&x)[kCount],
                 Control* control = nullptr) {
  const auto column = [&](int i) { return places[i].count > 0 ? places[i].column : 0; };
  const auto vector = [&](int i) {
    return size_t(uint32_t(places[i].row)) * uint32_t(source.stride >> 2) + uint32_t(column(i) >> 2);
  };
  if (ragged) {
    UNROLLED (i, kCount) x[i] = load_singly(source, places[i]);
  } else {
    float4 bias[kCount];
    UNROLLED (i, kCount) bias[i] = source.bias ? at(source.bias + column(i)) : splat(0);
    if (source.halves) {
      UNROLLED (i, kCount) x[i] = from_halves(at<uint2>(source.data, vector(i)));
    } else {
      UNROLLED (i, kCount) x[i] = at(source.data, vector(i));
#pragma unroll(kCount > 2 ? 1 : 4)
      for (int part = 1; part < source.parts; ++part)
        UNROLLED (i, kCount) x[i] = x[i] + at(source.data, vector(i) + part * (source.part_stride / 4));
    }
    if (source.row_scales)
      UNROLLED (i, kCount) x[i] = x[i] * source.row_scales[places[i].row];
    UNROLLED (i, kCount) x[i] = places[i].count > 0 ? x[i] + bias[i] : splat(0);
  }
  if (!source.halves) return;
  float peak = 0;
  UNROLLED (i, kCount) peak = peak_of(x[i], peak);
  check_range(control, peak);
}

/// The same for one number at each place.
template <int kCount>
INLINE void load_numbers(const Source& source, const Place (&places)[kCount], float (&x)[kCount],
                         Control* control) {
  const auto index = [&](int i) { return size_t(places[i].row) * source.stride + places[i].column; };
  if (source.halves) {
    float peak = 0;
    UNROLLED (i, kCount) x[i] = float(at<half>(source.data, index(i))), peak = fmaxf(peak, fabsf(x[i]));
    check_range(control, peak);
  } else {
    UNROLLED (i, kCount) x[i] = at<float>(source.data, index(i));
#pragma unroll 1
    for (int part = 1; part < source.parts; ++part)
      UNROLLED (i, kCount) x[i] += at<float>(source.data, index(i) + size_t(part) * source.part_stride);
  }
  if (source.row_scales)
    UNROLLED (i, kCount) x[i] *= source.row_scales[places[i].row];
  if (source.bias)
    UNROLLED (i, kCount) x[i] += source.bias[places[i].column];
}

/// The quick way, for f16 without row scales: the same eight columns of several rows, in one load each.
template <int kRows>
struct Eights {
  INLINE Eights(const Source& source, int column, const auto& row_of) {
    UNROLLED (i, kRows) words[i] = at<uint4>(source.data, (size_t(row_of(i)) * source.stride + column) / 8);
    UNROLLED (side, 2) bias[side] = source.bias ? at(source.bias + column, side) : splat(0);
  }
  INLINE float4 four(int i, int side) const {
    return from_halves(side == 0 ? uint2{words[i].x, words[i].y} : uint2{words[i].z, words[i].w}) +
           bias[side];
  }
  /// Of the numbers as stored.
  INLINE float peak() const {
    half2 most{};
    UNROLLED (i, kRows)
      UNROLLED (j, 4) most = __hmax2(most, __habs2(as<half2>(element(words[i], j))));
    return fmaxf(float(most.x), float(most.y));
  }

  uint4 words[kRows];
  float4 bias[2];
};

INLINE void store(const Sink& sink, Place place, bool ragged, float4 x) {
  const size_t index = size_t(place.row) * sink.stride + place.column;
  if (ragged) {
#pragma unroll 1
    for (int i = 0; i < min(place.count, 4); ++i) {
      if (sink.halves)
        at<half>(sink.data, index + i) = half(element(x, i));
      else
        at<float>(sink.data, index + i) = element(x, i);
    }
  } else if (place.count > 0) {
    if (sink.halves)
      at<uint2>(sink.data, index / 4) = to_halves(x);
    else
      at(sink.data, index / 4) = x;
  }
}

}  // namespace plancha::cuda

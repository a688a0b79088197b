#include "backends/held.h"

#include "backends/gpu/layout.h"

namespace plancha {

// The CPU orders its bytes differently from a GPU, but has as many.
Held held(const Tensor& weight, int format_count, Precision precision) {
  if (weight.shape.size() < 2) return {Format::kF32, weight.columns() * int64_t(sizeof(float))};
  Format format = taken_as(weight.format, format_count, precision == Precision::kAuto);
  if (format == Format::kF32 && precision == Precision::kAuto) format = Format::kF16;
  return {format, gpu::Layout(format, int(weight.columns())).bytes(weight.rows()) / gpu::kGroupRows};
}

}  // namespace plancha

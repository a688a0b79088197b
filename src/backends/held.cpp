#include "backends/held.h"

#include "backends/gpu/layout.h"

namespace plancha {

// The CPU orders its bytes differently from a GPU, but has as many.
Held held(const Tensor& weight, Precision precision) {
  if (weight.shape.size() < 2) return {Format::kF32, weight.columns() * int64_t(sizeof(float))};
  const bool narrowed = weight.format == Format::kF32 && precision == Precision::kAuto;
  const Format format = narrowed ? Format::kF16 : weight.format;
  return {format, gpu::Layout(format, int(weight.columns())).bytes(weight.rows()) / gpu::kGroupRows};
}

}  // namespace plancha

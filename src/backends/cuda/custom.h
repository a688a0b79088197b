#pragma once

#include "backends/cuda/kernels.h"

namespace plancha::cuda {

/// As custom.cpp's preamble declares them to a user's kernel.
struct CustomArguments {
  const float *x, *y, *z;
  float* result;
  int width, stride;
  std::array<float, kKernelParameters> parameters;
};

/// Compiles and loads the kernel, once in the life of the process for each kind of card.
void* function_of(const Card& card, const CustomKernel& kernel);

void launch(Stream& stream, const CustomKernel& kernel, int rows, CustomArguments arguments);

}  // namespace plancha::cuda

#pragma once

#include <cublasLt.h>

#include <map>

#include "backends/cuda/resources.h"

namespace plancha::cuda {

/// Large products, by cuBLASLt.
class Blas {
 public:
  static constexpr size_t kWorkspaceBytes = 32 << 20;

  /// result[token][row] = the dot product of input[token] and weights[row]. Both are f16, or neither is.
  struct Product {
    Sink weights;
    Source input;
    Sink result;
    void* workspace;
    int tokens, rows, width;
  };
  void multiply(const Stream& stream, const Product& product);

 private:
  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;  // made on first use: short prompts never need it
  std::map<std::array<int, 8>, cublasLtMatmulAlgo_t> algorithms_;
};

}  // namespace plancha::cuda

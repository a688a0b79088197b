#include "backends/cuda/blas.h"

#include "base/arithmetic.h"
#include "base/error.h"

namespace plancha::cuda {
namespace {

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS)
    fail(status == CUBLAS_STATUS_ALLOC_FAILED ? ErrorKind::kOutOfMemory : ErrorKind::kDevice,
         "cuBLASLt failed: {}", cublasLtGetStatusString(status));
}

// cuBLASLt's matrices are ours transposed.
cublasLtMatrixLayoutOpaque_t layout_of(const auto& matrix, int rows, int columns) {
  cublasLtMatrixLayoutOpaque_t layout;
  check(cublasLtMatrixLayoutInit(&layout, matrix.halves ? CUDA_R_16F : CUDA_R_32F, columns, rows,
                                 matrix.stride));
  return layout;
}

}  // namespace

void Blas::multiply(const Stream& stream, const Product& product) {
  if (!handle_) {
    cublasLtHandle_t handle = nullptr;
    check(cublasLtCreate(&handle));
    handle_.reset(handle);
  }
  cublasLtMatmulDescOpaque_t operation;
  const cublasOperation_t transposed = CUBLAS_OP_T;
  check(cublasLtMatmulDescInit(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  check(cublasLtMatmulDescSetAttribute(&operation, CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
                                       sizeof transposed));
  auto weights = layout_of(product.weights, product.rows, product.width);
  auto input = layout_of(product.input, product.tokens, product.width);
  auto result = layout_of(product.result, product.tokens, product.rows);

  // Choosing takes longer than many a product, so similar numbers of tokens share a choice.
  const int token_class = product.tokens < 128 ? product.tokens : round_up(product.tokens, 128);
  const std::array<int, 8> key = {token_class,          product.rows,           product.width,
                                  product.input.stride, product.weights.stride, product.result.stride,
                                  product.input.halves, product.result.halves};
  if (!algorithms_.contains(key)) {
    cublasLtMatmulPreferenceOpaque_t preference;
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value));
    };
    check(cublasLtMatmulPreferenceInit(&preference));
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t(kWorkspaceBytes));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, uint32_t(16));
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
    auto most_input = layout_of(product.input, token_class, product.width);
    auto most_result = layout_of(product.result, token_class, product.rows);
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    check(cublasLtMatmulAlgoGetHeuristic(handle_.get(), &operation, &weights, &most_input, &most_result,
                                         &most_result, &preference, 1, &best, &found));
    check(found == 0 ? CUBLAS_STATUS_NOT_SUPPORTED : best.state);
    algorithms_[key] = best.algo;
  }
  const float one = 1, zero = 0;
  check(cublasLtMatmul(handle_.get(), &operation, &one, product.weights.data, &weights, product.input.data,
                       &input, &zero, product.result.data, &result, product.result.data, &result,
                       &algorithms_[key], product.workspace, kWorkspaceBytes, stream.handle));
}

}  // namespace plancha::cuda

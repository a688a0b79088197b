#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "backends/cpu/layout.h"
#include "plan/batch.h"
#include "plan/program.h"

// The vector code, compiled once for each instruction set. Each call is one thread's task.
namespace plancha::cpu {

/// Kernels may read this far past the end of an array, but use nothing that they find there.
constexpr int kSlackFloats = 32;
constexpr int kMaxProductRows = 192;
constexpr int kMaxAttentionRows = 48;

/// Some rows times one strip of a matrix, plus its bias.
struct Product {
  const Matrix* matrix = nullptr;
  const std::byte* inputs = nullptr;  // the first row's first chunk
  const float* bias = nullptr;        // of the whole matrix
};

/// out = activation(first) * second + residual, for one strip.
struct LinearTask {
  Product first, second;  // the second is optional
  int strip, rows;
  int batch_rows;  // between one chunk of inputs and the next
  Activation activation;
  const float* residual;  // optional; as `out`
  float* out;             // the first row, at the matrix's first output
  int out_width;
  float limit = 0;  // as in Experts; it replaces the activation
};

/// A head's place in each cache page. Its keys are [head_dim, kPageTokens], and its values, which follow,
/// [kPageTokens, head_dim]: both are then the right-hand side of a plain matrix product.
/// Bytes and float16 are followed by a float scale for each key, then for each value.
struct CachedHead {
  int64_t offset;
  int head_dim;
  int element_bytes;  // float32, float16 or int8
};

/// Some query rows of one span and one key head, against a range of its keys. Query row i is head
/// i % group of token i / group.
struct AttentionTask {
  const float* queries;  // the span's first token, at the group's first head
  float* out;            // likewise
  int width;             // of both
  int group, first_row, rows;
  int start;  // the cache index of the span's first token
  int first_key, end_key;
  int window, ahead;   // keys that a query sees up to its own, and after it
  const Span* blocks;  // optional
  float scale, soft_cap;
  const float* sinks;  // optional; at the group's first head
  const float* bias;   // optional; at the group's first head
  int reach;
  CachedHead head;
  const int* page_table;
  std::byte* const* pages;
  /// If set, takes the place of `out`: [rows, head_dim + 1], the last column the log of the softmax's sum.
  float* partial;
};

/// One row of a Map. The last three are optional.
struct MapTask {
  const float* in;
  float* out;
  int width;
  float in_scale;
  Activation activation;
  float scale;
  const float *vector, *factor, *addend;
};

/// Tokens of one value head under the gated delta rule.
struct DeltaTask {
  float* matrix;  // [value_dim / strip, key_dim, strip]
  int key_dim, value_dim, tokens;
  /// A row a token. Queries and keys are already normed; each value is replaced by the token's result.
  const float (*queries)[kMaxStateDim], (*keys)[kMaxStateDim];
  float (*values)[kMaxStateDim];
  const float *decays, *rates;
};

/// The largest logit, and the sum of exp(logit - largest).
struct Softmax {
  float largest, total;
};

struct Kernels {
  std::string_view tier;
  int strip;  // outputs in a strip of a Matrix

  /// From F32, F16 or BF16. Reads and writes exactly `count`.
  void (*widen)(Format format, const std::byte* from, int count, float* to);
  /// One row of at most kChunk floats, as one of the Inputs structs.
  void (*encode)(Arithmetic arithmetic, const float* from, int count, std::byte* to);
  void (*linear)(const LinearTask& task);
  /// The weights of one output.
  void (*unpack_row)(const Matrix& matrix, int output, float* to);
  void (*norm)(const float* in, int width, const float* weight, const float* bias, float epsilon,
               bool centred, float* out);
  void (*map)(const MapTask& task);
  void (*rotate)(const float* in, const float* rotations, int head_dim, float* out);
  void (*store)(const float* key, const float* value, const CachedHead& head, std::byte* page, int token);
  void (*attend)(const AttentionTask& task);
  /// out[i] = the sum over t of rows[t][i] * weights[t * stride + i]
  void (*convolve)(std::span<const float* const> rows, const float* weights, int stride, int count,
                   float* out);
  void (*delta_rule)(const DeltaTask& task);

  // These four read and write exactly their spans.
  bool (*all_finite)(std::span<const float> values);
  Softmax (*softmax)(std::span<const float> logits);
  /// values = exp((values - largest) * factor)
  void (*exponentiate)(std::span<float> values, float largest, float factor);
  /// The first index from `first` on whose value is at least `floor`, or the size.
  int (*find_at_least)(std::span<const float> values, int first, float floor);
  /// Reads memory as fast as a thread can. The result only keeps the reads from being dropped.
  float (*stream)(std::span<const std::byte> memory);
};

/// Those that this processor can run, the best last.
const std::vector<Kernels>& supported_kernels();

}  // namespace plancha::cpu

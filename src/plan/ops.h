#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "plancha/kernel.h"

// The fused ops that models are written in. tests/backends/reference.cpp defines each one exactly.
namespace plancha {

/// A float32 matrix [rows, width]: an index into Plan::values. One op writes it, once.
using Value = int;
/// An index into Program::weights.
using Weight = int;

/// out = scale * tokens[token] + positions[position] + token_types[type]; tables are [count, width].
struct Embed {
  Value out;
  Weight tokens;
  float scale = 1;
  std::optional<Weight> positions, token_types;
};

/// RMS norm, or layer norm if `centred`.
struct Norm {
  Value in, out;
  Weight weight;
  std::optional<Weight> bias;
  float epsilon;
  bool centred = false;
};

enum class Activation { kNone, kSilu, kGelu, kGeluTanh, kRelu, kTanh };

/// out = activation([in * segment^T + bias, for each segment, side by side]) + residual.
/// If `gated`, two segments of one shape give activation(first) * second instead.
struct Linear {
  struct Segment {
    Weight matrix;  // [outputs, width of in]; segments may differ in format
    std::optional<Weight> bias;
  };
  Value in, out;
  std::vector<Segment> segments;  // one to three
  Activation activation = Activation::kNone;
  bool gated = false;
  std::optional<Value> residual;
};

/// Splits `in` into `heads` queries, then the cache layer's keys, then its values. Queries and keys get an
/// RMS norm a head and RoPE, which pairs element i with i + head_dim / 2. Keys and values go to the cache.
struct RopeStore {
  Value in;
  std::optional<Value> queries;  // [rows, heads * head_dim]; absent if heads is 0
  int heads;
  int cache_layer;
  bool rotate = false;  // by Batch::rotations
  std::optional<Weight> query_norm, key_norm;
  float epsilon = 0;
};

enum class Mask {
  kCausal,         // the span's keys up to the query's own, within the cache layer's window
  kBidirectional,  // all the span's keys
  kCross,          // the keys in the span's source pages
};

/// out = softmax(scale * queries * keys^T + bias) * values, a head at a time.
/// Head h reads the cache layer's head h / (heads / kv_heads).
struct Attention {
  Value queries, out;
  int heads;
  int cache_layer;
  Mask mask;
  float scale;
  /// [heads, 2 * reach + 1], at column reach + clamp(key's index - query's index, -reach, reach).
  std::optional<Weight> relative_bias;
};

enum class Pooling { kMean, kMax };

/// From a row a token to a row an output, pooled over the output's rows.
struct Select {
  Value in, out;
  Pooling pooling = Pooling::kMean;
};

/// Chooses a token for each output, by Batch::samplings. It leaves `logits` as they are.
struct Sample {
  Value logits;
};

/// out = kernel(inputs) * factor, all of one shape.
struct Custom {
  std::shared_ptr<const CustomKernel> kernel;
  std::array<float, kKernelParameters> parameters{};
  std::vector<Value> inputs;
  Value out;
  std::optional<Value> factor;
  bool bans = false;  // minus infinity becomes kBannedLogit, as Sample takes infinite logits for a fault

  Value input(size_t index) const { return inputs[index < inputs.size() ? index : 0]; }
};
constexpr float kBannedLogit = -1e30F;

using Op = std::variant<Embed, Norm, Linear, RopeStore, Attention, Select, Sample, Custom>;

std::vector<Value> reads(const Op& op);
std::optional<Value> writes(const Op& op);

}  // namespace plancha

#pragma once

#include <set>
#include <span>
#include <string>
#include <string_view>

#include "checkpoint/checkpoint.h"
#include "checkpoint/recipe.h"
#include "plan/program.h"

namespace plancha {

class Scope;

/// Writes a Program from a checkpoint's tensors. Each is declared with its shape where it is used, so that
/// one that is missing, misshapen or left over is an error.
class Builder {
 public:
  Builder(std::string model, Tensors tensors, std::optional<Recipe> recipe);

  Scope root();
  /// The base model, whose tensors a file may or may not put under `prefix`.
  Scope base(std::string_view prefix);
  /// Ops go to a new plan from here on. Returns its index.
  int begin_plan();
  int add_cache_layer(CacheLayer layer);
  /// With heads, its `channels` are worked out here.
  int add_state_layer(StateLayer layer);
  /// Tensors that are not the checkpoint's own, such as those of a sentence-transformers module.
  Scope adopt(std::string_view prefix, const Tensors& tensors);
  /// Tensors whose names hold any of these may stay unused.
  void allow_unused(std::initializer_list<std::string_view> fragments);
  Program finish();

 private:
  friend class Scope;

  std::string model_;
  Tensors tensors_;
  std::optional<Recipe> recipe_;
  std::set<std::string> used_;
  std::vector<std::string> optional_;
  Program program_;
};

/// A matrix's role for --quantize. One without a role keeps its format.
using Role = std::optional<WeightRole::Kind>;

using AnyActivation = std::variant<Activation, Custom>;

struct LinearOptions {
  bool bias = false;
  AnyActivation activation = Activation::kNone;
  bool gated = false;
  std::optional<Value> residual;
  bool transposed = false;  // stored [inputs, outputs], as GPT-2's Conv1D is
};

/// Picks or reorders a tensor's rows.
using TensorView = std::function<Tensor(const Tensor&)>;

struct Projection {
  std::string_view name;
  int64_t outputs;  // as stored
  Role role = WeightRole::kOther;
  TensorView view = std::identity();  // of the matrix and the bias
};

struct AttentionOptions {
  int heads;
  int cache_layer;
  Mask mask;
  std::optional<float> scale;  // by default 1 / sqrt(head_dim)
  // The rest are as in RopeStore and Attention.
  std::optional<int> rotary, query_rotary;
  std::optional<Weight> query_norm, key_norm;
  bool value_norm = false;
  float epsilon = 0;
  bool stores = true;
  std::optional<Weight> relative_bias;
  int radius = 0;
  float soft_cap = 0;
  std::optional<Weight> sinks;
  std::optional<Value> gate;
  bool sees_blocks = false;
};

/// A module of the model: names are relative to its path.
class Scope {
 public:
  Scope operator/(std::string_view name) const;
  /// "name.0" to "name.(count - 1)".
  std::vector<Scope> layers(std::string_view name, int count) const;
  int layer() const { return layer_; }
  /// This module, counted as a part of that layer.
  Scope beside(const Scope& layer) const;

  /// Whether there is a tensor of this name, or any under it.
  bool has(std::string_view name) const;
  /// A size of -1 in `shape` matches any.
  Tensor tensor(std::string_view name, const std::vector<int64_t>& shape) const;
  /// A tensor of one number, whatever its rank.
  float scalar(std::string_view name) const;
  Weight add(Tensor tensor, Role role = {}) const;
  Weight weight(std::string_view name, const std::vector<int64_t>& shape) const;
  int width(Value value) const;

  /// The plan's next input, with a row a token.
  Value input(int width) const;
  Value embed(Weight tokens, std::optional<Weight> positions = {}, std::optional<Weight> types = {}) const;
  // These three fill in the op's `out`.
  Value embed(Embed op) const;
  Value norm(Norm op) const;
  Value map(Map op) const;
  Value rms_norm(Weight weight, Value in, float epsilon) const;
  Value rms_norm(std::string_view name, Value in, float epsilon) const;
  Value layer_norm(std::string_view name, Value in, float epsilon) const;
  Value linear(Linear::Segment segment, Value in) const;
  Value linear(Linear op) const;  // likewise
  Value linear(std::initializer_list<Projection> projections, Value in,
               const LinearOptions& options = {}) const;
  /// Puts the keys and values that `in` holds in the cache.
  void store(Value in, int cache_layer) const;
  /// `in` holds queries, keys and values; only queries, if nothing is to be stored or for cross-attention.
  Value attention(Value in, const AttentionOptions& options) const;
  // These three fill in the op's `out` too.
  Value route(Route op) const;
  Value experts(Experts op) const;
  Value scan(Scan op) const;
  /// With kJoin, each output has `joined` rows.
  Value select(Value in, Pooling pooling = Pooling::kMean, int joined = 1) const;
  void sample(Value logits) const;
  Value custom(Custom op, Value in) const;

 private:
  friend class Builder;
  Scope(Builder& builder, std::string path) : builder_(&builder), path_(std::move(path)) {}

  Plan& plan() const { return builder_->program_.plans.back(); }
  Value new_value(Rows rows, int64_t width) const;
  Value like(Value other, int64_t width) const { return new_value(plan().values[other].rows, width); }
  void emit(Op op) const;

  Builder* builder_;
  std::string path_;  // empty, or ending in a dot
  int layer_ = -1, layers_ = 1;
};

}  // namespace plancha

#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "plancha/kernel.h"

// The fused ops that models are written in. tests/backends/reference.cpp defines each one exactly.
// An op lists its operands once; lifetimes, uploads, splitting and profiles all follow from that.
namespace plancha {

/// A float32 matrix [rows, width]: an index into Plan::values. One op writes it, once.
using Value = int;
/// An index into Program::weights.
using Weight = int;

enum class Operand {
  kRead,    // a Value
  kWrite,   // a Value
  kMatrix,  // a Weight to multiply by
  kStack,   // a Weight that holds a matrix for each expert
  kBias,    // a Weight that goes with a matrix
  kTable,   // a Weight to look rows up in
  kVector,  // a Weight that is read as floats
  kCache,   // an index into Program::cache_layers
  kState,   // an index into Program::state_layers
};
constexpr bool is_weight(Operand kind) { return kind >= Operand::kMatrix && kind <= Operand::kVector; }

/// out = scale * tokens[token] + positions[position] + token_types[type]; tables are [count, width].
struct Embed {
  Value out;
  Weight tokens;
  float scale = 1;
  std::optional<Weight> positions, token_types;
  bool on_host = false;  // `tokens` is huge and serves nothing else, so a GPU reads it from host memory

  static constexpr std::string_view name = "embed";
  void operands(auto&& visit) {
    visit(Operand::kWrite, out);
    visit(Operand::kTable, tokens, positions, token_types);
  }
};

/// out = scale * (norm(in) + residual), by RMS norm, or layer norm if `centred`.
struct Norm {
  Value in, out;
  Weight weight;
  std::optional<Weight> bias;
  float epsilon;
  bool centred = false;
  std::optional<Value> residual;
  float scale = 1;
  int parts = 1;  // of a row, each normed alone by the same weight; several are each a multiple of 4 wide

  /// Whether it is only a norm of whole rows, which a product can do as it reads them.
  bool is_plain() const { return !residual && scale == 1 && parts == 1; }

  static constexpr std::string_view name = "norm";
  void operands(auto&& visit) {
    visit(Operand::kRead, in, residual);
    visit(Operand::kWrite, out);
    visit(Operand::kVector, weight, bias);
  }
};

enum class Activation { kNone, kSilu, kGelu, kGeluTanh, kRelu, kTanh, kSigmoid };

/// out = scale * activation(in_scale * in) * vector * factor + addend, element by element.
/// A soft cap c is kTanh, with an in_scale of 1 / c and a scale of c.
struct Map {
  Value in, out;
  float in_scale = 1;
  Activation activation = Activation::kNone;
  float scale = 1;
  std::optional<Weight> vector;
  std::optional<Value> factor, addend;
  int factor_column = 0;          // where its columns start in a wider `factor`; a multiple of 4
  std::optional<Weight> columns;  // for each of out's, the one of `in` that it reads

  static constexpr std::string_view name = "map";
  void operands(auto&& visit) {
    visit(Operand::kRead, in, factor, addend);
    visit(Operand::kWrite, out);
    visit(Operand::kVector, vector, columns);
  }
};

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

  static constexpr std::string_view name = "linear";
  void operands(auto&& visit) {
    visit(Operand::kRead, in, residual);
    visit(Operand::kWrite, out);
    for (Segment& segment : segments) {
      visit(Operand::kMatrix, segment.matrix);
      visit(Operand::kBias, segment.bias);
    }
  }
};

/// Where things lie in a row of a route, which is floats: the chosen experts' numbers, then their weights,
/// then the shared expert's weight.
struct RouteRow {
  int chosen;

  constexpr int weight(int slot) const { return chosen + slot; }
  constexpr int shared_weight() const { return 2 * chosen; }
  constexpr int width() const { return (2 * chosen + 4) / 4 * 4; }  // the rest is zeros
};
constexpr int kMaxExperts = 1024, kMaxChosenExperts = 32;

/// Picks each row's experts, in float32 at every precision: a flipped choice is a large error.
///
/// score = softmax or sigmoid of (in * router^T + bias). Those with the highest score + selection_bias are
/// chosen, best first, and the lower number on a tie; a row that is not finite still gets valid numbers.
/// weight = score * expert_scales[expert], divided by the sum of the chosen scores if it `normalises`.
/// The shared expert's weight is sigmoid(in * shared_gate^T), or 1.
struct Route {
  enum class Scoring { kSoftmax, kSigmoid };
  Value in, out;
  Weight router;  // [experts, width of in]
  int chosen;
  Scoring scoring = Scoring::kSoftmax;
  bool normalises = false;
  std::optional<Weight> bias, selection_bias, expert_scales;  // [experts]
  std::optional<Weight> shared_gate;                          // [width of in]

  static constexpr std::string_view name = "route";
  void operands(auto&& visit) {
    visit(Operand::kRead, in);
    visit(Operand::kWrite, out);
    visit(Operand::kVector, router, bias, selection_bias, expert_scales, shared_gate);
  }
};

/// out = sum of weight * down(hidden) over a row's slots in order, + shared weight * shared + residual, where
/// hidden = activation(gate(in)) * up(in), or activation(up(in)) with no gate, by the slot's own expert.
/// A slot whose expert is -1 adds nothing. The hidden rows are the back end's own, to sort and narrow.
///
/// A `limit` makes it gpt-oss's: with g = min(gate, limit) and u = clamp(up, -limit, limit),
/// hidden = g * sigmoid(kLimitedGateSlope * g) * (u + 1).
struct Experts {
  struct Stack {
    Weight matrix;               // [count * outputs, inputs], expert after expert; each in any format
    std::optional<Weight> bias;  // [count * outputs]
  };
  Value in, route, out;
  int count, chosen;
  std::optional<Stack> gate;
  Stack up, down;
  Activation activation = Activation::kNone;
  float limit = 0;
  std::optional<Value> shared, residual;

  static constexpr std::string_view name = "experts";
  void operands(auto&& visit) {
    visit(Operand::kRead, in, route, shared, residual);
    visit(Operand::kWrite, out);
    for (Stack* stack : {gate ? &*gate : nullptr, &up, &down}) {
      if (!stack) continue;
      visit(Operand::kStack, stack->matrix);
      visit(Operand::kVector, stack->bias);
    }
  }
};
constexpr float kLimitedGateSlope = 1.702F;

/// Splits `in` into `heads` queries, then the cache layer's keys, then its values. Queries and keys get an
/// RMS norm a head and RoPE, which pairs element i with i + head_dim / 2. Keys and values go to the cache.
/// Other pairings, and heads that rotate in part, come from reordering the projections' rows at loading.
struct RopeStore {
  Value in;
  std::optional<Value> queries;  // [rows, heads * head_dim]; absent if heads is 0
  int heads;
  int cache_layer;
  std::optional<int> rotary;  // a table of Batch::rotations
  std::optional<Weight> query_norm, key_norm;
  float epsilon = 0;
  std::optional<int> query_rotary;  // in place of `rotary` for the queries, as where positions scale them
  bool value_norm = false;          // an RMS norm with no weight
  bool stores = true;               // if not, `in` has only queries, for keys that an earlier op has stored

  /// Whether the keys and values go to the cache as they are.
  bool only_copies() const { return stores && !rotary && !key_norm && !value_norm; }

  static constexpr std::string_view name = "rope_store";
  void operands(auto&& visit) {
    visit(Operand::kRead, in);
    visit(Operand::kWrite, queries);
    visit(Operand::kVector, query_norm, key_norm);
    visit(Operand::kCache, cache_layer);
  }
};

enum class Mask {
  kCausal,         // the span's keys up to the query's own, within the cache layer's window
  kBidirectional,  // all the span's keys
  kCross,          // the keys in the span's source pages
};

/// out = softmax(cap(scale * queries * keys^T) + bias) * values * sigmoid(gate), a head at a time.
/// Head h reads the cache layer's head h / (heads / kv_heads).
struct Attention {
  Value queries, out;
  int heads;
  int cache_layer;
  Mask mask;
  float scale;
  /// [heads, 2 * reach + 1], at column reach + clamp(key's index - query's index, -reach, reach).
  std::optional<Weight> relative_bias;
  int radius = 0;               // with kBidirectional, how far a query sees each way; 0 for no limit
  float soft_cap = 0;           // cap(x) = soft_cap * tanh(x / soft_cap); 0 for none
  std::optional<Weight> sinks;  // [heads]: a score that joins the softmax and has no value
  std::optional<Value> gate;    // as wide as `out`
  bool sees_blocks = false;     // with kCausal, a query in one of Span::blocks sees on to that block's end

  /// The keys that a query sees up to its own, or 0 for all.
  int window(int cache_window) const {
    return mask == Mask::kCausal ? cache_window : radius != 0 ? radius + 1 : 0;
  }

  static constexpr std::string_view name = "attention";
  void operands(auto&& visit) {
    visit(Operand::kRead, queries, gate);
    visit(Operand::kWrite, out);
    visit(Operand::kVector, relative_bias, sinks);
    visit(Operand::kCache, cache_layer);
  }
};

/// A short causal convolution of each channel, with what the sequence's state holds of the rows before.
///
/// In a layer with no heads, `in` is b, c and x side by side, and out = c * convolution(b * x).
///
/// In one with heads, `in` is queries, keys, values, gates as wide as the values, and then b and a, with a
/// column for each value head. The first three are convolved and go through SiLU. Queries and keys are
/// divided by sqrt(their squares' sum + 1e-6), and queries by sqrt(key_dim) too. Each value head then follows
/// the gated delta rule, with a matrix S of [key_dim, value_dim]:
///     S *= exp(decay_rate * softplus(a + decay_bias));  S += key * sigmoid(b) * (value - key^T S)^T
///     out = RMS norm(query^T S) * norm * SiLU(gate)
struct Scan {
  Value in, out;
  int state_layer;
  Weight convolution;                            // [channels, taps]; the last tap meets the row itself
  std::optional<Weight> decay_rate, decay_bias;  // [value_heads]; the rate is negative
  std::optional<Weight> norm;                    // [value_dim]
  float epsilon = 0;
  bool tiled = false;  // value head h has key head h % key_heads, not h / (value_heads / key_heads)

  static constexpr std::string_view name = "scan";
  void operands(auto&& visit) {
    visit(Operand::kRead, in);
    visit(Operand::kWrite, out);
    visit(Operand::kVector, convolution, decay_rate, decay_bias, norm);
    visit(Operand::kState, state_layer);
  }
};

enum class Pooling {
  kMean,
  kMax,
  kJoin,  // side by side: every output has as many rows as `out` is wider than `in`
};

/// From a row a token to a row an output, pooled over the output's rows.
struct Select {
  Value in, out;
  Pooling pooling = Pooling::kMean;

  static constexpr std::string_view name = "select";
  void operands(auto&& visit) {
    visit(Operand::kRead, in);
    visit(Operand::kWrite, out);
  }
};

/// Chooses a token for each output, by Batch::samplings. It leaves `logits` as they are.
struct Sample {
  Value logits;

  static constexpr std::string_view name = "sample";
  void operands(auto&& visit) { visit(Operand::kRead, logits); }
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

  static constexpr std::string_view name = "custom";
  void operands(auto&& visit) {
    for (Value& value : inputs) visit(Operand::kRead, value);
    visit(Operand::kRead, factor);
    visit(Operand::kWrite, out);
  }
};
constexpr float kBannedLogit = -1e30F;

using Op = std::variant<Embed, Norm, Map, Linear, Route, Experts, RopeStore, Attention, Scan, Select, Sample,
                        Custom>;

using OperandVisitor = std::function<void(Operand kind, int& index)>;
/// Calls `visit` with each operand that the op has, which it may renumber.
void edit_operands(Op& op, const OperandVisitor& visit);
void visit_operands(const Op& op, const std::function<void(Operand kind, int index)>& visit);

std::vector<int> operands(const Op& op, Operand kind);
inline std::vector<Value> reads(const Op& op) { return operands(op, Operand::kRead); }
std::optional<Value> writes(const Op& op);
std::string_view name_of(const Op& op);

}  // namespace plancha

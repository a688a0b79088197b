#include <algorithm>
#include <cmath>

#include "backends/cpu/step.h"

namespace plancha::cpu {
namespace {

constexpr int kScanTokens = 32;  // at a time
constexpr int kHistoryFloats = 3 * kMaxStateDim + kSlackFloats;
static_assert(StateLayer::kRunChannels <= 3 * kMaxStateDim);

/// One piece of one span. Its *tokens* are the accepted guesses and then the span's rows. Its *inputs* are
/// those with the convolution's tail before them, each as a row of history.
class PieceScan {
 public:
  PieceScan(const Step& step, const Scan& op, const Span& span, int first_row, int piece)
      : step_(step),
        op_(op),
        layer_(step.cache.state_layer(op.state_layer)),
        span_(span),
        first_row_(first_row),
        piece_(piece),
        from_(step.cache.piece(span.read_state, op.state_layer, piece)),
        to_(step.cache.piece(span.write_state, op.state_layer, piece)) {
    const int key_dim = layer_.key_dim, value_dim = layer_.value_dim;
    if (layer_.value_heads == 0) {
      const int first = piece * StateLayer::kRunChannels;
      parts_[0] = {first, std::min(StateLayer::kRunChannels, layer_.channels - first)};
    } else {
      const int key_head =
          op.tiled ? piece % layer_.key_heads : piece / (layer_.value_heads / layer_.key_heads);
      parts_ = {{{key_head * key_dim, key_dim},
                 {(layer_.key_heads + key_head) * key_dim, key_dim},
                 {2 * layer_.key_heads * key_dim + piece * value_dim, value_dim}}};
    }
    const float* convolution = step.weights.floats(op.convolution);
    int channel = 0;
    for (const auto [first, count] : parts_)
      for (int i = first; i < first + count; ++i, ++channel)
        for (int tap = 0; tap < layer_.taps; ++tap) taps_[tap][channel] = convolution[i * layer_.taps + tap];
  }

  void run() {
    const int tail = layer_.taps - 1, tokens = span_.accepted + span_.length,
              decided = tokens - span_.guesses;
    from_ ? std::copy_n(from_, layer_.matrix_floats(), matrix_)
          : std::fill_n(matrix_, layer_.matrix_floats(), 0);
    for (int first = 0; first < tokens;) {
      const int count = std::min(kScanTokens, (first < decided ? decided : tokens) - first);
      for (int i = 0; i < tail + count; ++i) read_input(first + i, inputs_[i]);
      layer_.value_heads == 0 ? gate_convolution(first, count) : follow_delta_rule(first, count);
      first += count;
      if (first == decided && to_) std::copy_n(matrix_, layer_.matrix_floats(), to_);
    }
    for (int i = 0; to_ && i < tail + span_.guesses; ++i)
      read_input(decided + i, to_ + layer_.matrix_floats() + i * layer_.history_floats());
  }

 private:
  struct Part {
    int first = 0, count = 0;  // channels
  };

  int row_of(int token) const { return first_row_ + token - span_.accepted; }

  void read_input(int index, float* to) const {
    const int token = index - (layer_.taps - 1), floats = layer_.history_floats();
    if (token < span_.accepted) {
      from_ ? std::copy_n(from_ + layer_.matrix_floats() + index * floats, floats, to)
            : std::fill_n(to, floats, 0);
      return;
    }
    const float* in = step_.row(op_.in, row_of(token));
    if (layer_.value_heads == 0)
      return multiply(in + parts_[0].first, in + 2 * layer_.channels + parts_[0].first, to);
    for (const auto [first, count] : parts_) to = std::copy_n(in + first, count, to);
    in += layer_.channels + layer_.output_width() + piece_;
    to[0] = in[0], to[1] = in[layer_.value_heads];
  }

  void multiply(const float* a, const float* b, float* out) const {
    step_.kernels.map({a, out, parts_[0].count, 1, Activation::kNone, 1, nullptr, b});
  }

  // Of the channels [first, first + count) of the piece, for a token among those at hand.
  void convolve(int token, int first, int count, float* out) const {
    std::array<const float*, kMaxTaps> rows{};
    for (int tap = 0; tap < layer_.taps; ++tap) rows[tap] = inputs_[token + tap] + first;
    step_.kernels.convolve(std::span(rows).first(layer_.taps), taps_[0] + first, kHistoryFloats, count, out);
  }

  void gate_convolution(int first, int count) {
    for (int i = std::max(span_.accepted - first, 0); i < count; ++i) {
      float sums[kHistoryFloats] = {};
      convolve(i, 0, parts_[0].count, sums);
      const int row = row_of(first + i);
      multiply(sums, step_.row(op_.in, row) + layer_.channels + parts_[0].first,
               step_.row(op_.out, row) + parts_[0].first);
    }
  }

  void follow_delta_rule(int first, int count) {
    const Kernels& kernels = step_.kernels;
    const int key_dim = layer_.key_dim, value_dim = layer_.value_dim;
    static const std::vector<float> ones(kMaxStateDim + kSlackFloats, 1);
    float decays[kScanTokens], rates[kScanTokens];
    for (int i = 0; i < count; ++i) {
      for (int part = 0; part < 3; ++part) {
        float* x = parts_of_tokens_[part][i];
        std::fill_n(x, kMaxStateDim, 0);
        convolve(i, part * key_dim, parts_[part].count, x);
        kernels.map({x, x, parts_[part].count, 1, Activation::kSilu, 1});
        if (part == 2) break;
        // An RMS norm is an L2 norm times the root of the width.
        kernels.norm(x, key_dim, ones.data(), nullptr, 1e-6F / float(key_dim), false, x);
        kernels.map({x, x, key_dim, 1, Activation::kNone,
                     part == 0 ? 1 / float(key_dim) : 1 / std::sqrt(float(key_dim))});
      }
      const float* gates = inputs_[i + layer_.taps - 1] + 2 * key_dim + value_dim;
      const float a = gates[1] + step_.weights.floats(op_.decay_bias)[piece_];
      const float decay =
          std::exp(step_.weights.floats(op_.decay_rate)[piece_] * (a > 20 ? a : std::log1p(std::exp(a))));
      decays[i] = decay < 1e-15F ? 0 : decay;  // or the matrix fills with subnormal numbers, which are slow
      rates[i] = 1 / (1 + std::exp(-gates[0]));
    }
    auto& [queries, keys, values] = parts_of_tokens_;
    kernels.delta_rule({matrix_, key_dim, value_dim, count, queries, keys, values, decays, rates});
    for (int i = std::max(span_.accepted - first, 0); i < count; ++i) {
      const int row = row_of(first + i), column = piece_ * value_dim;
      kernels.norm(values[i], value_dim, step_.weights.floats(op_.norm), nullptr, op_.epsilon, false,
                   values[i]);
      kernels.map({step_.row(op_.in, row) + layer_.channels + column, step_.row(op_.out, row) + column,
                   value_dim, 1, Activation::kSilu, 1, nullptr, values[i]});
    }
  }

  const Step& step_;
  const Scan& op_;
  const StateLayer& layer_;
  const Span& span_;
  const int first_row_, piece_;
  const float* from_;
  float* to_;
  std::array<Part, 3> parts_;  // queries, keys and values; or one run
  alignas(64) float matrix_[kMaxStateDim * kMaxStateDim];
  alignas(64) float parts_of_tokens_[3][kScanTokens][kMaxStateDim];
  float taps_[kMaxTaps][kHistoryFloats] = {}, inputs_[kMaxTaps - 1 + kScanTokens][kHistoryFloats];
};

}  // namespace

void Step::operator()(const Scan& op) const {
  const int pieces = cache.state_layer(op.state_layer).pieces();
  std::vector<int> first_rows = {0};
  for (const Span& span : batch.spans) first_rows.push_back(first_rows.back() + span.length);
  pool.run(int(batch.spans.size()) * pieces, [&](int task) {
    PieceScan(*this, op, batch.spans[task / pieces], first_rows[task / pieces], task % pieces).run();
  });
}

}  // namespace plancha::cpu

#include "backends/reference.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <limits>
#include <map>
#include <numbers>
#include <numeric>

#include "base/parallel.h"
#include "plan/noise.h"

namespace plancha::test {
namespace {

using Row = std::vector<double>;
using Matrix = std::vector<Row>;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

double activate(Activation activation, double x) {
  switch (activation) {
    case Activation::kNone:
      return x;
    case Activation::kSilu:
      return x / (1 + std::exp(-x));
    case Activation::kGelu:
      return x * std::erfc(-x / std::numbers::sqrt2) / 2;
    case Activation::kGeluTanh:
      return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
    case Activation::kRelu:
      return x < 0 ? 0 : x;
    case Activation::kTanh:
      return std::tanh(x);
    case Activation::kSigmoid:
      return 1 / (1 + std::exp(-x));
  }
  return x;
}

void normalise(std::span<double> row, std::span<const float> weight, double epsilon, bool centred) {
  const double mean = centred ? std::accumulate(row.begin(), row.end(), 0.0) / double(row.size()) : 0;
  double variance = 0;
  for (const double x : row) variance += (x - mean) * (x - mean) / double(row.size());
  for (size_t i = 0; i < row.size(); ++i)
    row[i] = (row[i] - mean) / std::sqrt(variance + epsilon) * weight[i];
}

Row softmax(Row scores) {
  const double largest = *std::max_element(scores.begin(), scores.end());
  double total = 0;
  for (double& score : scores) total += score = std::exp(score - largest);
  for (double& score : scores) score /= total;
  return scores;
}

class Reference : public Runner {
 public:
  explicit Reference(const Program& program) : program_(program) {
    for (const Tensor& tensor : program.weights) weights_.push_back(tensor.to_floats());
  }

  int64_t page_bytes() const override { return layout().bytes; }
  int state_pages() const override { return layout().state_pages; }
  void grow_cache(int pages) override {
    cache_.resize(std::max<size_t>(pages, cache_.size()), Page(program_.cache_layers.size()));
  }
  std::vector<OpTime> profile(bool /*enabled*/) override { return {}; }

  void submit(Batch batch) override {
    batch_ = std::move(batch);
    for (int32_t& token : batch_.tokens)
      if (token < 0) token = std::max(choices_.at(-1 - token).chosen.token, 0);
    choices_.clear();
    places_.clear();
    for (const Span& span : batch_.spans)
      for (int i = 0; i < span.length; ++i) places_.push_back({&span, span.start + i});
    for (const auto [from, to] : batch_.page_copies) cache_.at(to) = cache_.at(from);

    const Plan& plan = program_.plans.at(batch_.plan);
    values_.clear();
    for (const auto [rows, width] : plan.values)
      values_.emplace_back(rows == Rows::kTokens ? batch_.tokens.size() : batch_.outputs.size(), Row(width));
    for (size_t i = 0; i < plan.inputs.size(); ++i) {
      size_t next = 0;
      for (Row& row : values_[plan.inputs[i]])
        for (double& x : row) x = batch_.inputs.at(i).at(next++);
    }
    for (const Op& op : plan.ops) std::visit([this](const auto& kind) { run(kind); }, op);

    StepResult& result = results_.emplace_back(StepResult{.choices = choices_});
    for (const Value value : batch_.wanted) {
      std::vector<float>& flat = result.values.emplace_back();
      for (const Row& row : values_[value]) flat.insert(flat.end(), row.begin(), row.end());
    }
  }

  StepResult wait() override {
    StepResult result = std::move(results_.front());
    results_.pop_front();
    return result;
  }

 private:
  /// [cache layer][token]: the keys of every head, then the values. Empty until written.
  using Page = std::vector<std::array<Row, kPageTokens>>;
  struct Place {
    const Span* span;
    int index;
  };

  /// A state layer of one sequence: each head's matrix, and the rows of `in` that a later span may need.
  struct State {
    Matrix matrices, tail, undecided;
  };

  PageLayout layout() const {
    const auto head_bytes = [](const CacheLayer& layer) {
      return int64_t(2 * sizeof(double)) * kPageTokens * layer.head_dim;
    };
    return {program_.cache_layers, head_bytes, program_.state_layers};
  }

  Row& entry(const std::vector<int>& pages, int layer, int index) {
    return cache_.at(pages.at(index / kPageTokens))[layer][index % kPageTokens];
  }

  /// Calls compute(row of `value`, its number). Only large values are worth the threads.
  void for_rows(Value value, const std::function<void(Row&, int64_t)>& compute) {
    Matrix& rows = values_[value];
    if (!rows.empty() && rows[0].size() >= 1024)
      return parallel_for(int64_t(rows.size()), [&](int64_t r) { compute(rows[r], r); });
    for (size_t r = 0; r < rows.size(); ++r) compute(rows[r], int64_t(r));
  }

  void run(const Embed& op) {
    for_rows(op.out, [&](Row& out, int64_t r) {
      for (size_t i = 0; i < out.size(); ++i) {
        out[i] = double(op.scale) * weights_[op.tokens].at(batch_.tokens[r] * out.size() + i);
        if (op.positions) out[i] += weights_[*op.positions].at(batch_.positions[r] * out.size() + i);
        if (op.token_types) out[i] += weights_[*op.token_types].at(batch_.token_types[r] * out.size() + i);
      }
    });
  }

  void run(const Norm& op) {
    for_rows(op.out, [&](Row& out, int64_t r) {
      out = values_[op.in][r];
      const size_t part = out.size() / op.parts;
      for (size_t first = 0; first < out.size(); first += part)
        normalise(std::span(out).subspan(first, part), weights_[op.weight], op.epsilon, op.centred);
      for (size_t i = 0; i < out.size(); ++i) {
        if (op.bias) out[i] += weights_[*op.bias][i % part];
        if (op.residual) out[i] += values_[*op.residual][r][i];
        out[i] *= op.scale;
      }
    });
  }

  void run(const Map& op) {
    for_rows(op.out, [&](Row& out, int64_t r) {
      for (size_t i = 0; i < out.size(); ++i) {
        const size_t column = op.columns ? size_t(weights_[*op.columns][i]) : i;
        out[i] = op.scale * activate(op.activation, op.in_scale * values_[op.in][r][column]);
        if (op.vector) out[i] *= weights_[*op.vector][i];
        if (op.factor) out[i] *= values_[*op.factor][r].at(op.factor_column + i);
        if (op.addend) out[i] += values_[*op.addend][r][i];
      }
    });
  }

  void run(const Linear& op) {
    for_rows(op.out, [&](Row& out, int64_t r) {
      const Row& in = values_[op.in][r];
      Row sums;
      for (const auto& [matrix, bias] : op.segments) {
        for (size_t n = 0; n * in.size() < weights_[matrix].size(); ++n) {
          const double start = bias ? weights_[*bias][n] : 0;
          sums.push_back(std::inner_product(in.begin(), in.end(), &weights_[matrix][n * in.size()], start));
        }
      }
      for (size_t i = 0; i < out.size(); ++i) {
        out[i] = activate(op.activation, sums.at(i)) * (op.gated ? sums.at(out.size() + i) : 1);
        if (op.residual) out[i] += values_[*op.residual][r][i];
      }
    });
  }

  /// `in` times `count` rows of a matrix, from `first` on.
  Row multiply(const Row& in, Weight matrix, std::optional<Weight> bias, size_t first, size_t count) const {
    Row out(count);
    for (size_t i = 0; i < count; ++i)
      out[i] = std::inner_product(in.begin(), in.end(), &weights_[matrix].at((first + i) * in.size()),
                                  bias ? double(weights_[*bias].at(first + i)) : 0.0);
    return out;
  }

  void run(const Route& op) {
    for_rows(op.out, [&](Row& out, int64_t r) {
      const Row& in = values_[op.in][r];
      Row scores = multiply(in, op.router, op.bias, 0, weights_[op.router].size() / in.size());
      if (op.scoring == Route::Scoring::kSoftmax)
        scores = softmax(scores);
      else
        for (double& score : scores) score = activate(Activation::kSigmoid, score);
      std::vector<int> order(scores.size());
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, std::greater(), [&](int expert) {
        return scores[expert] + (op.selection_bias ? weights_[*op.selection_bias][expert] : 0);
      });
      order.resize(op.chosen);
      double total = 0;
      for (const int expert : order) total += scores[expert];
      const RouteRow row{op.chosen};
      for (int slot = 0; slot < op.chosen; ++slot) {
        const int expert = order[slot];
        out[slot] = expert;
        out[row.weight(slot)] = scores[expert] / (op.normalises ? total : 1) *
                                (op.expert_scales ? weights_[*op.expert_scales][expert] : 1);
      }
      out[row.shared_weight()] =
          op.shared_gate ? activate(Activation::kSigmoid, multiply(in, *op.shared_gate, {}, 0, 1)[0]) : 1;
    });
  }

  Row expert_output(const Experts& op, const Row& in, int expert) const {
    const auto product = [&](const Experts::Stack& stack, const Row& row) {
      const size_t outputs = program_.weights[stack.matrix].rows() / op.count;
      return multiply(row, stack.matrix, stack.bias, expert * outputs, outputs);
    };
    Row hidden = product(op.up, in);
    const Row gates = op.gate ? product(*op.gate, in) : Row();
    for (size_t i = 0; i < hidden.size(); ++i) {
      if (const double limit = op.limit; limit != 0) {
        const double gate = std::min(gates[i], limit);
        hidden[i] = gate * activate(Activation::kSigmoid, kLimitedGateSlope * gate) *
                    (std::clamp(hidden[i], -limit, limit) + 1);
      } else {
        hidden[i] =
            op.gate ? activate(op.activation, gates[i]) * hidden[i] : activate(op.activation, hidden[i]);
      }
    }
    return product(op.down, hidden);
  }

  void run(const Experts& op) {
    for_rows(op.out, [&](Row& out, int64_t r) {
      const Row& route = values_[op.route][r];
      const RouteRow row{op.chosen};
      const auto add = [&](const Row& term, double weight) {
        for (size_t i = 0; i < out.size(); ++i) out[i] += weight * term[i];
      };
      for (int slot = 0; slot < op.chosen; ++slot)
        if (route[slot] >= 0)
          add(expert_output(op, values_[op.in][r], int(route[slot])), route[row.weight(slot)]);
      if (op.shared) add(values_[*op.shared][r], route[row.shared_weight()]);
      if (op.residual) add(values_[*op.residual][r], 1);
    });
  }

  void run(const RopeStore& op) {
    const CacheLayer& layer = program_.cache_layers[op.cache_layer];
    const int dim = layer.head_dim, kv_heads = op.stores ? layer.kv_heads : 0;
    for (size_t r = 0; r < places_.size(); ++r) {
      Row row = values_[op.in][r];
      for (int head = 0; head < op.heads + 2 * kv_heads; ++head) {
        const std::span<double> x = std::span(row).subspan(size_t(head) * dim, dim);
        if (head >= op.heads + kv_heads) {
          if (op.value_norm) normalise(x, std::vector<float>(dim, 1), op.epsilon, false);
          continue;
        }
        if (const auto norm = head < op.heads ? op.query_norm : op.key_norm)
          normalise(x, weights_[*norm], op.epsilon, false);
        const auto rotary = head < op.heads && op.query_rotary ? op.query_rotary : op.rotary;
        for (int i = 0, j = dim / 2; rotary && j < dim; ++i, ++j) {
          const std::vector<float>& table = batch_.rotations.at(*rotary);
          const double cos = table.at(r * dim + i), sin = table.at(r * dim + j);
          std::tie(x[i], x[j]) = std::pair(x[i] * cos - x[j] * sin, x[j] * cos + x[i] * sin);
        }
      }
      const auto keys = row.begin() + ptrdiff_t(op.heads) * dim;
      if (op.queries) values_[*op.queries][r].assign(row.begin(), keys);
      if (op.stores)
        entry(places_[r].span->pages.at(layer.group), op.cache_layer, places_[r].index)
            .assign(keys, row.end());
    }
  }

  void run(const Attention& op) {
    const CacheLayer& layer = program_.cache_layers[op.cache_layer];
    const int64_t dim = layer.head_dim;
    for_rows(op.out, [&](Row& out, int64_t r) {
      const auto [span, query] = places_[r];
      int first = 0, end = op.mask == Mask::kCross ? span->source_length : span->start + span->length;
      if (op.mask == Mask::kCausal) {
        if (layer.window) first = std::max(query + 1 - layer.window, 0);
        end = std::max(query + 1, op.sees_blocks ? span->block_end(query) : 0);
      } else if (op.radius) {
        first = std::max(query - op.radius, 0);
        end = std::min(query + op.radius + 1, end);
      }
      const std::vector<int>& pages =
          op.mask == Mask::kCross ? span->source_pages : span->pages.at(layer.group);
      for (int head = 0; head < op.heads; ++head) {
        const int64_t kv_head = head / (op.heads / layer.kv_heads);
        const double* q = &values_[op.queries][r][head * dim];
        Row scores;
        for (int key = first; key < end; ++key) {
          const double* k = &entry(pages, op.cache_layer, key).at(kv_head * dim);
          scores.push_back(op.scale * std::inner_product(q, q + dim, k, 0.0));
          if (op.soft_cap != 0) scores.back() = op.soft_cap * std::tanh(scores.back() / op.soft_cap);
          if (!op.relative_bias) continue;
          const int columns = int(weights_[*op.relative_bias].size()) / op.heads, reach = columns / 2;
          scores.back() +=
              weights_[*op.relative_bias][head * columns + reach + std::clamp(key - query, -reach, reach)];
        }
        if (op.sinks) scores.push_back(weights_[*op.sinks][head]);
        const Row shares = softmax(scores);
        for (int key = first; key < end; ++key) {
          const double* v = &entry(pages, op.cache_layer, key).at((layer.kv_heads + kv_head) * dim);
          for (int i = 0; i < dim; ++i) out[head * dim + i] += shares[key - first] * v[i];
        }
      }
      for (size_t i = 0; op.gate && i < out.size(); ++i)
        out[i] *= activate(Activation::kSigmoid, values_[*op.gate][r][i]);
    });
  }

  /// The result for the last of the rows in `state.tail`.
  Row scan_row(const Scan& op, const StateLayer& layer, State& state) {
    const Row& in = state.tail.back();
    Row mixed(layer.channels);
    for (int i = 0; i < layer.channels; ++i) {
      for (int tap = 0; tap < layer.taps; ++tap) {
        const Row& row = state.tail[tap];
        mixed[i] += weights_[op.convolution][i * layer.taps + tap] * row[i] *
                    (layer.value_heads ? 1 : row[2 * layer.channels + i]);
      }
      mixed[i] =
          layer.value_heads ? activate(Activation::kSilu, mixed[i]) : mixed[i] * in[layer.channels + i];
    }
    if (layer.value_heads == 0) return mixed;

    const int keys = layer.key_dim, values = layer.value_dim;
    const auto unit = [&](int head) {
      Row x(mixed.begin() + head * keys, mixed.begin() + (head + 1) * keys);
      const double length = std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 1e-6));
      for (double& element : x) element /= length;
      return x;
    };
    Row out(layer.output_width());
    for (int head = 0; head < layer.value_heads; ++head) {
      const int key_head = op.tiled ? head % layer.key_heads : head / (layer.value_heads / layer.key_heads);
      const Row query = unit(key_head), key = unit(layer.key_heads + key_head);
      const double* b = &in[layer.channels + out.size() + head];
      const double a = b[layer.value_heads] + weights_[*op.decay_bias][head];
      Row& matrix = state.matrices[head];
      for (double& element : matrix)
        element *= std::exp(weights_[*op.decay_rate][head] * std::log1p(std::exp(a)));
      const std::span<double> result = std::span(out).subspan(size_t(head) * values, values);
      for (int v = 0; v < values; ++v) {
        double change = mixed[2 * layer.key_heads * keys + head * values + v];
        for (int k = 0; k < keys; ++k) change -= key[k] * matrix[k * values + v];
        for (int k = 0; k < keys; ++k) {
          matrix[k * values + v] += key[k] * change * activate(Activation::kSigmoid, *b);
          result[v] += query[k] / std::sqrt(keys) * matrix[k * values + v];
        }
      }
      normalise(result, weights_[*op.norm], op.epsilon, false);
      for (int v = 0; v < values; ++v)
        result[v] *= activate(Activation::kSilu, in[layer.channels + head * values + v]);
    }
    return out;
  }

  void run(const Scan& op) {
    const StateLayer& layer = program_.state_layers[op.state_layer];
    size_t r = 0;
    for (const Span& span : batch_.spans) {
      State state{Matrix(layer.value_heads, Row(size_t(layer.key_dim) * layer.value_dim)),
                  Matrix(layer.taps, Row(layer.input_width()))};
      if (!span.read_state.empty()) state = states_.at({span.read_state, op.state_layer});
      const auto take = [&](const Row& in) {
        state.tail.erase(state.tail.begin());
        state.tail.push_back(in);
        return scan_row(op, layer, state);
      };
      for (int i = 0; i < span.accepted; ++i) take(state.undecided.at(i));
      for (int i = 0; i < span.length; ++i, ++r) {
        values_[op.out][r] = take(values_[op.in][r]);
        if (i + 1 != span.length - span.guesses || span.write_state.empty()) continue;
        const auto next = values_[op.in].begin() + ptrdiff_t(r) + 1;
        state.undecided.assign(next, next + span.guesses);
        states_[{span.write_state, op.state_layer}] = state;
      }
    }
  }

  void run(const Custom& op) {
    for_rows(op.out, [&](Row& out, int64_t r) {
      const auto floats = [&](int i) {
        return std::vector<float>(values_[op.input(i)][r].begin(), values_[op.input(i)][r].end());
      };
      std::vector<float> result(out.size());
      op.kernel->cpu({floats(0).data(), floats(1).data(), floats(2).data(), result.data(), 1, std::ssize(out),
                      op.parameters});
      for (size_t i = 0; i < out.size(); ++i)
        out[i] = (op.bans && result[i] == -kInfinity ? kBannedLogit : result[i]) *
                 (op.factor ? values_[*op.factor][r][i] : 1);
    });
  }

  void run(const Select& op) {
    for_rows(op.out, [&](Row& out, int64_t r) {
      const auto [first, count] = batch_.outputs[r];
      for (size_t i = 0; i < out.size(); ++i) {
        if (const size_t width = values_[op.in][first].size(); op.pooling == Pooling::kJoin) {
          out[i] = values_[op.in].at(first + i / width)[i % width];
          continue;
        }
        double sum = 0, largest = -kInfinity;
        for (int row = first; row < first + count; ++row) {
          sum += values_[op.in][row][i];
          largest = std::max(largest, values_[op.in][row][i]);
        }
        out[i] = op.pooling == Pooling::kMean ? sum / count : largest;
      }
    });
  }

  void run(const Sample& op) {
    for (size_t r = 0; r < batch_.samplings.size(); ++r) {
      const Row& logits = values_[op.logits][r];
      choices_.push_back(
          reference_choice(std::vector<float>(logits.begin(), logits.end()), batch_.samplings[r]));
    }
  }

  Program program_;
  std::vector<std::vector<float>> weights_;
  std::vector<Page> cache_;
  std::map<std::pair<std::vector<int>, int>, State> states_;  // by their pages and layer
  std::deque<StepResult> results_;
  // Of the latest step:
  Batch batch_;
  std::vector<Place> places_;  // a row each
  std::vector<Matrix> values_;
  std::vector<Choice> choices_;
};

}  // namespace

std::unique_ptr<Runner> load_reference(const Program& program) {
  return std::make_unique<Reference>(program);
}

Choice reference_choice(std::span<const float> logits, const Sampling& sampling) {
  Choice choice{.chosen = {-1, 0}};
  if (!std::all_of(logits.begin(), logits.end(), [](float x) { return std::isfinite(x); })) return choice;
  Row scores(logits.begin(), logits.end());
  for (const auto [token, penalty, bias] : sampling.adjustments)
    scores[token] = (logits[token] < 0 ? logits[token] * penalty : logits[token] / penalty) + bias;

  std::vector<int> kept;  // likeliest first
  for (int token = 0; token < int(scores.size()); ++token) {
    const bool allowed = sampling.allowed.empty() || (sampling.allowed.at(token / 32) >> token % 32 & 1);
    if (allowed && scores[token] > -kInfinity) kept.push_back(token);
  }
  if (kept.empty()) return choice;
  std::stable_sort(kept.begin(), kept.end(), [&](int a, int b) { return scores[a] > scores[b]; });

  const auto probabilities = [&](double temperature) {
    Row scaled;
    for (const int token : kept) scaled.push_back(scores[token] / temperature);
    return softmax(scaled);
  };
  const double normaliser = scores[kept[0]] - std::log(probabilities(1)[0]);
  const auto candidate = [&](int token) { return Candidate{token, float(scores[token] - normaliser)}; };
  for (int i = 0; i < std::min(sampling.alternatives, int(kept.size())); ++i)
    choice.alternatives.push_back(candidate(kept[i]));
  choice.chosen = candidate(kept[0]);
  if (sampling.temperature == 0) return choice;

  const auto keep_first = [&](size_t count) {
    const double last = scores[kept[std::clamp<size_t>(count, 1, kept.size()) - 1]];
    std::erase_if(kept, [&](int token) { return scores[token] < last; });
  };
  if (sampling.top_k > 0) keep_first(sampling.top_k);
  if (sampling.top_p < 1) {
    const Row shares = probabilities(sampling.temperature);
    size_t count = 0;
    for (double mass = 0; count < shares.size() && mass < sampling.top_p;) mass += shares[count++];
    keep_first(count);
  }
  const Row shares = probabilities(sampling.temperature);
  keep_first(
      std::count_if(shares.begin(), shares.end(), [&](double p) { return p >= sampling.min_p * shares[0]; }));

  std::sort(kept.begin(), kept.end());
  double best = -kInfinity;
  for (const int token : kept) {
    const double noisy = scores[token] / sampling.temperature + gumbel_noise(sampling.key, token);
    if (noisy > best) choice.chosen = candidate(token);
    best = std::max(best, noisy);
  }
  return choice;
}

}  // namespace plancha::test

// The two loops of a recurrent layer.
namespace plancha::cpu::HWY_NAMESPACE {

inline void convolve(std::span<const float* const> rows, const float* weights, int stride, int count,
                     float* out) {
  for (int i = 0; i < count; i += kLanes) {
    Floats sum = splat(0);
    for (size_t tap = 0; tap < rows.size(); ++tap)
      sum = hn::MulAdd(load(rows[tap] + i), load(weights + tap * stride + i), sum);
    store_first(count - i, sum, out + i);
  }
}

/// Columns are independent, so a strip of them stays in the first-level cache for all the tokens. One sweep
/// over it writes a token, reads that token's query, and reads the next one's key.
inline void delta_rule(const DeltaTask& task) {
  for (int column = 0; column < task.value_dim; column += kStrip) {
    float* strip = task.matrix + column * task.key_dim;
    Floats left = splat(0), right = left;  // what the matrix holds for the token's key
    for (int i = 0; i < task.key_dim; ++i) {
      left = hn::MulAdd(load(strip + i * kStrip), splat(task.keys[0][i]), left);
      right = hn::MulAdd(load(strip + i * kStrip + kLanes), splat(task.keys[0][i]), right);
    }
    for (int token = 0; token < task.tokens; ++token) {
      const float *query = task.queries[token], *key = task.keys[token],
                  *next = task.keys[std::min(token + 1, task.tokens - 1)];
      float* value = task.values[token] + column;
      const Floats decay = splat(task.decays[token]), rate = splat(task.rates[token]);
      const Floats left_change = hn::NegMulAdd(left, decay, load(value)) * rate;
      const Floats right_change = hn::NegMulAdd(right, decay, load(value + kLanes)) * rate;
      Floats left_result = splat(0), right_result = left_result;
      left = right = splat(0);
      for (int i = 0; i < task.key_dim; ++i) {
        const auto update = [&](float* place, Floats change, Floats& result, Floats& held) HWY_ATTR {
          const Floats x = hn::MulAdd(change, splat(key[i]), load(place) * decay);
          hn::StoreU(x, kF, place);
          result = hn::MulAdd(x, splat(query[i]), result);
          held = hn::MulAdd(x, splat(next[i]), held);
        };
        update(strip + i * kStrip, left_change, left_result, left);
        update(strip + i * kStrip + kLanes, right_change, right_result, right);
      }
      hn::StoreU(left_result, kF, value);
      hn::StoreU(right_result, kF, value + kLanes);
    }
  }
}

}  // namespace plancha::cpu::HWY_NAMESPACE

// The Scan op, a token at a time. A block takes one piece of one span's state.
#include "backends/cuda/kernels/scan.cuh"

namespace plancha::cuda {
namespace {

constexpr int kScanThreads = 256;

// A thread a channel. Blocks along z divide the rows.
__global__ void __launch_bounds__(kScanThreads) gate_convolution(const __grid_constant__ ScanKernel in) {
  static_assert(kScanThreads == StateLayer::kRunChannels);
  admit_next();
  const Piece piece(in, in.spans[blockIdx.y]);
  const int channel = piece.column_of(threadIdx.x), taps = in.layer.taps;
  await_inputs();
  for (int token = piece.span.accepted + blockIdx.z; token < piece.tokens(); token += gridDim.z) {
    float sum = 0, gate[1];
    load_numbers(in.source, {{piece.row_of(token), in.layer.channels + channel}}, gate, in.control);
    for (int tap = 0; tap < taps; ++tap)
      sum += piece.input(token + tap + 1 - taps, threadIdx.x) * in.convolution[channel * taps + tap];
    if (int(piece.index * kScanThreads + threadIdx.x) < in.layer.channels)
      store(in.result, {piece.row_of(token), channel, 1}, true, splat(sum * gate[0]));
  }
  if (piece.to && blockIdx.z == 0 && !is_void(in.control)) piece.keep_history();
}

// The head's matrix stays in registers. A team of four threads has whole columns of it, so a token needs no
// barrier. kTokens at a time are first convolved by all. Half a core's registers leave room for the next
// kernel to start.
template <int kTokens>
__global__ void __launch_bounds__(kScanThreads, 2) follow_delta_rule(const __grid_constant__ ScanKernel in) {
  constexpr int kDim = kMaxStateDim, kColumns = 4 * kDim / kScanThreads, kHeld = kDim / 16,
                kTail = kMaxTaps - 1;
  // A query, a key, a value and a gate, padded with zeros. The value's place then takes the result.
  __shared__ float4 staged[kTokens][4][kDim / 4];
  __shared__ float gates[kTokens][2];  // the rate and the decay
  admit_next();
  const Piece piece(in, in.spans[blockIdx.y]);
  const StateLayer& layer = in.layer;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, quarter = threadIdx.x % 4;
  const auto column = [&](int c) { return int(c * kScanThreads + threadIdx.x) / 4; };
  const auto for_matrix = [&](const auto& visit) {
    UNROLLED (c, kColumns)
      UNROLLED (i, kHeld)
        if (column(c) < piece.columns() && i < piece.key_tiles())
          visit(c, i, (i * piece.columns() + column(c)) * 4 + quarter);
  };

  // A thread has an element of the query and of the value, or of the key and of the gate; and b or a.
  const int side = threadIdx.x / kDim, d = threadIdx.x % kDim;
  const bool exists[2] = {d < layer.key_dim, d < layer.value_dim};
  const int elements[3] = {exists[0] ? side * layer.key_dim + d : 0, exists[1] ? 2 * layer.key_dim + d : 0,
                           piece.first_gate() + side};
  const int gate = layer.channels + piece.index * layer.value_dim + (exists[1] ? d : 0);
  const int columns[3] = {piece.column_of(elements[0]), side == 0 ? piece.column_of(elements[1]) : gate,
                          piece.column_of(elements[2])};
  const bool has_history[3] = {exists[0], exists[1] && side == 0, d == 0};

  // All that is older than this step is loaded before the wait.
  float4 matrix[kColumns][kHeld] = {};
  if (piece.from) for_matrix([&](int c, int i, int place) { matrix[c][i] = at(piece.from, place); });
  float taps[2][kMaxTaps], inputs[2][kTail + kTokens];
  UNROLLED (r, 2) {
    UNROLLED (i, kMaxTaps) taps[r][i] = has_history[r] ? piece.tap(columns[r], i) : 0;
    UNROLLED (i, kTail) inputs[r][i] = piece.history(i - kTail, elements[r]);
  }
  const float gain = exists[1] ? in.norm[d] : 0;
  const float decay_rate = in.decay_rate[piece.index], decay_bias = in.decay_bias[piece.index];
  if (side == 1) taps[1][kTail] = exists[1] ? 1 : 0;  // gates are not convolved
  await_inputs();
  const bool keeps = piece.to && !is_void(in.control);

#pragma unroll 1
  for (int first = 0; first < piece.tokens(); first += kTokens) {
    Place places[3 * kTokens];
    float x[3 * kTokens];
    UNROLLED (i, 3 * kTokens) places[i] = {piece.row_of(first + i / 3), columns[i % 3]};
    load_numbers(in.source, places, x, in.control);
    if (first < piece.span.accepted)
      UNROLLED (i, 3 * kTokens)
        if (first + i / 3 < piece.span.accepted) x[i] = piece.history(first + i / 3, elements[i % 3]);
    UNROLLED (t, kTokens) {
      UNROLLED (r, 2) {
        inputs[r][kTail + t] = x[3 * t + r];
        float sum = 0;
        UNROLLED (i, kMaxTaps) sum += inputs[r][t + i] * taps[r][i];
        at<float>(staged[t][2 * r + side], d) = sum * sigmoid(sum) * (r == 1 && side == 1 ? gain : 1);
      }
      const float own = x[3 * t + 2];
      if (d == 0) gates[t][side] = side == 0 ? sigmoid(own) : expf(decay_rate * softplus(own + decay_bias));
    }
    if (keeps && first + kTokens > piece.decided() - kTail) {
      UNROLLED (i, 3 * kTokens)
        if (has_history[i % 3]) piece.keep(first + i / 3, elements[i % 3], x[i]);
      UNROLLED (i, 2 * kTail)
        if (first == 0 && has_history[i % 2])
          piece.keep(i / 2 - kTail, elements[i % 2], inputs[i % 2][i / 2]);
    }
    UNROLLED (r, 2)
      UNROLLED (i, kTail) inputs[r][i] = inputs[r][kTokens + i];
    __syncthreads();

    const auto squares = [&](int t, int part) {
      return over_team<Sum>(dot(staged[t][part][lane], staged[t][part][lane]));
    };
    const int count = min(piece.tokens() - first, kTokens);
#pragma unroll 1
    for (int t = 0; t < count; ++t) {
      const float of_query = rsqrtf((squares(t, 0) + 1e-6F) * layer.key_dim);
      const float of_key = rsqrtf(squares(t, 1) + 1e-6F), rate = gates[t][0], decay = gates[t][1];
      float sums[kColumns] = {}, changes[kColumns];
      UNROLLED (i, kHeld)
        UNROLLED (c, kColumns) sums[c] += dot(matrix[c][i], staged[t][1][4 * i + quarter]);
      UNROLLED (c, kColumns) {
        const float value = quarter == 0 ? at<float>(staged[t][2], column(c)) : 0;
        changes[c] = over_team<Sum>(value - sums[c] * of_key * decay, 4) * rate * of_key;
        sums[c] = 0;
      }
      UNROLLED (i, kHeld) {
        const float4 key = staged[t][1][4 * i + quarter], query = staged[t][0][4 * i + quarter];
        UNROLLED (c, kColumns) sums[c] += dot(matrix[c][i] = matrix[c][i] * decay + key * changes[c], query);
      }
      if (keeps && first + t + 1 == piece.decided())
        for_matrix([&](int c, int i, int place) { at(piece.to, place) = matrix[c][i]; });
      UNROLLED (c, kColumns) {
        const float sum = over_team<Sum>(sums[c] * of_query, 4);
        if (quarter == 0) at<float>(staged[t][2], column(c)) = sum;
      }
    }
    __syncthreads();
    if (warp < count && first + warp >= piece.span.accepted) {
      const float scale = rsqrtf(squares(warp, 2) / layer.value_dim + in.epsilon);
      const float4 result = staged[warp][2][lane] * staged[warp][3][lane] * scale;
      if (in.result.halves) check_range(in.control, peak_of(result));
      store(
          in.result,
          {piece.row_of(first + warp), piece.index * layer.value_dim + 4 * lane, layer.value_dim - 4 * lane},
          layer.value_dim % 4 != 0, result);
    }
    if (first + kTokens < piece.tokens()) __syncthreads();
  }
}

}  // namespace

void launch(Stream& stream, const ScanKernel& kernel) {
  const bool recurrent = kernel.layer.value_heads != 0;
  const int depth = recurrent ? 1 : std::clamp(kernel.tokens / kernel.span_count / 8, 1, 64);
  const auto rule = kernel.tokens == kernel.span_count ? follow_delta_rule<1> : follow_delta_rule<4>;
  run(stream, recurrent ? rule : gate_convolution, dim3(kernel.layer.pieces(), kernel.span_count, depth),
      kScanThreads, 0, kernel);
}

}  // namespace plancha::cuda

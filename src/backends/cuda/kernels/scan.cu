// The Scan op. A block takes one piece of one span's state. Its *tokens* are the accepted guesses and then
// the span's rows; its *inputs* are those with the convolution's tail before them.
#include "backends/cuda/kernels/common.cuh"

namespace plancha::cuda {
namespace {

constexpr int kScanThreads = 256, kScanTokens = kScanThreads / 32;

struct Piece {
  INLINE explicit Piece(const ScanKernel& in)
      : in(in),
        layer(in.layer),
        span(in.spans[blockIdx.y]),
        index(blockIdx.x),
        from(find(span.read_state)),
        to(find(span.write_state)) {}

  INLINE float* find(int state) const {
    const int slot = in.first_slot + index;
    if (state == 0) return nullptr;
    return reinterpret_cast<float*>(in.tables[state + slot / in.page_slots] +
                                    size_t(slot % in.page_slots) * in.slot_bytes);
  }
  INLINE size_t row_of(int token) const { return span.first_row + token - span.accepted; }
  INLINE int decided() const { return span.accepted + span.length - span.guesses; }

  /// The column of the source that an element of a row of history comes from.
  INLINE int column_of(int i) const {
    if (layer.value_heads == 0) return min(index * StateLayer::kRunChannels + i, layer.channels - 1);
    const int key_head = in.tiled ? index % layer.key_heads : index * layer.key_heads / layer.value_heads;
    const int keys = layer.key_dim, channels = 2 * keys + layer.value_dim;
    if (i < keys) return key_head * keys + i;
    if (i < 2 * keys) return (layer.key_heads + key_head - 1) * keys + i;
    if (i < channels) return 2 * (layer.key_heads - 1) * keys + index * layer.value_dim + i;
    return layer.channels + layer.value_heads * (layer.value_dim + i - channels) + index;
  }

  /// `column` is column_of(i).
  INLINE float input(int number, int i, int column) const {
    const int token = number - (layer.taps - 1);
    if (token < span.accepted) return from ? from[in.matrix_floats + number * in.history_floats + i] : 0;
    const float* x = in.source + row_of(token) * in.source_stride + column;
    return layer.value_heads != 0 ? x[0] : x[0] * x[2 * layer.channels];
  }

  INLINE void keep_history() const {
    for (int i = threadIdx.x; i < in.history_floats; i += kScanThreads)
      for (int number = 0, column = column_of(i); number < layer.taps - 1 + span.guesses; ++number)
        to[in.matrix_floats + number * in.history_floats + i] = input(decided() + number, i, column);
  }

  const ScanKernel& in;
  const StateLayer& layer;
  const gpu::ScanEntry span;
  const int index;
  const float* from;
  float* to;
};

// A thread a channel. Blocks along z divide the rows.
__global__ void __launch_bounds__(kScanThreads) gate_convolution(const __grid_constant__ ScanKernel in) {
  static_assert(kScanThreads == StateLayer::kRunChannels);
  admit_next();
  const Piece piece(in);
  const int channel = piece.column_of(threadIdx.x), taps = in.layer.taps;
  await_inputs();
  for (int row = blockIdx.z; row < piece.span.length; row += gridDim.z) {
    const size_t own = piece.span.first_row + row;
    float sum = 0;
    for (int tap = 0; tap < taps; ++tap)
      sum += piece.input(piece.span.accepted + row + tap, threadIdx.x, channel) *
             in.convolution[channel * taps + tap];
    if (int(piece.index * kScanThreads + threadIdx.x) < in.layer.channels)
      in.result[own * in.stride + channel] =
          sum * in.source[own * in.source_stride + in.layer.channels + channel];
  }
  if (piece.to && blockIdx.z == 0 && !is_void(in.control)) piece.keep_history();
}

// The head's matrix stays in registers. A team of four threads has whole columns of it, so a token needs no
// barrier. Some tokens at a time are first convolved by all, and normed by a warp each. Half a core's
// registers leave room for the next kernel to start.
__global__ void __launch_bounds__(kScanThreads, 2) follow_delta_rule(const __grid_constant__ ScanKernel in) {
  constexpr int kDim = kMaxStateDim, kColumns = 4 * kDim / kScanThreads, kHeld = kDim / 16;
  // A query, a key and a value, padded with zeros. The value's place then takes the result.
  __shared__ float4 staged[kScanTokens][3][kDim / 4];
  __shared__ float4 factors[kScanTokens];  // of the query and of the key, the decay, and the rate
  admit_next();
  const Piece piece(in);
  const StateLayer& layer = in.layer;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, quarter = threadIdx.x % 4;
  const int columns = round_up(layer.value_dim, 32), held = round_up(layer.key_dim, 32) / 16;
  const auto column = [&](int c) { return int(c * kScanThreads + threadIdx.x) / 4; };
  const auto for_matrix = [&](const auto& visit) {
    UNROLLED (c, kColumns)
      UNROLLED (i, kHeld)
        if (column(c) < columns && i < held) visit(c, i, (i * columns + column(c)) * 4 + quarter);
  };
  // The matrix is older than this step, so its loads start before the wait.
  float4 matrix[kColumns][kHeld] = {};
  if (piece.from) for_matrix([&](int c, int i, int place) { matrix[c][i] = at(piece.from, place); });
  await_inputs();
  const bool keeps = piece.to && !is_void(in.control);

  const int tokens = piece.span.accepted + piece.span.length, gates = 2 * layer.key_dim + layer.value_dim;
#pragma unroll 1
  for (int first = 0; first < tokens; first += kScanTokens) {
    const int count = min(tokens - first, kScanTokens);
    for (int place = threadIdx.x; place < 3 * kDim; place += kScanThreads) {
      const int part = place / kDim, d = place % kDim;
      const bool exists = d < (part < 2 ? layer.key_dim : layer.value_dim);
      const int i = exists ? part * layer.key_dim + d : 0, source_column = piece.column_of(i),
                missing = kMaxTaps - layer.taps;
      float inputs[kMaxTaps - 1 + kScanTokens], weights[kMaxTaps];
      UNROLLED (tap, kMaxTaps)
        weights[tap] = tap < missing ? 0 : in.convolution[source_column * layer.taps + tap - missing];
      UNROLLED (t, kMaxTaps - 1 + kScanTokens)
        inputs[t] =
            t >= missing && t < kMaxTaps - 1 + count ? piece.input(first + t - missing, i, source_column) : 0;
      UNROLLED (t, kScanTokens) {
        float sum = 0;
        UNROLLED (tap, kMaxTaps) sum += inputs[t + tap] * weights[tap];
        at<float>(staged[t][part], d) = exists ? sum * sigmoid(sum) : 0;
      }
    }
    __syncthreads();
    const auto squares = [&](int part) {
      return over_team<Sum>(dot(staged[warp][part][lane], staged[warp][part][lane]));
    };
    if (warp < count) {
      const float query = squares(0), key = squares(1);
      const int number = first + warp + layer.taps - 1;
      const float b = piece.input(number, gates, piece.column_of(gates));
      const float a = piece.input(number, gates + 1, piece.column_of(gates + 1)) + in.decay_bias[piece.index];
      const float decay = expf(in.decay_rate[piece.index] * (fmaxf(a, 0) + log1pf(expf(-fabsf(a)))));
      if (lane == 0)
        factors[warp] = {rsqrtf((query + 1e-6F) * layer.key_dim), rsqrtf(key + 1e-6F), decay, sigmoid(b)};
    }
    __syncthreads();
#pragma unroll 1
    for (int t = 0; t < count; ++t) {
      const float4 factor = factors[t];
      const float4* keys = staged[t][1] + quarter;
      UNROLLED (c, kColumns) {
        float& value = at<float>(staged[t][2], column(c));
        float4 holds = splat(0), found = splat(0);
        UNROLLED (i, kHeld) holds = holds + matrix[c][i] * keys[4 * i];
        const float change =
            over_team<Sum>((quarter == 0 ? value : 0) - sum_of(holds) * factor.y * factor.z, 4) * factor.w *
            factor.y;
        UNROLLED (i, kHeld) {
          matrix[c][i] = matrix[c][i] * factor.z + keys[4 * i] * change;
          found = found + matrix[c][i] * staged[t][0][i * 4 + quarter];
        }
        const float sum = over_team<Sum>(sum_of(found) * factor.x, 4);
        if (quarter == 0) value = sum;
      }
      if (keeps && first + t + 1 == piece.decided())
        for_matrix([&](int c, int i, int place) { at(piece.to, place) = matrix[c][i]; });
    }
    __syncthreads();
    if (warp < count && first + warp >= piece.span.accepted) {
      const float scale = rsqrtf(squares(2) / layer.value_dim + in.epsilon);
      const size_t row = piece.row_of(first + warp);
      for (int d = lane; d < layer.value_dim; d += 32) {
        const int own = piece.index * layer.value_dim + d;
        const float gate = in.source[row * in.source_stride + layer.channels + own];
        in.result[row * in.stride + own] =
            at<float>(staged[warp][2], d) * scale * in.norm[d] * gate * sigmoid(gate);
      }
    }
    __syncthreads();
  }
  if (keeps) piece.keep_history();
}

}  // namespace

void launch(Stream& stream, const ScanKernel& kernel) {
  const bool recurrent = kernel.layer.value_heads != 0;
  const int depth = recurrent ? 1 : std::clamp(kernel.tokens / kernel.span_count / 8, 1, 64);
  run(stream, recurrent ? follow_delta_rule : gate_convolution,
      dim3(kernel.layer.pieces(), kernel.span_count, depth), kScanThreads, 0, kernel);
}

}  // namespace plancha::cuda

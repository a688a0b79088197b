// The gated delta rule for long spans, on tensor cores. docs/architecture.md has the algebra: `prepare` works
// out W, U and P for every chunk at once, `carry` takes the matrix through the chunks in turn, and `finish`
// norms and gates the results.
#include "backends/cuda/kernels/scan.cuh"

namespace plancha::cuda {
namespace {

constexpr int kChunk = gpu::kScanChunkTokens, kDim = kMaxStateDim, kTiles = kDim / 16;
constexpr int kChunkThreads = 128, kWarpTokens = 8;
// A record's tiles, each as the left operand of multiply_add, lane after lane.
constexpr int kRecalls = 0;   // -W: [2][8]
constexpr int kQueries = 16;  // Q, decayed from the chunk's start: [2][8]
constexpr int kKeys = 32;     // K^T, decayed to its end: [2][8]
constexpr int kScores = 48;   // P: [2][2]
constexpr int kDecay = 52;    // of the whole chunk, as one float
constexpr int kValues = 53;   // U^T: [8][2], and then the results as plain [8][32][16]
constexpr int kRecordVectors = gpu::kScanRecordBytes / 16;
static_assert((kValues + 16) * 32 == kRecordVectors);

/// 16 x 16 sums.
struct Tile {
  float left[4] = {}, right[4] = {};

  /// Adds a * b^T.
  INLINE void add(uint4 a, uint4 b) { multiply_add(a, {b.x, b.z}, left), multiply_add(a, {b.y, b.w}, right); }
  INLINE uint4 halves() const {
    return {to_halves(left[0], left[1]), to_halves(left[2], left[3]), to_halves(right[0], right[1]),
            to_halves(right[2], right[3])};
  }
  /// Calls visit(number, row, column) for each of this lane's pairs of neighbours.
  INLINE void for_pairs(const auto& visit) {
    UNROLLED (i, 4)
      visit((i < 2 ? left : right) + i % 2 * 2, int(threadIdx.x % 32 / 4) + i % 2 * 8,
            int(threadIdx.x % 4 * 2) + i / 2 * 8);
  }
};

INLINE Tile widened(uint4 words) {
  const float4 left = from_halves(uint2{words.x, words.y}), right = from_halves(uint2{words.z, words.w});
  return {{left.x, left.y, left.z, left.w}, {right.x, right.y, right.z, right.w}};
}

template <bool kTransposed, int kStride>
INLINE uint4 load_tile(const half (&matrix)[kChunk][kStride], int row, int column) {
  const half* own = &matrix[16 * row + threadIdx.x % 16][16 * column + threadIdx.x % 32 / 16 * 8];
  const uint4 x = load_operands<kTransposed>(reinterpret_cast<const uint4*>(own));
  return kTransposed ? uint4{x.x, x.z, x.y, x.w} : x;
}

/// The tokens [first, end) of the chunk along the grid's y.
struct Chunk : Piece {
  INLINE explicit Chunk(const ChunkedScanKernel& in) : Piece(in.scan, span_of(in.scan)) {
    const int number = blockIdx.y - span.first_chunk;
    const bool guessed = number * kChunk >= decided();
    first = guessed ? decided() : number * kChunk;
    end = guessed ? tokens() : min(first + kChunk, decided());
    record = in.records + (size_t(blockIdx.y) * gridDim.x + index) * kRecordVectors;
  }
  static INLINE const gpu::ScanEntry& span_of(const ScanKernel& in) {
    int i = 0;
    while (in.spans[i].first_chunk + in.spans[i].chunks <= int(blockIdx.y)) ++i;
    return in.spans[i];
  }

  int first, end;
  uint4* record;
};

// A warp's tokens of the queries, keys or values.
INLINE void convolve(const Chunk& chunk, int part, half (&result)[kChunk][kDim + 8]) {
  constexpr int kTail = kMaxTaps - 1;
  const int d = threadIdx.x % 32 * 4, row = threadIdx.x / 32 * kWarpTokens, start = chunk.first + row - kTail;
  const int count = (part < 2 ? chunk.layer.key_dim : chunk.layer.value_dim) - d;
  const int i = count > 0 ? part * chunk.layer.key_dim + d : 0, column = chunk.column_of(i);
  Place places[kTail + kWarpTokens];
  float4 x[kTail + kWarpTokens], taps[kMaxTaps];
  UNROLLED (t, kTail + kWarpTokens) places[t] = {chunk.row_of(start + t), column, 4};
  UNROLLED (t, kMaxTaps)
    taps[t] = first(
        {chunk.tap(column, t), chunk.tap(column + 1, t), chunk.tap(column + 2, t), chunk.tap(column + 3, t)},
        count);
  load(chunk.in.source, places, false, x, chunk.in.control);
  if (start < chunk.span.accepted)
    UNROLLED (t, kTail + kMaxStateGuesses)
      if (const int token = start + t; token < chunk.span.accepted)
        x[t] = {chunk.history(token, i), chunk.history(token, i + 1), chunk.history(token, i + 2),
                chunk.history(token, i + 3)};
  UNROLLED (t, kWarpTokens) {
    float4 sum = splat(0);
    UNROLLED (tap, kMaxTaps) sum = sum + x[t + tap] * taps[tap];
    sum = sum * sigmoid(sum);
    if (part < 2) sum = sum * rsqrtf(over_team<Sum>(dot(sum, sum)) + 1e-6F);
    at<uint2>(&result[row + t][d]) = to_halves(sum);
  }
}

__global__ void __launch_bounds__(kChunkThreads, 4) prepare(const __grid_constant__ ChunkedScanKernel in) {
  __shared__ __align__(16) half rows[3][kChunk][kDim + 8];      // Q, K and V
  __shared__ __align__(16) half solved[2][kChunk][kChunk + 8];  // what multiplies K for -W, and V for U
  __shared__ __align__(16) float overlaps[kChunk][kChunk + 4];  // A^T
  __shared__ float rates[kChunk], logs[kChunk];                 // of the decay since the chunk's start
  admit_next();
  const Chunk chunk(in);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, down = warp % 2, kind = warp / 2;
  uint4* const record = chunk.record + lane;
  await_inputs();
  if (warp == 3) {  // a token past the end neither writes nor decays
    const int token = min(chunk.first + lane, chunk.end - 1);
    const bool exists = chunk.first + lane < chunk.end;
    const float b = chunk.input(token, chunk.first_gate()), a = chunk.input(token, chunk.first_gate() + 1);
    float sum = exists ? in.scan.decay_rate[chunk.index] * softplus(a + in.scan.decay_bias[chunk.index]) : 0;
    UNROLLED (i, 5)
      if (const float before = __shfl_up_sync(kWarp, sum, 1 << i); lane >= 1 << i) sum += before;
    rates[lane] = exists ? sigmoid(b) : 0, logs[lane] = sum;
    if (lane == kChunk - 1) at<float>(chunk.record + kDecay * 32) = expf(sum);
  }
#pragma unroll 1
  for (int part = 0; part < 3; ++part) convolve(chunk, part, rows[part]);
  __syncthreads();

  const auto decay = [&](float log) { return power_of_two(kLog2E * log); };
#pragma unroll 1
  for (int across = 0; across <= down; ++across) {
    Tile tile;
    UNROLLED (k, kTiles)
      tile.add(load_tile<false>(rows[kind], down, k), load_tile<false>(rows[1], across, k));
    tile.for_pairs([&](float* pair, int row, int column) {
      UNROLLED (e, 2) {
        const int i = 16 * down + row, j = 16 * across + column + e;
        pair[e] = j <= i ? pair[e] * decay(logs[i] - logs[j]) : 0;
        if (kind == 1) overlaps[j][i] = pair[e] * rates[i];
      }
    });
    if (kind == 0) record[(kScores + 2 * down + across) * 32] = tile.halves();
  }
  __syncthreads();

  if (warp == 0) {  // a lane has a column of the inverse of I + A
    float inverse[kChunk];
    UNROLLED (i, kChunk) inverse[i] = i == lane ? 1 : 0;
    UNROLLED (j, kChunk) {
      UNROLLED (i, kChunk)
        if (i > j) inverse[i] -= element(at(overlaps[j], i / 4), i % 4) * inverse[j];
    }
    const float rate = rates[lane], recall = -rate * decay(logs[lane]);
    UNROLLED (i, kChunk)
      solved[0][i][lane] = half(inverse[i] * recall), solved[1][i][lane] = half(inverse[i] * rate);
  } else {
#pragma unroll 1
    for (int n = warp - 1; n < 2 * kTiles; n += 3) {
      const float* own = logs + n / kTiles * 16;
      Tile queries = widened(load_tile<false>(rows[0], n / kTiles, n % kTiles));
      Tile keys = widened(load_tile<true>(rows[1], n / kTiles, n % kTiles));
      queries.for_pairs([&](float* pair, int row, int) {
        UNROLLED (e, 2) pair[e] *= decay(own[row]);
      });
      keys.for_pairs([&](float* pair, int, int column) {
        UNROLLED (e, 2) pair[e] *= decay(logs[kChunk - 1] - own[column + e]);
      });
      record[(kQueries + n) * 32] = queries.halves(), record[(kKeys + n) * 32] = keys.halves();
    }
  }
  __syncthreads();

  const uint4 factors[2] = {load_tile<false>(solved[kind], down, 0), load_tile<false>(solved[kind], down, 1)};
#pragma unroll 2
  for (int n = 0; n < kTiles; ++n) {
    Tile tile;
    UNROLLED (k, 2) {
      const uint4 columns = load_tile<true>(rows[1 + kind], k, n);
      kind == 0 ? tile.add(factors[k], columns) : tile.add(columns, factors[k]);
    }
    record[(kind == 0 ? kRecalls + kTiles * down + n : kValues + 2 * n + down) * 32] = tile.halves();
  }
}

constexpr int kStageVectors = (kValues + kChunkThreads / 32 * 2) * 32;

// A warp has 16 columns of the matrix, transposed, so that its sums are the next products' operands.
template <int kStages>
__global__ void __launch_bounds__(kChunkThreads) carry(const __grid_constant__ ChunkedScanKernel in) {
  extern __shared__ uint4 ring[];
  admit_next();
  const Piece piece(in.scan, in.scan.spans[blockIdx.y]);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32,
            slice = blockIdx.z * (kChunkThreads / 32) + warp;
  Tile matrix[kTiles];
  const auto for_matrix = [&](const auto& visit) {
    UNROLLED (k, kTiles)
      if (k < piece.key_tiles() && 16 * slice < piece.columns())
        matrix[k].for_pairs([&](float* pair, int value, int key) {
          visit(pair, ((k * piece.columns() + 16 * slice + value) * 16 + key) / 2);
        });
  };
  if (piece.from)
    for_matrix([&](float* pair, int place) {
      const float2 x = at<float2>(piece.from, place);
      pair[0] = x.x, pair[1] = x.y;
    });
  const auto record_of = [&](int chunk) {
    return in.records + (size_t(piece.span.first_chunk + chunk) * gridDim.x + piece.index) * kRecordVectors;
  };
  const auto fetch = [&](int chunk) {
    if (chunk < piece.span.chunks) {
      uint4* stage = ring + chunk % kStages * kStageVectors + threadIdx.x;
      const uint4* record = record_of(chunk) + threadIdx.x;
      UNROLLED (i, kDecay * 32 / kChunkThreads)
        start_copy(stage + i * kChunkThreads, record + i * kChunkThreads);
      if (threadIdx.x == 0) start_copy(stage + kDecay * 32, record + kDecay * 32);
      UNROLLED (i, 2)
        start_copy(stage + kValues * 32 + i * kChunkThreads,
                   record + kValues * 32 + (2 * blockIdx.z + i) * kChunkThreads);
    }
    end_copy_group();
  };
  await_inputs();
  const bool keeps = piece.to && !is_void(in.scan.control);
  for (int chunk = 0; chunk < kStages - 1; ++chunk) fetch(chunk);

#pragma unroll 1
  for (int chunk = 0; chunk < piece.span.chunks; ++chunk) {
    await_copies(kStages - 2);
    __syncthreads();
    fetch(chunk + kStages - 1);
    const uint4* stage = ring + chunk % kStages * kStageVectors;
    const auto tile = [&](int index) { return stage[index * 32 + lane]; };
    Tile changes[2] = {widened(tile(kValues + 2 * warp)), widened(tile(kValues + 2 * warp + 1))}, results[2];
    const float decay = at<float>(stage + kDecay * 32);
    UNROLLED (k, kTiles) {
      const uint4 held = matrix[k].halves();
      UNROLLED (t, 2)
        changes[t].add(held, tile(kRecalls + kTiles * t + k)),
            results[t].add(tile(kQueries + kTiles * t + k), held);
      UNROLLED (e, 4) matrix[k].left[e] *= decay, matrix[k].right[e] *= decay;
    }
    UNROLLED (t, 2) {
      const uint4 change = changes[t].halves();
      UNROLLED (k, kTiles) matrix[k].add(change, tile(kKeys + kTiles * t + k));
      UNROLLED (later, 2)
        if (later >= t) results[later].add(tile(kScores + 2 * later + t), change);
    }
    uint4* const out = record_of(chunk) + (kValues + 2 * slice) * 32;
    UNROLLED (t, 2)
      results[t].for_pairs([&](float* pair, int row, int column) {
        at<uint32_t>(out, (16 * t + row) * 8 + column / 2) = to_halves(pair[0], pair[1]);
      });
    if (keeps && chunk == (piece.decided() - 1) / kChunk)
      for_matrix([&](float* pair, int place) { at<float2>(piece.to, place) = {pair[0], pair[1]}; });
  }
}

__global__ void __launch_bounds__(kChunkThreads, 4) finish(const __grid_constant__ ChunkedScanKernel in) {
  admit_next();
  const Chunk chunk(in);
  const ScanKernel& scan = in.scan;
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * kWarpTokens;
  const int count = scan.layer.value_dim - 4 * lane, column = chunk.index * scan.layer.value_dim + 4 * lane;
  const float4 gains = count > 0 ? at(scan.norm, lane) : splat(0);
  await_inputs();
  Place places[kWarpTokens];
  float4 gates[kWarpTokens];
  uint2 words[kWarpTokens];
  UNROLLED (t, kWarpTokens) {
    places[t] = {chunk.row_of(chunk.first + row + t), scan.layer.channels + column, count};
    words[t] = at<uint2>(chunk.record + kValues * 32, (lane / 4 * kChunk + row + t) * 4 + lane % 4);
  }
  load(scan.source, places, false, gates, scan.control);
  float peak = 0;
  UNROLLED (t, kWarpTokens) {
    const int token = chunk.first + row + t;
    if (token < chunk.span.accepted || token >= chunk.end) continue;
    const float4 x = first(from_halves(words[t]), count) * rsqrtf(scan.layer.key_dim), gate = gates[t];
    const float squares = over_team<Sum>(dot(x, x));
    const float4 result =
        x * rsqrtf(squares / scan.layer.value_dim + scan.epsilon) * gains * gate * sigmoid(gate);
    // Whatever passed f16's range on the way has left this infinite, or no number.
    peak = !(squares < INFINITY) ? INFINITY : scan.result.halves ? peak_of(result, peak) : peak;
    store(scan.result, {places[t].row, column, count}, false, result);
  }
  check_range(scan.control, peak);
  if (chunk.to && chunk.end == chunk.tokens() && !is_void(scan.control)) chunk.keep_history();
}

}  // namespace

void launch(Stream& stream, const ChunkedScanKernel& kernel) {
  using enum ChunkedScanKernel::Phase;
  const StateLayer& layer = kernel.scan.layer;
  if (kernel.phase != kCarry)
    return run(stream, kernel.phase == kPrepare ? prepare : finish, dim3(layer.value_heads, kernel.chunks),
               kChunkThreads, 0, kernel);
  const bool deep = stream.card.shared_bytes >= 3 * 16 * kStageVectors;
  run(stream, deep ? carry<3> : carry<2>,
      dim3(layer.value_heads, kernel.scan.span_count, ceil_div(layer.value_dim, kChunkThreads / 2)),
      kChunkThreads, (deep ? 3 : 2) * 16 * kStageVectors, kernel);
}

}  // namespace plancha::cuda

// One strip of a Linear: its chunks in order, each against every tile of rows, then the fused ending.
namespace plancha::cpu::HWY_NAMESPACE {

/// Bytes between what is being read and what is being fetched: enough to cover the latency of memory.
constexpr int kFetchLead = 8192;

/// One chunk of weights, and the rows that it multiplies.
struct ChunkProduct {
  const Matrix& matrix;
  const std::byte* weights;
  const std::byte* inputs;
  int depth, rows;
  float* sums;
  const std::byte* upcoming;  // a chunk's worth of weights from here on is fetched meanwhile
};

/// Splits the rows evenly into tiles, and the fetching evenly over those.
template <class Tile, class Input, class... Weights>
HWY_INLINE void run_tiles(const ChunkProduct& product, Weights... weights) {
  const int tiles = ceil_div(product.rows, Tile::kMaxRows);
  constexpr int kSteps = kChunk / kPrefetchDepth;
  Prefetcher ahead{product.upcoming, ceil_div(product.matrix.chunk_bytes, tiles * kSteps)};
  float* sums = product.sums;
  for (int tile = 0, row = 0; tile < tiles; ++tile) {
    const int rows = tile + 2 < tiles ? Tile::kMaxRows : ceil_div(product.rows - row, tiles - tile);
    const std::byte* inputs = product.inputs + row * input_bytes(product.matrix.arithmetic);
    run_tile<Tile>(rows, as<Input>(inputs), weights..., product.depth, sums, ahead);
    row += rows;
    sums += rows * kStrip;
    ahead.next += ahead.stride * kSteps;
  }
}

/// A chunk that is not 16-bit integers as [depth, kStrip] floats, in `buffer` unless it is that already.
inline const float* float_chunk(Format format, const std::byte* chunk, int depth, float* buffer) {
  if (format == Format::kF32) return as<float>(chunk);
  format == Format::kFP8     ? float8_to_floats(chunk, depth, buffer)
  : info(format).quantised() ? expand_to_floats(info(format), chunk, depth, buffer)
                             : widen(format, chunk, depth * kStrip, buffer);
  return buffer;
}

inline void multiply_floats(const ChunkProduct& product) {
  alignas(64) float buffer[kChunk * kStrip];
  const float* weights = float_chunk(product.matrix.format, product.weights, product.depth, buffer);
  run_tiles<FloatTile<float>, float>(product, weights, kStrip);
}

inline void unpack_row(const Matrix& matrix, int output, float* to) {
  alignas(64) float buffer[kChunk * kStrip];
  const std::byte* chunk = matrix.data + output / kStrip * matrix.strip_bytes;
  const int lane = output % kStrip;
  for (int done = 0; done < matrix.inputs; done += kChunk, chunk += matrix.chunk_bytes) {
    const int count = std::min(kChunk, matrix.inputs - done);
    if (matrix.arithmetic == Arithmetic::kInt16 && matrix.format != Format::kFP8) {
      const auto* pairs = as<int16_t>(as<float>(chunk) + kStrip) + 2 * lane;
      for (int k = 0; k < count; ++k) {
        const int16_t level = pairs[k / 2 * 2 * kStrip + k % 2];
        to[done + k] = as<float>(chunk)[lane] * float(level);
      }
    } else {
      const float* weights = float_chunk(matrix.format, chunk, count, buffer);
      for (int k = 0; k < count; ++k) to[done + k] = weights[k * kStrip + lane];
    }
  }
}

template <class Dot>
void multiply_bytes_with(const FormatInfo& format, const ChunkProduct& product) {
  PlainChunk plain;
  with_codes<Expand>(format, product.weights, product.depth / kBlockWeights, Dot::kSigned ? 128 : 0, plain);
  if (format.group == 16) return run_tiles<Int8Tile<Dot, 16>, Int8Inputs>(product, &plain);
  run_tiles<Int8Tile<Dot, 32>, Int8Inputs>(product, &plain);
}

template <bool kDotInstructions>
HWY_NOINLINE void multiply_float8(const ChunkProduct& product) {
  if (product.rows == 1)
    return multiply_float8_row(product.weights, product.depth, product.upcoming,
                               *as<Int16Inputs>(product.inputs), product.sums);
  alignas(64) int32_t buffer[(1 + kChunk / 2) * kStrip];
  float8_to_int16(product.weights, product.depth, buffer);
  run_tiles<Int16Tile<kDotInstructions>, Int16Inputs>(product, as<std::byte>(buffer));
}

template <bool kDotInstructions>
void multiply_chunk(const ChunkProduct& product) {
  const Matrix& matrix = product.matrix;
  if (matrix.arithmetic == Arithmetic::kFloat) return multiply_floats(product);
  if (matrix.format == Format::kFP8) return multiply_float8<kDotInstructions>(product);
  if (matrix.arithmetic == Arithmetic::kInt16)
    return run_tiles<Int16Tile<kDotInstructions>, Int16Inputs>(product, product.weights);
  const FormatInfo& format = info(matrix.format);
  if (product.rows == 1) {
    return with_codes<OneRow<kDotInstructions>::template Product>(
        format, product.weights, product.depth / kBlockWeights, product.upcoming,
        *as<Int8Inputs>(product.inputs), product.sums);
  }
  const int bits = value_bits(format.bits, format.codebook != nullptr, format.scaling);
  if constexpr (ByteDot<kDotInstructions, 8>::kSigned) {
    if (bits == 8) return multiply_bytes_with<ByteDot<kDotInstructions, 8>>(format, product);
  }
  if constexpr (HWY_ARCH_X86 && !kDotInstructions) {
    if (bits <= 4) return multiply_bytes_with<ByteDot<false, 4>>(format, product);
  }
  multiply_bytes_with<ByteDot<kDotInstructions, 7>>(format, product);
}

/// sums: [rows, kStrip]
template <bool kDotInstructions>
void multiply_strip(const LinearTask& task, const Product& product, float* sums) {
  const Matrix& matrix = *product.matrix;
  const std::byte* weights = matrix.data + task.strip * matrix.strip_bytes;
  const std::byte* inputs = product.inputs;
  const int depth = round_up(matrix.inputs, kBlockWeights);
  // A lone tile reads its chunk as it goes. Otherwise a chunk is needed whole, as soon as it is reached.
  const bool streams =
      task.rows <= (matrix.arithmetic == Arithmetic::kInt8 || matrix.format == Format::kFP8 ? 1 : kTileRows);
  const int lead = kFetchLead + (streams ? 0 : matrix.chunk_bytes);
  for (int i = 0; i < task.rows * kStrip; i += kLanes) hn::Store(splat(0), kF, sums + i);
  for (int done = 0; done < depth; done += kChunk) {
    multiply_chunk<kDotInstructions>(
        {matrix, weights, inputs, std::min(kChunk, depth - done), task.rows, sums, weights + lead});
    weights += matrix.chunk_bytes;
    inputs += int64_t(task.batch_rows) * input_bytes(matrix.arithmetic);
  }
}

template <bool kDotInstructions>
void linear(const LinearTask& task) {
  alignas(64) float sums[kMaxProductRows * kStrip], factors[kMaxProductRows * kStrip];
  multiply_strip<kDotInstructions>(task, task.first, sums);
  const bool gated = task.second.matrix != nullptr;
  if (gated) multiply_strip<kDotInstructions>(task, task.second, factors);

  const int first = task.strip * kStrip, outputs = std::min(kStrip, task.first.matrix->outputs - first);
  for (int row = 0; row < task.rows; ++row) {
    for (int lane = 0; lane < outputs; lane += kLanes) {
      const int column = first + lane;
      const int64_t place = int64_t(row) * task.out_width + column;
      Floats x = load(sums + row * kStrip + lane);
      if (task.first.bias) x += load(task.first.bias + column);
      Floats factor = gated ? load(factors + row * kStrip + lane) : splat(1);
      if (task.second.bias) factor += load(task.second.bias + column);
      if (task.limit == 0) {
        x = activate(task.activation, x) * factor;
      } else {
        x = hn::Min(x, splat(task.limit));
        x *= activate(Activation::kSigmoid, x * splat(kLimitedGateSlope)) *
             (hn::Clamp(factor, splat(-task.limit), splat(task.limit)) + splat(1));
      }
      if (task.residual) x += load(task.residual + place);
      store_first(outputs - lane, x, task.out + place);
    }
  }
}

}  // namespace plancha::cpu::HWY_NAMESPACE

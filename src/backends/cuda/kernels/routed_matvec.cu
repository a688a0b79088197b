// The experts' products of a few rows, each row on its own, at the speed of memory.
//
// Every block makes the row's choice itself, which is quicker than waiting for one that does. The product
// that makes hidden rows admits the next kernel only once the logits are there, so the one that mixes them
// has chosen, and has filled its rings, before its own input comes.
#include "backends/cuda/kernels/matvec.cuh"
#include "backends/cuda/kernels/route.cuh"

namespace plancha::cuda {
namespace {

constexpr int kMostBlockGroups = 256;

/// A block's groups. One that mixes has the same few of every slot's expert. Otherwise the slots' experts lie
/// end to end, and it has one range of them.
struct Range {
  INLINE explicit Range(const RoutedKernel& in) {
    const int paired = in.gating.interleaved, all = in.matrix.groups * (in.mixes ? 1 : in.routing.chosen);
    const auto group_at = [&](uint64_t block) { return int((all >> paired) * block / in.blocks) << paired; };
    const int first = group_at(blockIdx.x), own = group_at(blockIdx.x + 1) - first;
    low = in.mixes ? first : 0, span = in.mixes ? own : in.matrix.groups, skipped = first - low;
    groups = in.mixes ? own * in.routing.chosen : own;
    per_span = __fdividef(1, span);
  }
  INLINE int slot(int own) const { return int((skipped + own + 0.5F) * per_span); }
  INLINE int group(int own) const { return low + skipped + own - slot(own) * span; }

  int low, span;  // the groups of an expert that it walks through
  int skipped, groups;
  float per_span;
};

/// It goes on from the end of one slot's span to the start of the next one's.
struct RoutedFeed : Feed {
  INLINE RoutedFeed(Codec codec, const Range& range, const Share& share, const int64_t* offsets)
      : Feed(codec, share.matrix, range.group(share.group), share.column),
        begin(range.low * share.matrix.row_items),
        end(begin + range.span * share.matrix.row_items),
        offset(offsets + min(range.slot(share.group), kMaxChosenExperts)) {
    move(*offset);
  }

  INLINE void copy(Codec codec, const Matrix& matrix, char* stage) {
    Feed::copy(codec, matrix, stage);
    if (eighth != end) return;
    move(offset[1] - offset[0]);
    eighth = begin, ++offset;
  }

  uint32_t begin, end;
  const int64_t* offset;  // of this slot's matrix
};

// Writes each of the input's rows, padded, to shared memory. Returns this thread's share of the squares.
INLINE float stage_rows(const RoutedKernel& in, Codec codec, int padded_width, bool bytes, char* input) {
  constexpr int kHeld = 3;
  const int rows = in.mixes ? in.routing.chosen : 1, step = 8 * blockDim.x;
  const float* source = in.source + size_t(blockIdx.y) * rows * in.source_stride;
  const float per_row = __fdividef(1, padded_width);
  float squares = 0;
  for (int start = 8 * threadIdx.x; start < rows * padded_width; start += kHeld * step) {
    float4 x[kHeld][2];
    int columns[kHeld];
    UNROLLED (j, kHeld) {
      const int row = int((start + j * step + 4) * per_row);
      columns[j] = start + j * step - row * padded_width;
      UNROLLED (i, 2) {
        const bool exists = row < rows && columns[j] + 4 * i < in.width;
        x[j][i] = exists ? __ldcg(&at(source + row * in.source_stride + columns[j], i)) : splat(0);
      }
    }
    UNROLLED (j, kHeld) {
      const int place = start + j * step;
      if (place >= rows * padded_width) break;
      UNROLLED (i, 2) {
        if (in.width % 4 != 0) x[j][i] = first(x[j][i], in.width - columns[j] - 4 * i);
        if (!in.norm.weight || columns[j] + 4 * i >= in.width) continue;
        squares = dot(x[j][i], x[j][i], squares);
        x[j][i] = x[j][i] * at(in.norm.weight + columns[j], i);
      }
      stage_eight(codec, bytes, x[j], place / 8, input);
    }
  }
  return squares;
}

template <bool kBytes>
__global__ void __launch_bounds__(32 * kMostWarps, 2) routed_matvec(const __grid_constant__ RoutedKernel in) {
  extern __shared__ uint4 shared[];
  __shared__ float squares[kMostWarps];
  __shared__ Slot slots[kMaxChosenExperts];
  __shared__ int64_t offsets[kMaxChosenExperts + 1];

  const Matrix& matrix = in.matrix;
  const Codec& codec = matrix.codec;
  const Routing& routing = in.routing;
  const int token = blockIdx.y, lane = threadIdx.x % 32;
  if (in.mixes) admit_next();
  const Range range(in);
  if (range.groups == 0) return await_inputs();
  char* input = reinterpret_cast<char*>(shared);
  Share share(in, matrix, range.groups, input);
  if (!in.mixes) {
    for (int i = threadIdx.x * 8; in.norm.weight && i < in.width; i += blockDim.x * 8)
      prefetch(in.norm.weight + i);
    if (routing.bias && threadIdx.x * 8 < routing.count) prefetch(routing.bias + threadIdx.x * 8);
    if (!in.settled) await_inputs();
    admit_next();
  }
  if (share.warp == 0) {
    const Slot own = slots[lane] = choose(routing, token, in.mixes);
    offsets[lane] = max(own.expert, 0) * in.expert_bytes;
  }
  __syncthreads();
  RoutedFeed feed(codec, range, share, offsets);
  share.fill_ring(codec, feed);

  // A thread ends with a term: an output, of one slot. When they mix, a team of lanes has an output's terms.
  const int team_bits = in.mixes ? 32 - __clz(routing.chosen - 1) : 0;
  const int terms = in.mixes ? range.span * 8 << team_bits : range.groups * 8 >> in.gating.interleaved;
  struct Term {
    int row, slot, matrix_row, column;  // the first counts the block's rows
    bool exists;
  };
  const auto term_at = [&](int index) {
    const int output = index >> team_bits, member = index - (output << team_bits);
    const int own = member * range.span + (output / 8 << in.gating.interleaved), group = range.group(own);
    const int slot = range.slot(own), column = (group * 8 >> in.gating.interleaved) + output % 8;
    return Term{own * 8 + output % 8, slot, group * 8 + output % 8, column,
                index < terms && slot < routing.chosen && column < matrix.columns};
  };
  const auto place_of = [&](Term term) {
    return (in.mixes ? size_t(token) : size_t(token) * routing.chosen + term.slot) * in.stride + term.column;
  };
  // The term's bias; then its partner's, or what else joins the mixture.
  const auto load_addends = [&](Term term) {
    float2 addends{};
    if (!term.exists) return addends;
    if (matrix.bias) {
      const float* bias = matrix.bias + max(slots[term.slot].expert, 0) * matrix.groups * 8 + term.matrix_row;
      addends = {bias[0], in.gating.interleaved ? bias[8] : 0};
    }
    if (in.shared && term.slot == 0) addends.y = in.shared[place_of(term)] * slots[0].shared_weight;
    if (in.residual && term.slot == 0) addends.y += in.residual[place_of(term)];
    return addends;
  };

  if (!in.settled) await_inputs();
  const int padded_items = share.chunks * 8,
            slot_bytes = in.mixes ? padded_items * input_bytes(codec, kBytes) : 0;
  const float own_squares =
      over_team<Sum>(stage_rows(in, codec, padded_items * codec.item_weights(), kBytes, input));
  if (lane == 0) squares[share.warp] = own_squares;
  float2 addends = load_addends(term_at(threadIdx.x));
  __syncthreads();
  share.multiply<kBytes>(feed, [&](int own) { return input + range.slot(own) * slot_bytes; });
  if (in.settled) await_inputs();  // the kernel before may be reading where the result goes

  float scale = 1;
  if (in.norm.weight)
    scale = rsqrtf(over_team<Sum>(lane < in.warps ? squares[lane] : 0) / in.width + in.norm.epsilon);
  __syncthreads();
#pragma unroll 1
  for (int index = threadIdx.x; index - lane < terms; index += blockDim.x) {
    const Term term = term_at(index);
    if (index != threadIdx.x) addends = load_addends(term);
    const float sum = term.exists ? share.row_sum(term.row) * scale + addends.x : 0;
    if (in.mixes) {
      const bool counts = term.exists && slots[term.slot].expert >= 0;
      const float mixed =
          over_team<Sum>((counts ? sum * slots[term.slot].weight : 0) + addends.y, 1 << team_bits);
      if (term.exists && term.slot == 0) in.result[place_of(term)] = mixed;
    } else if (term.exists) {
      float4 x[] = {splat(in.gating.gates ? in.gating.gates[place_of(term)] : sum)};
      apply(in.gating, x,
            {splat(in.gating.interleaved ? share.row_sum(term.row + 8) * scale + addends.y : sum)});
      in.result[place_of(term)] = x[0].x;
    }
  }
}

}  // namespace

bool fit(const Card& card, RoutedKernel& kernel) {
  const Matrix& matrix = kernel.matrix;
  const int chosen = kernel.routing.chosen;
  // Blocks divide `count` pieces of `step` groups each.
  const int step = kernel.mixes ? chosen : kernel.gating.interleaved ? 2 : 1;
  const int count = matrix.groups * chosen / step;
  kernel.input_bytes =
      (kernel.mixes ? chosen : 1) * round_up(matrix.row_items, 8) * input_bytes(matrix.codec, kernel.bytes);
  kernel.blocks = std::max(card.cores * (card.overlaps ? 1 : 2) / kernel.routing.tokens,
                           ceil_div(count, kMostBlockGroups / step));
  return fit_rings(card, {&matrix, 1}, ceil_div(count, kernel.blocks) * step, kernel);
}

void launch(Stream& stream, const RoutedKernel& kernel) {
  run(stream, kernel.bytes ? routed_matvec<true> : routed_matvec<false>,
      dim3(kernel.blocks, kernel.routing.tokens), 32 * kernel.warps,
      in_halves(stream.card, kernel.shared_bytes), kernel);
}

}  // namespace plancha::cuda

#pragma once

#include <cuda_runtime_api.h>

#include "backends/cuda/codec.h"
#include "backends/gpu/repack.h"
#include "backends/gpu/step.h"

// The kernels' arguments, and the functions that launch them.
namespace plancha::cuda {

/// Throws kOutOfMemory or kDevice unless `status` is success.
void check(cudaError_t status, const char* action);

struct Card {
  int index, capability, cores;
  int shared_bytes, core_shared_bytes;  // that a block may have, and that a core's blocks share
  bool overlaps;                        // a kernel can start before the one before it ends
  bool teams;                           // it has the kernels that only Hopper runs
};

struct Stream {
  cudaStream_t handle;
  Card card;
  bool chained = false;  // the next kernel may start early
};

/// Counters for blocks that hand their parts to the last one. Each is zero between kernels.
constexpr int kTickets = 4096;

struct Control : gpu::Control {
  uint32_t tickets[kTickets];
  int32_t sampled[1 << 16];  // the tokens that the last step chose
};

/// Rows as their producer left them: (the sum of `parts` arrays) * row_scales[row] + bias[column].
struct Source {
  const void* data;
  int stride;
  bool halves = false;  // a number out of f16's range is a fault
  int parts = 1, part_stride = 0;
  const float* row_scales = nullptr;
  const float* bias = nullptr;
};

struct Sink {
  void* data;
  int stride;
  bool halves = false;
};

/// A gpu::Product.
struct Matrix {
  const char* planes[gpu::kPlanes];
  const uint32_t* points;  // of a grid
  const float* bias;
  Format format;
  Codec codec;
  int groups, row_items;
  int first_column, columns;  // where its rows' sums go
  int first_block, blocks;    // in a launch over several matrices
};

/// A linear op's products, side by side.
struct Matrices {
  Matrix each[3];
  int count, width;
};

struct NormArguments {
  const float* weight;  // null for no norm
  const float* bias;
  float epsilon;
  bool centred;
};

/// Brings a step's tables over from the host.
struct BeginKernel {
  Control* control;
  const uint4* source;
  uint4* tables;
  int fixed_vectors;
};

struct CopyPagesKernel {
  const Control* control;
  const ulonglong2* pairs;
  int count, vectors;
};

struct EmbedKernel {
  const Control* control;
  Matrices tables;  // tokens, positions, token types; an absent one has no groups
  const gpu::RowEntry* rows;
  float* result;
  int tokens, stride;
  float scale;
};

struct SelectKernel {
  const float* source;
  float* result;
  const Output* outputs;
  int count, stride;  // of the result
  bool maximum;
  int joined_width = 0;  // of a source row, if an output's lie side by side
};

/// A linear op's activation, gate and residual.
struct FinishKernel {
  Control* control;
  Source source;
  const float* residual;
  Sink result;
  int rows, width;
  Activation activation;
  int up_offset;     // from a gate's column to its partner's; 0 for no gate
  bool interleaved;  // gate and up alternate in eights
};

/// source + residual, then a norm. Each of the outputs may be null.
struct NormKernel {
  Control* control;
  Source source;
  const float* residual;
  NormArguments norm;
  float *sum, *floats;
  Sink halves;
  float* row_scales;  // if not null, `halves` are scaled so that they cannot overflow
  int rows, width;
};

/// scale * (that + addend). It is a type apart because nvcc reads arguments past 128 bytes in another way.
struct AddingNormKernel : NormKernel {
  const float* addend;  // may be null
  float scale;
  NormArguments addend_norm;  // an RMS norm
};

/// scale * (RMS norm(source) + residual), which ends a block of layers such as Gemma's.
struct PostNorm {
  const float *weight, *residual;  // null for none
  float* result;
  float epsilon, scale;
};

/// Norm, product and epilogue for one row or a few.
struct MatvecKernel {
  Matrices matrices;
  NormArguments norm;
  const float *source, *residual;
  float* result;
  int tokens, stride;
  Activation activation;
  bool gated, bytes;  // `bytes`: the input may be quantised
  PostNorm before;    // with `bytes`, makes the input from `source`; then `norm`, if any, is an RMS norm
  // Set by fit().
  int warps, blocks, ring_bytes, input_bytes, shared_bytes;
  /// Whether any product of the step may have a `before`. They then all run one kernel: two in turn are
  /// slower.
  bool among_post_norms;
  bool admits_late;  // the next kernel starts only when all before this one have ended
};
/// Chooses the launch from the matrices' shapes. False if the input does not fit in shared memory.
bool fit(const Card& card, MatvecKernel& kernel);

/// What makes an expert's hidden row from its sums. All zeros leave them as they are.
struct Gating {
  Activation activation;
  float limit;
  bool interleaved;    // gate and up alternate in eights
  const float* gates;  // or an earlier launch left the gate's sums here, laid out as the result
};

/// A *pair* is a slot of a row, numbered row * chosen + slot. A tile has some of one expert's pairs, or none.
struct Tile {
  int expert, pairs;
};

/// Makes a product one of tiles, each by its expert's matrix. The result has a row for each pair.
struct Grouping {
  const Tile* tiles;
  const int* pairs;            // `tile_pairs` places for each tile
  int tile_count, tile_pairs;  // no tiles in a plain product
  int row_pairs;               // that share a row of the input
  int64_t expert_bytes;        // from one matrix to the next
  Gating gating;
  bool halves;  // the result is f16
};

/// Sums for up to hundreds of rows of f16, on tensor cores, in `parts` that divide the width.
struct MatmulKernel {
  Control* control;
  Matrices matrices;
  const void* source;
  const float* row_scales;
  void *result, *arranged;            // the second is scratch
  int tokens, source_stride, stride;  // if grouped, `tokens` counts the tiles' places
  bool gates;  // in one part, with rows of gate and up in turn: the result is silu(gate) * up, in f16
  Grouping grouping;
  // Set by fit().
  int blocks, parts;
  int64_t arranged_bytes;
};
void fit(const Card& card, MatmulKernel& kernel);
/// Whether it has a kernel for hundreds of rows of these.
bool suits_teams(const Card& card, const Matrices& matrices);
/// The same, however few their weights.
bool runs_on_teams(const Card& card, const Matrices& matrices);

/// activation(source * weights^T + bias) for many rows, all in f16 with no padding.
struct ActivatedKernel {
  Control* control;
  const void *source, *weights;
  const float* bias;  // may be null
  void* result;
  int tokens, width, columns;  // the last two are multiples of 8
  Activation activation;
};
/// On a card with teams.
bool fuses(Activation activation);

/// Writes the rows of a matrix whose columns of sums fall within [first, end), as plain rows from `first` on.
struct UnpackKernel {
  Matrix matrix;
  Sink result;
  float* bias;  // by column of sums; may be null
  int first, end;
};

/// A cache layer. In a page each head has 32 keys, then 32 values, then with 8 bits a float scale for each.
struct Cache {
  int64_t offset;
  int kv_heads, head_dim;
  int number_bytes, row_bytes, head_bytes;
};

struct Heads {
  Source source;  // queries, then keys, then values
  int count;      // of queries
  Cache cache;
  const gpu::RowEntry* rows;
  const float *rotations, *query_rotations, *query_norm, *key_norm;  // each may be null
  float epsilon;
  bool value_norm;
};

struct RopeStoreKernel {
  Control* control;
  Heads heads;
  Sink queries;  // may be null
  int tokens;
  bool stores;
};

struct AttentionKernel {
  Control* control;
  Heads heads;
  Sink result;
  const gpu::TileEntry* tiles;
  const gpu::Address* tables;
  const float *relative_bias, *sinks, *gate;  // each may be null
  float4* parts;
  int tile_count, most_keys, window, radius, reach;
  float scale, soft_cap;
  Mask mask;
  bool wide, sees_blocks;
  bool stores;  // it does rope_store's work too
  bool direct;  // keys and values are f16 beside the queries, not in the cache
  // Set by fit().
  int group, slices, tile_blocks, blocks, splits, stages, part_vectors, shared_bytes;
};
bool attends_on_tensor_cores(const Card& card, const Cache& cache);
void fit(const Card& card, AttentionKernel& kernel);

struct ScanKernel {
  Control* control;
  StateLayer layer;
  Source source;
  Sink result;
  const gpu::ScanEntry* spans;
  const gpu::Address* tables;
  const float *convolution, *decay_rate, *decay_bias, *norm;
  int span_count, tokens;
  int matrix_floats, history_floats;
  int first_slot, page_slots, slot_bytes;
  float epsilon;
  bool tiled;
};

/// The same for long spans, whose heads are multiples of 4 wide, in three launches.
struct ChunkedScanKernel {
  enum class Phase { kPrepare, kCarry, kFinish };
  ScanKernel scan;
  uint4* records;  // [chunks][value heads]
  int chunks;
  Phase phase;
};

struct SampleKernel {
  Control* control;
  const float* source;
  const gpu::SamplingEntry* samplings;
  const uint32_t* tables;
  float *adjusted, *peaks;  // for each output: the vocabulary in whole chunks of eight, and a float a chunk
  float4* summaries;        // one a part
  Candidate* choices;
  int outputs, vocabulary;
  int parts;  // set by fit()
};
void fit(const Card& card, SampleKernel& kernel);

/// The Map op, and what the custom op does to the result of a user's kernel.
struct MapKernel {
  const float *source, *vector, *factor, *addend;  // the last three may be null
  float* result;
  int rows, stride, factor_stride;
  float in_scale, scale;
  Activation activation;
  bool bans;
  const float* columns;  // may be null
};

/// Reads memory as fast as the card can.
struct StreamKernel {
  uint4* source;
  int vectors;
};

void launch(Stream& stream, const BeginKernel& kernel);
void launch(Stream& stream, const CopyPagesKernel& kernel);
void launch(Stream& stream, const EmbedKernel& kernel);
void launch(Stream& stream, const SelectKernel& kernel);
void launch(Stream& stream, const FinishKernel& kernel);
void launch(Stream& stream, const AddingNormKernel& kernel);
void launch(Stream& stream, const MatvecKernel& kernel);
void launch(Stream& stream, const MatmulKernel& kernel);
void launch(Stream& stream, const ActivatedKernel& kernel);
void launch(Stream& stream, const UnpackKernel& kernel);
void launch(Stream& stream, const RopeStoreKernel& kernel);
void launch(Stream& stream, const AttentionKernel& kernel);
void launch(Stream& stream, const ScanKernel& kernel);
void launch(Stream& stream, const ChunkedScanKernel& kernel);
void launch(Stream& stream, const SampleKernel& kernel);
void launch(Stream& stream, const MapKernel& kernel);
void launch(Stream& stream, const StreamKernel& kernel);
void launch(Stream& stream, const gpu::Repack& kernel);

/// The compute capability, times ten, that the current card's kernels were built for. Throws if it has none.
int kernel_architecture();
bool has_teams();

}  // namespace plancha::cuda

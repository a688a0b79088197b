#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "backends/cpu/step.h"

// The cache, and the two ops that use it.
namespace plancha::cpu {
namespace {

/// A span with few queries makes few tasks, so its keys are shared out in parts of this many. The parts do
/// not depend on the threads, and so neither does the result.
constexpr int kPartKeys = 2 * kChunk;

constexpr int kNoLimit = 1 << 29;

/// Joins the results of tasks that differ only in their keys.
void merge(std::span<const AttentionTask> parts) {
  const AttentionTask& task = parts[0];
  const int dim = task.head.head_dim;
  for (int r = 0; r < task.rows; ++r) {
    const auto result = [&](const AttentionTask& part) { return part.partial + ptrdiff_t(r) * (dim + 1); };
    float largest = std::numeric_limits<float>::lowest(), total = 0;
    for (const AttentionTask& part : parts) largest = std::max(largest, result(part)[dim]);
    for (const AttentionTask& part : parts) total += std::exp(result(part)[dim] - largest);
    float* out = task.out + ptrdiff_t(r / task.group) * task.width + ptrdiff_t(r % task.group) * dim;
    std::fill_n(out, dim, 0);
    for (const AttentionTask& part : parts) {
      const float share = std::exp(result(part)[dim] - largest) / total;
      for (int i = 0; i < dim; ++i) out[i] += share * result(part)[i];
    }
  }
}

}  // namespace

Cache::Cache(const Program& program, Precision precision)
    : layers_(program.cache_layers),
      states_(program.state_layers),
      half_(precision == Precision::kAuto),
      layout_(layers_, [this](const CacheLayer& layer) { return head_bytes(layer); }, states_) {}

int64_t Cache::head_bytes(const CacheLayer& layer) const {
  const int scale_bytes = half_ ? sizeof(float) : 0;
  return int64_t(2) * kPageTokens * (layer.head_dim * element_bytes(layer) + scale_bytes);
}

CachedHead Cache::head(int layer, int head) const {
  return {layout_.offsets[layer] + head * head_bytes(layers_[layer]), layers_[layer].head_dim,
          element_bytes(layers_[layer])};
}

float* Cache::piece(const std::vector<int>& state, int layer, int piece) const {
  if (state.empty()) return nullptr;
  const int slot = layout_.first_slots[layer] + piece;
  return reinterpret_cast<float*>(pages_[state[slot / layout_.page_slots]] +
                                  slot % layout_.page_slots * layout_.slot_bytes);
}

void Cache::grow(int pages) {
  const int64_t added = pages - std::ssize(pages_);
  if (added <= 0) return;
  std::byte* slab =
      slabs_.emplace_back(added * page_bytes() + kSlackFloats * sizeof(float), "the cache").data();
  for (int64_t page = 0; page < added; ++page) pages_.push_back(slab + page * page_bytes());
}

void Step::operator()(const RopeStore& op) const {
  const CacheLayer& layer = cache.layer(op.cache_layer);
  const int kv_heads = op.stores ? layer.kv_heads : 0;
  const ptrdiff_t dim = layer.head_dim;
  static const std::vector<float> ones(kMaxHeadDim + kSlackFloats, 1);
  std::vector<std::pair<std::byte*, int>> slots;  // a page and a place in it, for each row
  slots.reserve(batch.rows());
  for (const Span& span : batch.spans)
    for (int index = span.start; index < span.start + span.length; ++index)
      slots.emplace_back(cache.pages()[span.pages[layer.group][index / kPageTokens]], index % kPageTokens);

  // A head at a time over a run of rows, as neighbouring tokens' keys share cache lines.
  pool.run(ceil_div(batch.rows(), kPageTokens), [&](int run) {
    float normed[kMaxHeadDim + kSlackFloats], rotated[kMaxHeadDim + kSlackFloats];
    float normed_value[kMaxHeadDim + kSlackFloats];
    const int first = run * kPageTokens, end = std::min(first + kPageTokens, batch.rows());
    const auto prepare = [&](int index, int head, std::optional<Weight> norm, float* out) {
      const float* in = row(op.in, index) + head * dim;
      if (norm) kernels.norm(in, int(dim), weights.floats(norm), nullptr, op.epsilon, false, normed);
      if (norm) in = normed;
      const std::optional<int> rotary = head < op.heads && op.query_rotary ? op.query_rotary : op.rotary;
      if (rotary) kernels.rotate(in, &batch.rotations[*rotary][index * dim], int(dim), out);
      return rotary ? out : in;
    };
    for (int index = first; index < end; ++index) {
      for (int head = 0; head < op.heads; ++head) {
        float* out = row(*op.queries, index) + head * dim;
        if (const float* query = prepare(index, head, op.query_norm, out); query != out)
          std::copy_n(query, dim, out);
      }
    }
    for (int head = op.heads; head < op.heads + kv_heads; ++head) {
      const CachedHead place = cache.head(op.cache_layer, head - op.heads);
      for (int index = first; index < end; ++index) {
        const float* value = row(op.in, index) + (head + kv_heads) * dim;
        if (op.value_norm)
          kernels.norm(value, int(dim), ones.data(), nullptr, op.epsilon, false, normed_value);
        kernels.store(prepare(index, head, op.key_norm, rotated), op.value_norm ? normed_value : value, place,
                      slots[index].first, slots[index].second);
      }
    }
  });
}

void Step::operator()(const Attention& op) const {
  const CacheLayer& layer = cache.layer(op.cache_layer);
  const int columns = op.relative_bias ? int(weights.count(*op.relative_bias)) / op.heads : 0;
  const int window = op.window(layer.window);
  AttentionTask task{.width = width(op.out),
                     .group = op.heads / layer.kv_heads,
                     .window = window != 0 ? window : kNoLimit,
                     .ahead = op.mask == Mask::kCausal ? 0
                              : op.radius != 0         ? op.radius
                                                       : kNoLimit,
                     .scale = op.scale,
                     .soft_cap = op.soft_cap,
                     .reach = columns / 2,
                     .pages = cache.pages()};
  std::vector<AttentionTask> tasks;
  std::vector<std::pair<size_t, size_t>> splits;  // the first task and the number of parts
  int64_t partial_floats = 0;
  int first_token = 0;
  for (const Span& span : batch.spans) {
    const int query_rows = span.length * task.group;
    const int first_key = std::max(span.start + 1 - task.window, 0);
    const int end_key = op.mask == Mask::kCross ? span.source_length : span.start + span.length;
    const int parts = query_rows <= kMaxAttentionRows ? std::max((end_key - first_key) / kPartKeys, 1) : 1;
    task.start = span.start;
    task.page_table = (op.mask == Mask::kCross ? span.source_pages : span.pages[layer.group]).data();
    task.blocks = op.sees_blocks ? &span : nullptr;
    for (ptrdiff_t head = 0; head < layer.kv_heads; ++head) {
      task.head = cache.head(op.cache_layer, int(head));
      task.queries = row(op.queries, first_token) + head * task.group * layer.head_dim;
      task.out = row(op.out, first_token) + head * task.group * layer.head_dim;
      if (op.relative_bias) task.bias = weights.floats(op.relative_bias) + head * task.group * columns;
      if (parts > 1) splits.emplace_back(tasks.size(), parts);
      if (parts > 1) partial_floats += int64_t(parts) * query_rows * (layer.head_dim + 1);
      for (task.first_row = 0; task.first_row < query_rows; task.first_row += kMaxAttentionRows) {
        task.rows = std::min(kMaxAttentionRows, query_rows - task.first_row);
        for (int part = 0; part < parts; ++part) {
          task.first_key = first_key + part * kPartKeys;
          task.end_key = part + 1 < parts ? task.first_key + kPartKeys : end_key;
          task.sinks = op.sinks && part == 0 ? weights.floats(op.sinks) + head * task.group : nullptr;
          tasks.push_back(task);
        }
      }
    }
    first_token += span.length;
  }

  auto* partial = reinterpret_cast<float*>(scratch.reserve(partial_floats * int64_t(sizeof(float))));
  for (const auto& [first, parts] : splits)
    for (AttentionTask& part : std::span(tasks).subspan(first, parts))
      part.partial = std::exchange(partial, partial + ptrdiff_t(part.rows) * (layer.head_dim + 1));
  pool.run(int(tasks.size()), [&](int i) { kernels.attend(tasks[i]); });
  pool.run(int(splits.size()),
           [&](int i) { merge(std::span(tasks).subspan(splits[i].first, splits[i].second)); });
  if (op.gate)
    (*this)(Map{.in = *op.gate, .out = op.out, .activation = Activation::kSigmoid, .factor = op.out});
}

}  // namespace plancha::cpu

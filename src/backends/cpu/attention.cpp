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

Cache::Cache(std::vector<CacheLayer> layers, Precision precision)
    : layers_(std::move(layers)), half_(precision == Precision::kAuto) {
  for (const CacheLayer& layer : layers_)
    offsets_.push_back(offsets_.back() + layer.kv_heads * head_bytes(layer));
}

int64_t Cache::head_bytes(const CacheLayer& layer) const {
  const int scale_bytes = element_bytes(layer) == 1 ? sizeof(float) : 0;
  return int64_t(2) * kPageTokens * (layer.head_dim * element_bytes(layer) + scale_bytes);
}

CachedHead Cache::head(int layer, int head) const {
  return {offsets_[layer] + head * head_bytes(layers_[layer]), layers_[layer].head_dim,
          element_bytes(layers_[layer])};
}

void Cache::grow(int pages) {
  const int64_t added = pages - std::ssize(pages_);
  if (added <= 0) return;
  std::byte* slab =
      slabs_.emplace_back(added * page_bytes() + kSlackFloats * sizeof(float), "the cache").data();
  for (int64_t page = 0; page < added; ++page) pages_.push_back(slab + page * page_bytes());
}

void Step::operator()(const RopeStore& op) const {
  const int kv_heads = cache.layer(op.cache_layer).kv_heads;
  const ptrdiff_t dim = cache.layer(op.cache_layer).head_dim;
  std::vector<std::pair<std::byte*, int>> slots;  // a page and a place in it, for each row
  slots.reserve(batch.rows());
  for (const Span& span : batch.spans)
    for (int index = span.start; index < span.start + span.length; ++index)
      slots.emplace_back(cache.pages()[span.pages[index / kPageTokens]], index % kPageTokens);

  // A head at a time over a run of rows, as neighbouring tokens' keys share cache lines.
  pool.run(ceil_div(batch.rows(), kPageTokens), [&](int run) {
    float normed[kMaxHeadDim + kSlackFloats], rotated[kMaxHeadDim + kSlackFloats];
    const int first = run * kPageTokens, end = std::min(first + kPageTokens, batch.rows());
    const auto prepare = [&](int index, int head, std::optional<Weight> norm, float* out) {
      const float* in = row(op.in, index) + head * dim;
      if (norm) kernels.norm(in, int(dim), weights.floats(norm), nullptr, op.epsilon, false, normed);
      if (norm) in = normed;
      if (op.rotate) kernels.rotate(in, &batch.rotations[index * dim], int(dim), out);
      return op.rotate ? out : in;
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
      for (int index = first; index < end; ++index)
        kernels.store(prepare(index, head, op.key_norm, rotated), row(op.in, index) + (head + kv_heads) * dim,
                      place, slots[index].first, slots[index].second);
    }
  });
}

void Step::operator()(const Attention& op) const {
  const CacheLayer& layer = cache.layer(op.cache_layer);
  const int columns = op.relative_bias ? int(weights.count(*op.relative_bias)) / op.heads : 0;
  AttentionTask task{.width = width(op.out),
                     .group = op.heads / layer.kv_heads,
                     .causal = op.mask == Mask::kCausal,
                     .window = op.mask == Mask::kCausal ? layer.window : 0,
                     .scale = op.scale,
                     .reach = columns / 2,
                     .pages = cache.pages()};
  std::vector<AttentionTask> tasks;
  std::vector<std::pair<size_t, size_t>> splits;  // the first task and the number of parts
  int64_t partial_floats = 0;
  int first_token = 0;
  for (const Span& span : batch.spans) {
    const int query_rows = span.length * task.group;
    const int first_key = task.window ? std::max(span.start + 1 - task.window, 0) : 0;
    const int end_key = op.mask == Mask::kCross ? span.source_length : span.start + span.length;
    const int parts = query_rows <= kMaxAttentionRows ? std::max((end_key - first_key) / kPartKeys, 1) : 1;
    task.start = span.start;
    task.page_table = (op.mask == Mask::kCross ? span.source_pages : span.pages).data();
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
}

}  // namespace plancha::cpu

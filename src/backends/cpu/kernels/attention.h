// The cache write, and flash attention: keys go by in blocks under a running softmax.
namespace plancha::cpu::HWY_NAMESPACE {

/// Returns the scale that `to` is in. For float16 that is 1, unless it would overflow.
template <class T>
HWY_INLINE float narrow(const float* from, int count, T* to) {
  if constexpr (std::is_same_v<T, int8_t>) return round_to_bytes(from, count, to);
  float scale = 1;
  if constexpr (std::is_same_v<T, Half>) {
    Floats sizes = splat(0);
    for (int i = 0; i < count; i += kLanes)
      sizes = hn::Max(sizes, hn::Abs(first_lanes(count - i, load(from + i))));
    const float peak = hn::GetLane(hn::MaxOfLanes(kF, sizes));
    if (peak > 0x1p15F) scale = peak * 0x1p-15F;
    for (int i = 0; i < count; i += kLanes)
      hn::StoreU(hn::DemoteTo(kNarrow<Half>, load(from + i) * splat(1 / scale)), kNarrow<Half>, to + i);
  } else if constexpr (std::is_same_v<T, float>) {
    for (int i = 0; i < count; i += kLanes) hn::StoreU(load(from + i), kF, to + i);
  }
  return scale;
}

template <class T>
void store_as(const float* key, const float* value, int head_dim, std::byte* place, int token) {
  T narrowed[2][kMaxHeadDim];
  const float key_scale = narrow(key, head_dim, narrowed[0]),
              value_scale = narrow(value, head_dim, narrowed[1]);
  T* keys = reinterpret_cast<T*>(place);
#pragma GCC unroll 8
  for (int i = 0; i < head_dim; ++i) keys[i * kPageTokens + token] = narrowed[0][i];
  std::memcpy(keys + (kPageTokens + token) * head_dim, narrowed[1], head_dim * sizeof(T));
  if constexpr (!std::is_same_v<T, float>) {
    auto* scales = reinterpret_cast<float*>(keys + 2 * kPageTokens * head_dim);
    scales[token] = key_scale;
    scales[kPageTokens + token] = value_scale;
  }
}

inline void store(const float* key, const float* value, const CachedHead& head, std::byte* page, int token) {
  const auto write = head.element_bytes == 1   ? store_as<int8_t>
                     : head.element_bytes == 2 ? store_as<Half>
                                               : store_as<float>;
  write(key, value, head.head_dim, page + head.offset, token);
}

template <class T>
class Attender {
 public:
  explicit Attender(const AttentionTask& task) : task_(task), dim_(task.head.head_dim) {}

  void run() {
    for (int r = 0; r < task_.rows; ++r) start_row(r);
    for (int block = task_.first_key / kChunk * kChunk; block < task_.end_key; block += kChunk) {
      for (int tile = 0; tile < task_.rows; tile += kTileRows) {
        const int rows = std::min(kTileRows, task_.rows - tile);
        // Every key in this range has been written, so no stale value is ever multiplied.
        const int first = std::max(rows_[tile].first_key, block);
        const int end = std::min(rows_[tile + rows - 1].end_key, block + kChunk);
        if (first >= end) continue;
        const int base = first / kPageTokens * kPageTokens;  // the key of the first score
        score(tile, rows, base, end);
        for (int r = 0; r < rows; ++r) weigh(tile + r, scores_[r].values, base, end);
        add_values(tile, rows, base, first, end);
      }
    }
    for (int r = 0; r < task_.rows; ++r) finish_row(r);
  }

 private:
  using Tile = FloatTile<T>;
  static constexpr int kStride = Tile::kInputStride;
  static constexpr bool kScaled = !std::is_same_v<T, float>;

  struct Row {
    int index, head;         // in the cache; in the group
    int64_t place;           // in the queries and the output
    int first_key, end_key;  // that it sees
    float largest, total;    // of the softmax so far
  };

  /// A row's floats, a chunk of its dimensions in each plane.
  using Planes = FloatInputs[kMaxHeadDim / kChunk][kMaxAttentionRows];
  static float* at(Planes& planes, int r, int i) { return planes[i / kChunk][r].values + i % kChunk; }

  const T* keys(int key) const {
    return as<T>(task_.pages[task_.page_table[key / kPageTokens]] + task_.head.offset);
  }
  const T* values(int key) const { return keys(key) + dim_ * kPageTokens; }

  /// The scales of the keys from `key` on, or with a `side` of 1, of the values.
  HWY_INLINE Floats scales(int key, int side) const {
    return load(as<float>(values(key) + dim_ * kPageTokens) + side * kPageTokens + key % kPageTokens);
  }

  /// Fetches a page's keys or values over `steps`. Only the first tile needs to.
  Prefetcher fetch(int tile, const T* panel, int steps) const {
    return {as<std::byte>(panel), tile == 0 ? int(dim_ * kPageTokens * sizeof(T)) / steps : 0};
  }

  void start_row(int r) {
    const int token = (task_.first_row + r) / task_.group, head = (task_.first_row + r) % task_.group;
    Row& row = rows_[r] = {task_.start + token,
                           head,
                           int64_t(token) * task_.width + head * dim_,
                           task_.first_key,
                           task_.end_key,
                           std::numeric_limits<float>::lowest(),
                           0};
    const int block_end = task_.blocks ? task_.blocks->block_end(row.index) : 0;
    row.end_key = std::min(row.end_key, std::max(row.index + 1 + task_.ahead, block_end));
    row.first_key = std::max(row.first_key, row.index + 1 - task_.window);
    if (task_.sinks) row.largest = task_.sinks[head], row.total = 1;
    for (int i = 0; i < round_up(dim_, kStrip); i += kLanes) {
      hn::Store(load(task_.queries + row.place + i) * splat(task_.scale), kF, at(queries_, r, i));
      hn::Store(splat(0), kF, at(sums_, r, i));
    }
  }

  void score(int tile, int rows, int base, int end) {
    for (int key = base; key < end; key += kStrip) {
      const int next = key / kPageTokens * kPageTokens + kPageTokens, steps = ceil_div(dim_, kPrefetchDepth);
      Prefetcher ahead = fetch(tile, next < end ? keys(next) : values(base), steps * (kPageTokens / kStrip));
      ahead.next += key % kPageTokens / kStrip * steps * ahead.stride;
      for (int i = 0; i < dim_; i += kChunk, ahead.next += kChunk / kPrefetchDepth * ahead.stride)
        run_tile<Tile>(rows, at(queries_, tile, i), keys(key) + i * kPageTokens + key % kPageTokens,
                       kPageTokens, std::min(kChunk, dim_ - i),
                       Sums{scores_[0].values + key - base, kStride, i == 0}, ahead);
    }
  }

  /// Turns a row's scores into weights, and rescales its sums if the largest score has grown.
  void weigh(int r, float* scores, int base, int end) {
    Row& row = rows_[r];
    const int count = round_up(end - base, kLanes);
    const int first = std::clamp(row.first_key - base, 0, count),
              last = std::clamp(row.end_key - base, 0, count);
    for (int i = 0; kScaled && i < count; i += kLanes)
      hn::Store(load(scores + i) * scales(base + i, 0), kF, scores + i);
    for (int i = 0; task_.soft_cap != 0 && i < count; i += kLanes)
      hn::Store(tanh(load(scores + i) * splat(1 / task_.soft_cap)) * splat(task_.soft_cap), kF, scores + i);
    if (task_.bias) {
      const float* bias = task_.bias + row.head * (2 * task_.reach + 1) + task_.reach;
      for (int i = first; i < last; ++i)
        scores[i] += bias[std::clamp(base + i - row.index, -task_.reach, task_.reach)];
    }
    std::fill_n(scores, first, -kInfinity);
    Floats largest = splat(row.largest), total = splat(0);
    for (int i = 0; i < count; i += kLanes)
      largest = hn::Max(largest, first_lanes(last - i, load(scores + i), -kInfinity));
    largest = hn::MaxOfLanes(kF, largest);
    for (int i = 0; i < count; i += kLanes) {
      const Floats weights = first_lanes(last - i, exp(load(scores + i) - largest));
      hn::Store(kScaled ? weights * scales(base + i, 1) : weights, kF, scores + i);
      total += weights;
    }
    if (row.total != 0) {
      const Floats shrink = exp(splat(row.largest) - largest);
      for (int i = 0; i < dim_; i += kLanes) hn::Store(load(at(sums_, r, i)) * shrink, kF, at(sums_, r, i));
      row.total *= hn::GetLane(shrink);
    }
    row.total += sum_of(total);
    row.largest = hn::GetLane(largest);
  }

  void add_values(int tile, int rows, int base, int first, int end) {
    constexpr int kSteps = kPageTokens / kPrefetchDepth;
    for (int page = base; page < end; page += kPageTokens) {
      const int next = page + kPageTokens, from = std::max(page, first), depth = std::min(next, end) - from;
      const T* upcoming = next < end ? values(next) : keys(next < task_.end_key ? next : page);
      Prefetcher ahead = fetch(tile, upcoming, kSteps * ceil_div(dim_, kStrip));
      for (int i = 0; i < dim_; i += kStrip, ahead.next += kSteps * ahead.stride)
        run_tile<Tile>(rows, scores_[0].values + from - base, values(page) + (from - page) * dim_ + i, dim_,
                       depth, Sums{at(sums_, tile, i), kStride, false}, ahead);
    }
  }

  void finish_row(int r) {
    const Row& row = rows_[r];
    float* out = task_.partial ? task_.partial + r * (dim_ + 1) : task_.out + row.place;
    const Floats factor =
        splat(row.total == 0 ? 0 : 1 / row.total);  // a part of the keys may hold none of its
    for (int i = 0; i < dim_; i += kLanes) store_first(dim_ - i, load(at(sums_, r, i)) * factor, out + i);
    if (task_.partial) out[dim_] = row.largest + std::log(row.total);
  }

  Planes queries_, sums_;
  FloatInputs scores_[kTileRows];
  Row rows_[kMaxAttentionRows];
  const AttentionTask& task_;
  const int dim_;
};

inline void attend(const AttentionTask& task) {
  if (task.head.element_bytes == 1) return Attender<int8_t>(task).run();
  if (task.head.element_bytes == 2) return Attender<Half>(task).run();
  Attender<float>(task).run();
}

}  // namespace plancha::cpu::HWY_NAMESPACE

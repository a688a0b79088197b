#include <algorithm>
#include <utility>

#include "backends/gpu/glsl/lowering.h"
#include "base/arithmetic.h"

namespace plancha::glsl {
namespace {

constexpr int keys_in_step(bool fragments, int dim) { return !fragments ? 4 : dim <= 64 ? 32 : 16; }

int padded_dim(const CacheLayer& layer) { return round_up(layer.head_dim, layer.head_dim > 128 ? 128 : 32); }

// A wide head's sums do not fit in registers, so several workgroups each take a slice of its values.
int value_slices(bool tensor_cores, int dim) {
  return tensor_cores ? ceil_div(dim, 128) : ceil_div(dim, 256);
}

// Whether wide tiles run as attention_matrix.glsl has it: its queries must fit in registers, and a page in
// shared memory. A software driver would take a minute to compile it.
bool attends_by_matrices(const Target& target, int dim) {
  const int shared_bytes =
      2 * kPageTokens * (dim + std::min(dim, 128) + 16) + 14 * 16 * gpu::kWideTileTokens + 512;
  return target.tier == Tier::kMatrix && target.precision == Precision::kAuto && dim <= 256 &&
         shared_bytes <= target.device.shared_bytes &&
         target.settings.get("matrix_attention", target.device.kind != DeviceKind::kSoftwareGpu);
}

uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }

int number_bytes(const CacheLayer& layer, Precision precision) {
  return layer.eight_bit ? 1 : precision == Precision::kAuto ? 2 : 4;
}

// The most threads that can share a head's dimensions, eight at a time.
int most_lanes(const Limits& device, int dim) { return std::min((dim / 8) & -(dim / 8), device.subgroup); }

}  // namespace

using gpu::Dispatch;

PageLayout page_layout(const Program& program, Precision precision) {
  return {program.cache_layers,
          [&](const CacheLayer& it) {
            return 2 * kPageTokens * (padded_dim(it) * number_bytes(it, precision) + (it.eight_bit ? 4 : 0));
          },
          program.state_layers};
}

// The next op, if all that it does with the linear's output is to copy keys and values to a 16-bit cache.
const RopeStore* Lowering::plain_store_of(const Linear& linear) {
  if (linear.activation != Activation::kNone || linear.gated || linear.residual) return nullptr;
  const State& state = values_[linear.out];
  const auto* op =
      state.readers.size() == 1 && !state.wanted ? std::get_if<RopeStore>(state.readers[0]) : nullptr;
  if (!op || std::get_if<Linear>(state.readers[0] - 1) != &linear) return nullptr;
  if (!op->only_copies() || fold(*op) || (op->queries && !values_[*op->queries].alias)) return nullptr;
  const CacheLayer& cache = target_.program.cache_layers[op->cache_layer];
  return number_bytes(cache, target_.precision) == 2 && cache.head_dim == padded_dim(cache) ? op : nullptr;
}

void Lowering::bind_layer(Dispatch& dispatch, int layer, int heads) const {
  const CacheLayer& cache = target_.program.cache_layers[layer];
  dispatch.constants({{"HEAD_DIM", cache.head_dim},
                      {"DIM", padded_dim(cache)},
                      {"HEADS", heads},
                      {"KV_HEADS", cache.kv_heads},
                      {"NUMBER_BYTES", number_bytes(cache, target_.precision)},
                      {"FRAGMENT_ORDER", target_.has_fragments()}});
  dispatch.set("layer_offset", target_.page.offsets[layer]);
}

void Lowering::bind_cache(Dispatch& dispatch, int layer, int heads, const RopeStore* rope) {
  bind_layer(dispatch, layer, heads);
  if (!rope) {
    dispatch.reads("", cache_layers_[layer]);
    return;
  }
  const std::optional<int> query_rotary = rope->query_rotary ? rope->query_rotary : rope->rotary;
  dispatch.constants({{"ROTATE", rope->rotary.has_value()},
                      {"ROTATE_QUERIES", query_rotary.has_value()},
                      {"QUERY_NORM", rope->query_norm.has_value()},
                      {"KEY_NORM", rope->key_norm.has_value()},
                      {"VALUE_NORM", rope->value_norm},
                      {"EPSILON", bits_of(rope->epsilon)}});
  if (rope->stores) dispatch.writes("", cache_layers_[layer]);
  dispatch.reads("rows", table(group_of(layer).rows));
  if (rope->rotary) dispatch.set("rotations", layout_.rotations[*rope->rotary] / 4);
  if (query_rotary) dispatch.set("query_rotations", layout_.rotations[*query_rotary] / 4);
  dispatch.set("query_norm", target_.weights.vector(rope->query_norm))
      .set("key_norm", target_.weights.vector(rope->key_norm));
}

void Lowering::lower(const RopeStore& op) {
  if (&op == stored_ || fold(op)) return;
  const bool writes_queries = op.queries && !values_[*op.queries].alias;
  const int source = plain(op.in), result = writes_queries ? plain(*op.queries) : -1;
  const CacheLayer& cache = target_.program.cache_layers[op.cache_layer];
  const int heads = (writes_queries ? op.heads : 0) + (op.stores ? 2 * cache.kv_heads : 0);
  const int threads = std::min(device_.threads, 256),
            batch = shape_.tokens > 64 && cache.head_dim <= 128 ? 4 : 1;
  Dispatch& it =
      add("rope_store", "rope_store", threads)
          .constants(
              {{"FIRST_HEAD", writes_queries ? 0 : op.heads}, {"HEAD_COUNT", heads}, {"BATCH", batch}});
  it.reads("tables", table(0));
  bind_cache(it, op.cache_layer, op.heads, &op);
  it.constants({{"SOURCE_STRIDE", stride(op.in)}}).reads("source", source).set("tokens", shape_.tokens);
  if (writes_queries) it.writes("result", result).set("stride", stride(*op.queries));
  spread(it, ceil_div(int64_t(shape_.tokens) * heads, int64_t(threads / device_.subgroup) * batch));
}

// Shapes a dispatch of single tokens: a workgroup has the heads that share keys, and its teams divide the
// keys.
void Lowering::divide_keys(Dispatch& dispatch, const Attention& op, int tiles, int slices) {
  const CacheLayer& cache = target_.program.cache_layers[op.cache_layer];
  const bool fragments = target_.has_fragments();
  const int dim = padded_dim(cache), group = op.heads / cache.kv_heads, slice = dim / slices,
            lanes = fragments ? 4 : most_lanes(device_, slice);
  const int team_threads = fragments ? 32 : lanes, fewest_threads = std::max(device_.subgroup, 32);
  int threads = std::min(device_.threads, 256);
  if (fragments && device_.emulates_fragments) threads = 32;
  int heads = std::min(group, fragments ? 8 : std::clamp(64 * lanes / dim, 1, 8));
  const auto fits = [&] {
    return threads / team_threads * heads * (4 * slice + 16) + (heads + 2) * 4 * dim + 512 <=
           device_.shared_bytes;
  };
  while (group % heads != 0 || !fits()) {
    if (group % heads == 0 && threads > fewest_threads && (threads > 128 || heads == 1))
      threads /= 2;
    else
      --heads;
  }
  const int teams = threads / team_threads;
  const int step_keys = keys_in_step(fragments, dim);

  const int keys = most_keys(op, cache);
  const int workgroups = tiles * op.heads / heads * slices;
  const int most_splits = device_.cores * (fragments ? 1 : 4) / workgroups;
  const int splits = std::max(std::min({most_splits, keys / (teams * step_keys * 2), 64}), 1);

  dispatch.constants({{"THREADS", threads},
                      {"TILE_HEADS", heads},
                      {"LANES", lanes},
                      {"QUERIES", fragments ? 1 : heads},
                      {"KEY_TEAMS", teams},
                      {"STEP_KEYS", step_keys}});
  dispatch.workgroups = {op.heads / heads * slices, tiles, splits};
  if (splits > 1) {
    dispatch.tickets = workgroups;
    dispatch.writes("parts", scratch(dispatch.workgroup_count() * heads * (4 * slice + 16)));
  }
}

Dispatch& Lowering::attend(const Attention& op, int order, int first_tile, int tiles, bool wide) {
  const CacheLayer& cache = target_.program.cache_layers[op.cache_layer];
  const State& queries = values_[op.queries];
  const Value from = queries.alias.value_or(op.queries);
  const int source = plain(from), result = output(op.out, order), dim = padded_dim(cache);
  const bool fragments = target_.has_fragments(), matrices = wide && attends_by_matrices(target_, dim);
  const int gate = op.gate ? plain(*op.gate) : -1, slices = value_slices(fragments || matrices, dim);
  Dispatch& it =
      schedule_.dispatches.emplace_back(Dispatch{wide ? "attention, tiles" : "attention",
                                                 {matrices                     ? "attention_matrix"
                                                  : !fragments                 ? "attention"
                                                  : device_.emulates_fragments ? "attention_emulated"
                                                                               : "attention_fragments"}});
  bind_cache(it, op.cache_layer, op.heads, queries.rope);
  it.constants({{"MASK", int(op.mask)},
                {"WINDOW", op.window(cache.window)},
                {"RADIUS", op.radius},
                {"SEES_BLOCKS", op.sees_blocks},
                {"SCALE", bits_of(op.scale)},
                {"SOFT_CAP", bits_of(op.soft_cap)},
                {"SINKS", op.sinks.has_value()},
                {"GATE", op.gate.has_value()},
                {"SLICES", slices},
                {"REACH", op.relative_bias ? target_.weights.width(*op.relative_bias) / 2 : 0},
                {"STORES", queries.rope != nullptr},
                {"SOURCE_STRIDE", stride(from)},
                {"PREPARED_FOR", order}});
  it.reads("source", source).writes("result", result);
  if (op.gate) it.reads("gate", gate);
  const gpu::StepLayout::Group& group = group_of(op.cache_layer);
  it.reads("tiles", table(wide ? group.wide_tiles : group.narrow_tiles),
           first_tile * int64_t(sizeof(gpu::TileEntry)));
  it.reads("tables", table(0))
      .set("relative_bias", target_.weights.vector(op.relative_bias))
      .set("sinks", target_.weights.vector(op.sinks));
  if (!wide) {
    it.constants({{"HEAD_WORKGROUPS", slices}});
    divide_keys(it, op, tiles, slices);
    return it;
  }
  const int held = matrices ? 1 : 2;
  const int lanes = matrices ? ceil_div(device_.subgroup, 16)
                    : !fragments && dim > 128 && device_.threads >= 256
                        ? std::min(most_lanes(device_, dim / slices), 8)
                        : 4;
  // With the registers that these threads take, a core holds 256 of them.
  const bool joint = fragments && slices > 1 && device_.threads >= 256;
  const int tokens = gpu::kWideTileTokens / (joint && slices > 2 ? 2 : 1);
  const int head_workgroups = joint ? gpu::kWideTileTokens / tokens : slices;
  it.constants({{"THREADS", tokens / held * lanes * (joint ? slices : 1)},
                {"TILE_TOKENS", tokens},
                {"JOINT", joint},
                {"HEAD_WORKGROUPS", head_workgroups},
                {"LANES", lanes},
                {"QUERIES", held},
                {"STEP_KEYS", matrices ? kPageTokens : keys_in_step(fragments, dim)}});
  const auto [m, n, k] = device_.matrix_shape;
  if (matrices) it.constants({{"M", m}, {"N", n}, {"K", k}});
  it.workgroups = {op.heads * head_workgroups, tiles, 1};
  return it;
}

void Lowering::lower(const Attention& op) {
  const int head_dim = target_.program.cache_layers[op.cache_layer].head_dim;
  const int order = head_dim % 4 == 0 && width(op.out) % 128 == 0 ? direct_order(op.out) : 0;
  // Attention gets about a quarter of a matrix product's speed.
  const double token_work =
      16e-12 * width(op.out) * most_keys(op, target_.program.cache_layers[op.cache_layer]);
  bool is_first = true;
  for (const bool wide : {true, false}) {
    const int tiles = wide ? shape_.wide_tiles : shape_.narrow_tiles;
    const double tile_work = token_work * (wide ? gpu::kWideTileTokens : 4);
    const int step = int(std::clamp<double>(most_work_ / tile_work, 1, device_.workgroups[1]));
    for (int first = 0; first < tiles; first += step) {
      const int count = std::min(step, tiles - first);
      Dispatch& it = attend(op, order, first, count, wide);
      it.work = count * tile_work;
      it.shares_output = !std::exchange(is_first, false);
    }
  }
}

}  // namespace plancha::glsl

#include "backends/gpu/glsl/lowering.h"

#include <algorithm>

#include "backends/gpu/glsl/custom.h"
#include "base/arithmetic.h"
#include "base/error.h"
#include "plan/custom.h"

namespace plancha::glsl {

using gpu::Dispatch;

Lowering::Lowering(const Target& target, const gpu::StepShape& shape, const gpu::StepLayout& layout,
                   double most_work)
    : Planner(target.program, shape, layout),
      target_(target),
      device_(target.device),
      most_work_(most_work),
      prepared_(plan_.values.size()),
      sampled_(schedule_.add_buffer({gpu::Space::kNone})) {
  for (size_t i = 0; i < target.program.cache_layers.size(); ++i)
    cache_layers_.push_back(schedule_.add_buffer({gpu::Space::kNone}));
  walk([&](const auto& op) { lower(op); }, [&] { schedule_.pause(); },
       [&](Value value, int64_t offset) { read_back(value, offset); });
  schedule_.arrange();
  schedule_.most_work = most_work;
  for (const Dispatch& dispatch : schedule_.dispatches) schedule_.work += dispatch.work;
}

Dispatch& Lowering::add(std::string label, std::string_view kernel, int threads) {
  return schedule_.dispatches.emplace_back(Dispatch{std::move(label), {kernel, {{"THREADS", threads}}}});
}

void Lowering::spread(Dispatch& dispatch, int64_t count) const {
  const int64_t height = ceil_div(count, device_.workgroups[0]);
  dispatch.workgroups = {int(ceil_div(count, height)), int(height), 1};
}

void Lowering::sweep(Dispatch& dispatch, Value value) const {
  const int64_t vectors = int64_t(rows(value)) * stride(value) / 4;
  dispatch.set("vectors", vectors).workgroups[0] =
      int(std::min<int64_t>({ceil_div(vectors, 128), int64_t(8) * device_.cores, device_.workgroups[0]}));
}

int Lowering::plain(Value value) {
  State& state = values_[value];
  if (!state.buffer && state.norm) prepare(value, 0);
  if (!state.buffer) state.buffer = scratch(int64_t(4) * rows(value) * stride(value));
  return *state.buffer;
}

int Lowering::output(Value value, int order) {
  if (order == 0) return plain(value);
  auto& prepared = prepared_[value];
  if (prepared.empty())
    prepared[order] = {scratch(int64_t(2) * padded_tokens(rows(value)) * round_up(width(value), 128))};
  return prepared[order].buffer;
}

void Lowering::lower(const Embed& op) {
  const std::array tables = {std::optional(op.tokens), op.positions, op.token_types};
  const int result = plain(op.out);
  for (int kind = 0; kind < int(tables.size()); ++kind) {
    const std::optional<Weight>& weight = tables[kind];
    if (!weight) continue;
    for (const auto& [matrix, bias] : target_.weights.table(*weight)) {
      Dispatch& it =
          add("embed", "embed", std::max(matrix.layout.row_items <= 64 ? 64 : 128, device_.subgroup))
              .constants({{"TABLE", kind}});
      bind_matrix(it, matrix);
      it.reads("rows", table(layout_.groups[0].rows))
          .writes("result", result)
          .reads("", sampled_)
          .set("sampled", target_.sampled);
      it.set("first_row", matrix.first_column).set("row_count", matrix.columns).set("tokens", shape_.tokens);
      it.set("scale", kind == 0 ? op.scale : 1.0F);
      it.shares_output = matrix.first_column != 0;
      spread(it, shape_.tokens);
    }
  }
}

void Lowering::lower(const Select& op) {
  const int source = plain(op.in), result = plain(op.out), vectors = stride(op.out) / 4;
  Dispatch& it = add("select", "select", 128)
                     .constants({{"MAXIMUM", op.pooling == Pooling::kMax},
                                 {"JOINED_WIDTH", op.pooling == Pooling::kJoin ? width(op.in) : 0}});
  it.reads("source", source).writes("result", result).reads("outputs", table(layout_.outputs));
  it.set("vectors", vectors).set("count", shape_.outputs);
  const int depth = ceil_div(shape_.outputs, device_.workgroups[1]);
  it.workgroups = {ceil_div(vectors, 128), ceil_div(shape_.outputs, depth), depth};
}

void Lowering::lower(const Sample& op) {
  if (!shape_.samples) return;
  const int vocabulary = width(op.logits), chunks = ceil_div(vocabulary, 8), source = plain(op.logits);
  if (vocabulary > 1 << 24)
    fail(ErrorKind::kUnsupported, "a vocabulary of {} tokens is past the limit of 2^24", vocabulary);
  const int threads = std::min(device_.threads, device_.kind == DeviceKind::kDiscreteGpu ? 512 : 128);
  const int parts =
      std::clamp(2 * device_.cores / shape_.outputs, 1, std::min(ceil_div(chunks, threads), threads));
  const int64_t outputs = shape_.outputs;
  Dispatch& it = add("sample", "sample", threads);
  it.reads("source", source).reads("samplings", table(layout_.samplings)).reads("tables", table(0));
  it.writes("adjusted", scratch(outputs * chunks * 32)).writes("chunk_peaks", scratch(outputs * chunks * 4));
  it.writes("summaries", scratch(outputs * parts * 16)).writes("", sampled_).set("sampled", target_.sampled);
  it.writes("choices", schedule_.add_buffer({gpu::Space::kResults, 0, layout_.choices}))
      .set("vocabulary", vocabulary);
  it.workgroups = {parts, shape_.outputs, 1};
  it.tickets = shape_.outputs;
}

void Lowering::lower(const Custom& op) {
  const std::array buffers = {plain(op.input(0)), plain(op.input(1)), plain(op.input(2)), plain(op.out)};
  const int most_rows = device_.workgroups[1];
  const int across = std::min(workgroups_in_row(*op.kernel, width(op.out)), device_.workgroups[0]);
  for (int first = 0; first < rows(op.out); first += most_rows) {
    Dispatch it{"custom " + op.kernel->name,
                {"custom", {}, &spirv_of(*op.kernel)},
                {across, std::min(most_rows, rows(op.out) - first), 1}};
    const int64_t offset = int64_t(4) * first * stride(op.out);
    it.reads("x", buffers[0], offset).reads("y", buffers[1], offset).reads("z", buffers[2], offset);
    it.writes("result", buffers[3], offset).set("width", width(op.out)).set("stride", stride(op.out));
    for (const float parameter : op.parameters) it.set("parameters", parameter);
    it.shares_output = first != 0;
    schedule_.dispatches.push_back(std::move(it));
  }
  if (op.factor || op.bans) lower(Map{.in = op.out, .out = op.out, .factor = op.factor}, op.bans);
}

void Lowering::lower(const Map& op, bool bans) {
  const int source = plain(op.in), factor = op.factor ? plain(*op.factor) : -1;
  const int addend = op.addend ? plain(*op.addend) : -1, result = plain(op.out);
  Dispatch& it = add("map", "map", 128);
  it.constants({{"ACTIVATION", int(op.activation)},
                {"VECTOR", op.vector.has_value()},
                {"MULTIPLY", op.factor.has_value()},
                {"RESIDUAL", op.addend.has_value()},
                {"BANS", bans},
                {"GATHERS", op.columns.has_value()},
                {"WIDTH", width(op.out)}});
  it.reads("source", source).writes("result", result).set("vector", target_.weights.vector(op.vector));
  it.set("columns", target_.weights.vector(op.columns));
  if (op.factor)
    it.reads("factor", factor, int64_t(4) * op.factor_column).set("factor_vectors", stride(*op.factor) / 4);
  if (op.addend) it.reads("addend", addend);
  sweep(it.set("in_scale", op.in_scale).set("scale", op.scale).set("banned", kBannedLogit), op.out);
}

void Lowering::read_back(Value value, int64_t offset) {
  const int source = plain(value), result = schedule_.add_buffer({gpu::Space::kResults, 0, offset});
  sweep(add("read back", "copy", 128).reads("source", source).writes("result", result), value);
}

}  // namespace plancha::glsl

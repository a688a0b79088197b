#include "backends/cuda/lowering.h"

#include <algorithm>
#include <utility>

#include "backends/cuda/custom.h"
#include "base/arithmetic.h"
#include "base/strings.h"

namespace plancha::cuda {

Lowering::Lowering(const Target& target, const gpu::StepShape& shape, const gpu::StepLayout& layout, Run* run)
    : Planner(target.program, shape, layout),
      target_(target),
      run_(run),
      has_post_norms_(std::ranges::any_of(plan_.ops,
                                          [](const Op& op) {
                                            const auto* norm = std::get_if<Norm>(&op);
                                            return norm && norm->residual;
                                          })),
      sums_(values_.size()),
      halves_(values_.size()) {
  const auto* upload = run ? reinterpret_cast<const uint4*>(run->upload) : nullptr;
  emit("begin", 0,
       BeginKernel{target.control, upload, writes<uint4>(table(0)), int(layout.fixed_bytes / 16)});
  if (shape.page_copies != 0)
    emit("copy pages", 0,
         CopyPagesKernel{target.control, reads<ulonglong2>(table(layout.page_copies)), shape.page_copies,
                         int(target.page.bytes / 16)});
  walk([&](const auto& op) { lower(op); }, [&] { pause(); },
       [&](Value value, int64_t offset) { read_back(value, offset); });
}

gpu::Schedule Lowering::arranged() {
  schedule_.arrange();
  schedule_.dispatches.clear();
  return std::move(schedule_);
}

void* Lowering::access(int buffer, gpu::Dispatch::Access access) {
  if (buffer == kAbsent) return nullptr;
  if (!run_) {
    next_.arguments.push_back({"", 0, buffer, access});
    return nullptr;
  }
  const std::array bases = {run_->arena, run_->tables, run_->results};
  return bases.at(int(run_->buffers[buffer].space)) + run_->buffers[buffer].offset;
}

void Lowering::launched(std::string_view name, int size) {
  unsettled_.reset();
  if (!run_)
    schedule_.dispatches.push_back(std::exchange(next_, {}));
  else if (run_->stamp)
    run_->stamp(size == 0 ? std::string(name) : formatted("{} {}", name, size));
}

void Lowering::pause() {
  if (!run_) return schedule_.pause();
  run_->pause();
  run_->stream.chained = false;
}

Source Lowering::source(const Operand& operand) {
  Source bound = operand.source;
  bound.data = reads(operand.buffer);
  bound.row_scales = reads(operand.row_scales);
  if (operand.bias != kAbsent) bound.bias = reads(operand.bias);
  return bound;
}

void Lowering::lower(const Embed& op) {
  Matrices tables{};
  for (const auto weight : {std::optional(op.tokens), op.positions, op.token_types})
    tables.each[tables.count++] = weight ? matrix_of(target_.weights.table(*weight)[0]) : Matrix{};
  const int result = plain(op.out);
  emit("embed", 0,
       EmbedKernel{target_.control, tables, reads<gpu::RowEntry>(table(layout_.groups[0].rows)),
                   writes(result), shape_.tokens, stride(op.out), op.scale});
}

void Lowering::lower(const Select& op) {
  const int input = plain(op.in), result = plain(op.out);
  emit("select", 0,
       SelectKernel{reads(input), writes(result), reads<Output>(table(layout_.outputs)), shape_.outputs,
                    stride(op.out), op.pooling == Pooling::kMax,
                    op.pooling == Pooling::kJoin ? width(op.in) : 0});
}

void Lowering::lower(const Sample& op) {
  if (!shape_.samples) return;
  const int logits = plain(op.logits);
  const int64_t chunks = int64_t(shape_.outputs) * ceil_div(width(op.logits), 8);
  SampleKernel kernel{
      .control = target_.control,
      .source = reads(logits),
      .samplings = reads<gpu::SamplingEntry>(table(layout_.samplings)),
      .tables = reads<uint32_t>(table(0)),
      .adjusted = writes(scratch(chunks * 32)),
      .peaks = writes(scratch(chunks * 4)),
      .choices = writes<Candidate>(schedule_.add_buffer({gpu::Space::kResults, 0, layout_.choices})),
      .outputs = shape_.outputs,
      .vocabulary = width(op.logits)};
  fit(target_.card, kernel);
  kernel.summaries = writes<float4>(scratch(int64_t(16) * kernel.outputs * kernel.parts));
  emit("sample", 0, kernel);
}

void Lowering::lower(const Custom& op) {
  const std::array inputs = {plain(op.input(0)), plain(op.input(1)), plain(op.input(2))};
  const int result = plain(op.out);
  const CustomArguments arguments{reads(inputs[0]), reads(inputs[1]), reads(inputs[2]), writes(result),
                                  width(op.out),    stride(op.out),   op.parameters};
  if (run_) launch(run_->stream, *op.kernel, rows(op.out), arguments);
  launched("custom " + op.kernel->name, 0);
  if (op.factor || op.bans) lower(Map{.in = op.out, .out = op.out, .factor = op.factor}, op.bans);
}

void Lowering::lower(const Map& op, bool bans) {
  const int input = plain(op.in), factor = op.factor ? plain(*op.factor) : kAbsent;
  const int addend = op.addend ? plain(*op.addend) : kAbsent, result = plain(op.out);
  const float* factors = reads(factor);
  emit("map", width(op.out),
       MapKernel{reads(input), pointer<float>(target_.weights.vector(op.vector)),
                 factors ? factors + op.factor_column : nullptr, reads(addend), writes(result), rows(op.out),
                 stride(op.out), op.factor ? stride(*op.factor) : 0, op.in_scale, op.scale, op.activation,
                 bans, pointer<float>(target_.weights.vector(op.columns))});
}

void Lowering::read_back(Value value, int64_t offset) {
  const float* floats = reads(plain(value));
  if (run_)
    check(cudaMemcpyAsync(run_->results + offset, floats, size_t(4) * rows(value) * stride(value),
                          cudaMemcpyDeviceToHost, run_->stream.handle),
          "reading a result");
  if (run_) run_->stream.chained = false;
  launched("read back", 0);
}

Heads Lowering::heads_of(const Operand& input, int count, int cache_layer, const RopeStore* rope) {
  Heads heads{source(input), count, target_.caches[cache_layer],
              reads<gpu::RowEntry>(table(group_of(cache_layer).rows))};
  if (!rope) return heads;
  if (rope->rotary) heads.query_rotations = heads.rotations = reads(table(layout_.rotations[*rope->rotary]));
  if (rope->query_rotary) heads.query_rotations = reads(table(layout_.rotations[*rope->query_rotary]));
  heads.value_norm = rope->value_norm;
  heads.query_norm = pointer<float>(target_.weights.vector(rope->query_norm));
  heads.key_norm = pointer<float>(target_.weights.vector(rope->key_norm));
  heads.epsilon = rope->epsilon;
  return heads;
}

// Whether keys and values pass unchanged to the next op alone, as in an encoder: a later op overwrites them.
bool Lowering::is_transient(const RopeStore& op) const {
  if (!op.queries || !values_[*op.queries].alias || !op.only_copies() ||
      target_.caches[op.cache_layer].number_bytes != 2)
    return false;
  const Op* next = values_[*op.queries].readers[0];
  const auto& reader = std::get<Attention>(*next);
  if (reader.mask != Mask::kBidirectional || reader.cache_layer != op.cache_layer || reader.soft_cap != 0 ||
      reader.sinks)
    return false;
  while (++next != plan_.ops.data() + plan_.ops.size()) {
    if (const auto* store = std::get_if<RopeStore>(next)) return store->cache_layer == op.cache_layer;
    if (std::holds_alternative<Attention>(*next)) break;
  }
  return false;
}

void Lowering::lower(const RopeStore& op) {
  if (attends_on_tensor_cores(target_.card, target_.caches[op.cache_layer]) && fold(op)) return;
  const Operand input = any_form(op.in);
  if (input.source.halves && is_transient(op)) {
    direct_ = true;
    return;
  }
  Operand queries{kAbsent};
  if (op.queries && !values_[*op.queries].alias) {
    const Value value = *op.queries;
    if (narrows() && !values_[value].wanted)
      sums_[value] = {queries = new_halves(value)};
    else
      queries = any_form(value);
  }
  emit("rope_store", 0,
       RopeStoreKernel{target_.control, heads_of(input, op.heads, op.cache_layer, &op), sink(queries),
                       shape_.tokens, op.stores});
}

void Lowering::lower(const Attention& op) {
  const CacheLayer& cache = target_.program.cache_layers[op.cache_layer];
  const State& state = values_[op.queries];
  const Operand queries = any_form(state.alias.value_or(op.queries));
  // A mean of f16 values is within f16's range.
  const bool as_halves = target_.precision == Precision::kAuto && !cache.eight_bit && rows(op.out) > 1 &&
                         width(op.out) % 8 == 0 && only_feeds_products(op.out);
  const Operand result = as_halves ? halves_[op.out].emplace(new_halves(op.out)) : any_form(op.out);
  const int gate = op.gate ? plain(*op.gate) : kAbsent;
  const gpu::StepLayout::Group& group = group_of(op.cache_layer);
  const bool direct = std::exchange(direct_, false);
  for (const bool wide : {true, false}) {
    const int tiles = wide ? shape_.wide_tiles : shape_.narrow_tiles;
    if (tiles == 0) continue;
    AttentionKernel kernel{
        .control = target_.control,
        .heads = heads_of(queries, op.heads, op.cache_layer, state.rope),
        .result = sink(result),
        .tiles = reads<gpu::TileEntry>(table(wide ? group.wide_tiles : group.narrow_tiles)),
        .tables = reads<gpu::Address>(table(0)),
        .relative_bias = pointer<float>(target_.weights.vector(op.relative_bias)),
        .sinks = pointer<float>(target_.weights.vector(op.sinks)),
        .gate = reads(gate),
        .tile_count = tiles,
        .most_keys = most_keys(op, cache),
        .window = op.window(cache.window),
        .radius = op.radius,
        .reach = op.relative_bias ? target_.weights.width(*op.relative_bias) / 2 : 0,
        .scale = op.scale,
        .soft_cap = op.soft_cap,
        .mask = op.mask,
        .wide = wide,
        .sees_blocks = op.sees_blocks,
        .stores = state.rope != nullptr,
        .direct = direct};
    fit(target_.card, kernel);
    if (kernel.splits > 1)
      kernel.parts = writes<float4>(
          scratch(int64_t(16) * tiles * kernel.tile_blocks * kernel.splits * kernel.part_vectors));
    emit(wide ? "attention, tiles" : "attention", 0, kernel);
  }
}

}  // namespace plancha::cuda

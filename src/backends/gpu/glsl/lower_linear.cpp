#include <algorithm>
#include <bit>

#include "backends/gpu/glsl/lowering.h"
#include "base/arithmetic.h"
#include "base/strings.h"

namespace plancha::glsl {

namespace {

constexpr int kByteOrder = 16;   // in place of an item's size: the input is quantised, by halves of an item
constexpr int kFloat4Zero = 16;  // as float4_bytes() has it

int order_for(Method method, const gpu::Layout& layout) {
  return method == Method::kInt8 ? kByteOrder : layout.item_weights;
}

}  // namespace

using gpu::Dispatch;

void Lowering::bind_matrix(Dispatch& dispatch, const gpu::Matrix& matrix) {
  const FormatInfo& format = info(matrix.layout.format);
  const Grid grid = grid_of(format.format);
  dispatch.constants({{"BITS", format.bits},
                      {"BFLOAT", matrix.layout.format == Format::kBF16},
                      {"ZERO", grid                               ? gpu::zero_of(grid)
                               : format.codebook == &kFp4Codebook ? kFloat4Zero
                                                                  : format.zero},
                      {"CODEBOOK", format.codebook != nullptr || bool(grid)},
                      {"OFFSET", format.offset},
                      {"TWO_LEVEL", format.two_level},
                      {"SPLIT_SCALE", format.two_level && format.group == 16},
                      {"WIDTH", matrix.layout.width}});
  if (grid)
    dispatch.constants({{"POINT_WEIGHTS", grid.point_weights},
                        {"INDEX_BITS", grid.index_bits},
                        {"SIGN_BITS", grid.sign_bits},
                        {"SUB_SCALE_BITS", grid.sub_scale_bits},
                        {"UNIT_SHIFT", grid.unit_shift}});
  else if (int(format.format) >= kCommonFormatCount)
    dispatch.constants({{"SCALING", int(format.scaling)},
                        {"SCALE_ITEMS", format.scale_blocks},
                        {"FLOAT8", format.float8_codes}});
  dispatch.set("matrix", matrix.address).set("items", matrix.items());
}

void Lowering::bind_norm(Dispatch& dispatch, const Norm* norm) const {
  if (!norm) return;
  dispatch.constants({{"NORM", true}, {"CENTRED", norm->centred}, {"NORM_BIAS", norm->bias.has_value()}});
  dispatch.set("norm_weight", target_.weights.vector(norm->weight))
      .set("norm_bias", target_.weights.vector(norm->bias));
  dispatch.constants({{"EPSILON", std::bit_cast<uint32_t>(norm->epsilon)}});
}

Method Lowering::method_for(Value input) const {
  const bool halves = target_.precision == Precision::kAuto && target_.tier >= Tier::kMatrix;
  const Method method = !halves                   ? Method::kFloats
                        : target_.has_fragments() ? Method::kFragments
                                                  : Method::kMatrix;
  const int most = method == Method::kFragments ? 2 : method == Method::kMatrix ? 4 : 8;
  return rows(input) <= most ? Method::kMatvec : method;
}

Method Lowering::method_with(Method method, const gpu::Matrix& matrix) const {
  return method == Method::kFloats && target_.takes_int8(matrix.layout) ? Method::kInt8 : method;
}

// Whether a norm has a reader that cannot do it itself, or take it prepared.
bool Lowering::needs_floats(Value value) const {
  return values_[value].wanted || std::ranges::any_of(values_[value].readers, [&](const Op* op) {
           if (const auto* linear = std::get_if<Linear>(op)) return linear->residual == value;
           if (const auto* it = std::get_if<Experts>(op))
             return it->route == value || it->shared == value || it->residual == value;
           return !std::holds_alternative<Route>(*op);
         });
}

// The item size that a value can be written for directly, as f16, sparing a pass over it; or 0.
int Lowering::direct_order(Value value) const {
  const State& state = values_[value];
  if (method_for(value) < Method::kMatrix || width(value) % 4 != 0 || state.readers.size() != 1 ||
      !only_feeds_products(value))
    return 0;
  const auto products = target_.weights.products(std::get<Linear>(*state.readers[0]));
  const int order = products[0].matrix.layout.item_weights;
  return std::all_of(products.begin(), products.end(),
                     [&](auto& it) { return it.matrix.layout.item_weights == order; })
             ? order
             : 0;
}

void Lowering::lower(const Norm& op) {
  values_[op.out].norm = &op;
  if (op.is_plain()) return;
  plain(op.out);
  values_[op.out].norm = nullptr;
}

// Writes a value for matrices with items of this size, if that is not 0, and a norm as floats too if it has
// other readers.
void Lowering::prepare(Value value, int item_weights) {
  State& state = values_[value];
  const Norm* norm = state.buffer ? nullptr : state.norm;
  const int source = plain(norm ? norm->in : value),
            residual = norm && norm->residual ? plain(*norm->residual) : -1;
  const int parts = norm ? norm->parts : 1, vectors = round_up(width(value) / parts, 128) / 4;
  const bool bytes = item_weights == kByteOrder;
  const bool halves = item_weights != 0 && method_for(value) >= Method::kMatrix;
  const bool as_floats = norm && (item_weights == 0 || needs_floats(value));
  const int threads = std::clamp(int(std::bit_ceil(unsigned(ceil_div(vectors, 4)))),
                                 std::max(device_.subgroup, 32), device_.threads);

  Dispatch& it = add(formatted("{} {}", norm ? "norm" : "prepare", width(value)),
                     bytes ? "prepare_int8" : "prepare", threads);
  it.constants({{"WIDTH", width(value) / parts},
                {"PLAIN", as_floats},
                {"PREPARED_FOR", item_weights},
                {"HALVES", halves}});
  bind_norm(it, norm);
  it.reads("source", source).set("tokens", rows(value) * parts);
  if (residual >= 0) it.constants({{"RESIDUAL", true}}).reads("residual", residual);
  if (norm && norm->scale != 1) it.constants({{"SCALED", true}}).set("result_scale", norm->scale);
  spread(it, int64_t(rows(value)) * parts);
  if (as_floats) it.writes("result", state.buffer.emplace(scratch(int64_t(4) * rows(value) * stride(value))));
  if (item_weights == 0) return;
  Prepared& made = prepared_[value][item_weights];
  const int64_t padded_vectors = int64_t(padded_tokens(rows(value))) * vectors;
  it.writes("prepared", made.buffer = scratch(padded_vectors * (bytes ? 4 : halves ? 8 : 16)));
  if (bytes) it.writes("row_scales", made.row_scales.emplace(scratch(padded_vectors * 2)));
  if (halves) it.writes("row_scales", made.row_scales.emplace(scratch(int64_t(4) * rows(value))));
}

Lowering::Prepared Lowering::prepared(Value value, const Problem& problem) {
  const int item_weights = order_for(problem.method, problem.matrix.layout);
  if (!prepared_[value].contains(item_weights)) prepare(value, item_weights);
  return prepared_[value][item_weights];
}

Dispatch& Lowering::matvec(const Linear& op, const Problem& problem) {
  const gpu::Layout& layout = problem.matrix.layout;
  const Norm* norm = values_[op.in].norm;
  const int source = plain(norm ? norm->in : op.in);
  Launch launch = target_.choose(problem);
  const int groups = std::min(launch.rows / gpu::kGroupRows, problem.matrix.groups);

  // Tokens share a workgroup as far as their inputs fit in its shared memory.
  bool int8 = target_.takes_int8(layout);
  const auto tiles_that_fit = [&](int table_bytes = 0) {
    const int subgroups = launch.threads / device_.subgroup;
    const int terms = problem.experts ? groups : 0;
    const int room =
        (device_.shared_bytes - table_bytes - 4 * subgroups - 128) / (launch.tokens * problem.slots) -
        (launch.threads / problem.slots / 16 + groups + terms + 1) * 32 - 4 * subgroups - 32;
    return std::min(room / staged_tile_bytes(layout, int8), layout.tiles());
  };
  while (launch.tokens > 1 && tiles_that_fit() < layout.tiles()) launch.tokens = ceil_div(launch.tokens, 2);
  int8 = int8 && tiles_that_fit() == layout.tiles();
  const int table_bytes = int(problem.matrix.table_bytes());
  const bool stages_table = table_bytes != 0 && tiles_that_fit(table_bytes) >= (int8 ? layout.tiles() : 1);

  Dispatch& it = add("", int8 ? "matvec_int8" : "matvec", launch.threads);
  it.constants({{"TOKENS", launch.tokens},
                {"GROUPS", groups},
                {"IN_FLIGHT", launch.depth},
                {"STAGED_TILES", tiles_that_fit(stages_table ? table_bytes : 0)},
                {"STAGED_TABLE", stages_table}});
  it.constants({{"MIXED_DOT", device_.has_mixed_dot}});
  bind_norm(it, norm);
  it.reads("source", source);
  it.workgroups = {ceil_div(problem.matrix.groups, groups), ceil_div(problem.tokens, launch.tokens), 1};
  return it;
}

Dispatch& Lowering::matmul(const Linear& op, const Problem& problem) {
  const Prepared input = prepared(op.in, problem);
  const Launch launch = target_.choose(problem);
  const int team_groups = launch.rows / gpu::kGroupRows /
                          (problem.method == Method::kFragments ? launch.row_workers : launch.threads / 32);
  const auto [m, n, k] = device_.matrix_shape;
  const char* kernel = problem.method == Method::kFloats   ? "matmul_tiled"
                       : problem.method == Method::kInt8   ? "matmul_int8"
                       : problem.method == Method::kMatrix ? "matmul_matrix"
                       : device_.emulates_fragments        ? "matmul_emulated"
                                                           : "matmul_fragments";
  const bool whole_chunks =
      info(problem.matrix.layout.format).quantised() || problem.matrix.layout.width % 128 == 0;
  const int table_bytes = int(problem.matrix.table_bytes());
  const bool stages_table =
      table_bytes != 0 && pass_tokens(device_, problem.method, launch, table_bytes) != 0;
  Dispatch& it = add("", kernel, launch.threads);
  it.constants({{"TILE_ROWS", launch.rows},
                {"TILE_TOKENS", launch.tokens},
                {"ROW_WORKERS", launch.row_workers},
                {"ROW_SCALES", input.row_scales && problem.method != Method::kInt8},
                {"PASS_TOKENS", pass_tokens(device_, problem.method, launch, stages_table ? table_bytes : 0)},
                {"STAGED_TABLE", stages_table},
                {"WHOLE", whole_chunks && problem.matrix.groups % team_groups == 0},
                {"SPLIT", launch.splits > 1}});
  if (problem.method == Method::kMatrix)
    it.constants({{"M", m}, {"N", n}, {"K", k}, {"SIDES", launch.depth}});
  if (problem.method == Method::kFragments) it.constants({{"STAGE_SLABS", launch.depth}});
  it.reads("source", input.buffer);
  if (input.row_scales) it.reads("row_scales", *input.row_scales);
  it.set("groups", problem.matrix.groups);
  it.workgroups = {problem.token_tiles(launch.tokens),
                   ceil_div(problem.matrix.groups * gpu::kGroupRows, launch.rows), launch.splits};
  if (problem.experts) std::swap(it.workgroups[0], it.workgroups[1]);
  if (launch.splits > 1) {
    it.tickets = it.workgroups[0] * it.workgroups[1];
    it.writes("parts", scratch(it.workgroup_count() * launch.rows * launch.tokens * 4));
  }
  return it;
}

// `is_up` if the result holds a gate in another format, to multiply by. `order` is as output() takes it.
Dispatch& Lowering::multiply(const Linear& op, const gpu::Product& product, const Problem& problem,
                             bool is_up, int order) {
  const gpu::Matrix& matrix = product.matrix;
  const int result = output(op.out, order);
  Dispatch& it = problem.method == Method::kMatvec ? matvec(op, problem) : matmul(op, problem);
  it.label = (problem.experts ? "experts " : "linear ") + problem.name();
  bind_matrix(it, matrix);
  it.constants({{"ACTIVATION", is_up ? 0 : int(op.activation)},
                {"GATED", matrix.gated},
                {"BIAS", product.bias != 0},
                {"MULTIPLY", is_up}});
  if (problem.method == Method::kMatvec)
    last_matvecs_.push_back(schedule_.dispatches.size() - 1);
  else
    it.constants({{"PREPARED_FOR", order},
                  {"LAST_COLUMNS", order != 0 ? matrix.columns % 128 : 0},
                  {"ALIGNED", matrix.first_column % 4 == 0 && matrix.columns % 4 == 0}});
  it.writes("result", result, int64_t(4) * matrix.first_column).set("bias", product.bias);
  it.set("tokens", problem.tokens).set("columns", matrix.columns).set("stride", stride(op.out));
  it.shares_output = matrix.first_column != 0;
  const int tokens = problem.tokens * problem.slots;
  it.work = 1e-11 * double(matrix.bytes()) * std::clamp(problem.experts, 1, tokens) +
            2e-12 * matrix.groups * gpu::kGroupRows * matrix.layout.width * tokens;
  return it;
}

// Has the matvecs before this op start on its weights as they end.
void Lowering::link_upcoming(gpu::Address weights, int64_t bytes) {
  if (device_.quirks.orderly && !last_matvecs_.empty()) {
    Dispatch& it = schedule_.dispatches[last_matvecs_[0]].constants({{"TOUCH", true}});
    it.set("upcoming", weights).set("upcoming_bytes", std::min(bytes, int64_t(1) << 30));
  }
  last_matvecs_.clear();
}

// Cuts the last dispatch, a matrix product, into pieces that each fit a submission.
void Lowering::cut_by_rows() {
  const Dispatch& last = schedule_.dispatches.back();
  const int tiles = last.workgroups[1];
  if (last.work <= most_work_ || last.tickets != 0) return;  // only small products have split sums
  const Dispatch whole = std::move(schedule_.dispatches.back());
  schedule_.dispatches.pop_back();
  const int step = std::max(int(tiles * most_work_ / whole.work), 1);
  for (int first = 0; first < tiles; first += step) {
    Dispatch& piece = schedule_.dispatches.emplace_back(whole).set("first_y", first);
    piece.workgroups[1] = std::min(step, tiles - first);
    piece.work *= double(piece.workgroups[1]) / tiles;
    piece.shares_output |= first != 0;
  }
}

void Lowering::lower(const Linear& op) {
  const auto products = target_.weights.products(op);
  const Method method = method_for(op.in);
  const bool gates_apart = op.gated && !products[0].matrix.gated;
  const bool may_narrow =
      target_.narrow_outputs && method >= Method::kMatrix && products.size() == 1 && !op.residual;
  const int order = may_narrow ? direct_order(op.out) : 0;
  stored_ = method >= Method::kMatrix && products.size() == 1 ? plain_store_of(op) : nullptr;
  int all_rows = 0;
  for (const auto& [matrix, bias] : products) {
    all_rows += matrix.groups * gpu::kGroupRows;
    if (method != Method::kMatvec) prepared(op.in, {method_with(method, matrix), matrix});
  }
  // A matvec folds its norm in, so other readers' copy can be made beside it.
  if (values_[op.in].norm && needs_floats(op.in)) plain(op.in);
  const int residual = op.residual ? plain(*op.residual) : -1;
  link_upcoming(products[0].matrix.address, products[0].matrix.bytes());

  for (const gpu::Product& product : products) {
    const gpu::Matrix& matrix = product.matrix;
    const bool is_up = gates_apart && matrix.layout.format != products[0].matrix.layout.format;
    Dispatch& it =
        multiply(op, product, {method_with(method, matrix), matrix, rows(op.in), all_rows}, is_up, order);
    if (op.residual && (!gates_apart || is_up))
      it.constants({{"RESIDUAL", true}}).reads("residual", residual, int64_t(4) * matrix.first_column);
    if (stored_) {
      bind_layer(it.constants({{"STORES", true}}), stored_->cache_layer, stored_->heads);
      it.writes("", cache_layers_[stored_->cache_layer])
          .reads("rows", table(group_of(stored_->cache_layer).rows));
    }
    if (method != Method::kMatvec) cut_by_rows();
  }
}

}  // namespace plancha::glsl

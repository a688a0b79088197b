#include <algorithm>
#include <bit>

#include "backends/gpu/glsl/lowering.h"
#include "base/arithmetic.h"

// kernels/routes.glsl says what pairs and lists are.
namespace plancha::glsl {
namespace {

/// How kernels/route.comp divides its work.
struct RouterLaunch {
  int threads, lanes, tokens, rows, token_teams, most_parts, most_in_flight;
};

RouterLaunch router_launch(const Limits& device, int tokens) {
  const int lanes = std::min(device.subgroup, 32), threads = std::min(device.threads, 256);
  if (tokens <= 4) return {threads, lanes, 1, 1, 1, 4, 6};
  if (device.kind == DeviceKind::kSoftwareGpu) return {128, lanes, 2, 2, 2, 2, 1};
  if (tokens <= 256) return {threads, lanes, 4, 4, 2, 4, 2};
  return {128, std::min(lanes, 8), 8, 4, 2, 1, 1};
}

}  // namespace

using gpu::Dispatch;

void Lowering::lower(const Route& op) {
  const Norm* norm = values_[op.in].norm;
  if (norm && (norm->centred || norm->bias)) norm = nullptr;
  const int source = plain(norm ? norm->in : op.in), result = plain(op.out);
  const int experts = target_.weights.rows(op.router), tokens = rows(op.in);
  const RouterLaunch launch = router_launch(device_, tokens);
  const int steps = ceil_div(width(op.in), 4 * launch.lanes);
  const int parts = std::clamp(steps / 2, 1, launch.most_parts), part_steps = ceil_div(steps, parts);

  Dispatch& it = add("route", "route", launch.threads);
  it.constants({{"EXPERTS", experts},
                {"CHOSEN", op.chosen},
                {"WIDTH", width(op.in)},
                {"LANES", launch.lanes},
                {"TOKENS", launch.tokens},
                {"ROWS", launch.rows},
                {"TOKEN_TEAMS", launch.token_teams},
                {"PARTS", parts},
                {"IN_FLIGHT", ceil_div(part_steps, ceil_div(part_steps, launch.most_in_flight))},
                {"SIGMOID", op.scoring == Route::Scoring::kSigmoid},
                {"NORMALISES", op.normalises},
                {"BIAS", op.bias.has_value()},
                {"SELECTION_BIAS", op.selection_bias.has_value()},
                {"EXPERT_SCALES", op.expert_scales.has_value()},
                {"SHARED_GATE", op.shared_gate.has_value()}});
  const gpu::Weights& weights = target_.weights;
  if (norm)
    it.constants({{"NORM", true}, {"EPSILON", std::bit_cast<uint32_t>(norm->epsilon)}})
        .set("norm_weight", weights.vector(norm->weight));
  it.set("router", weights.vector(op.router)).set("shared_gate", weights.vector(op.shared_gate));
  it.set("bias", weights.vector(op.bias)).set("selection_bias", weights.vector(op.selection_bias));
  it.set("expert_scales", weights.vector(op.expert_scales)).set("tokens", tokens);
  it.reads("source", source).writes("result", result);
  it.writes("parts", scratch(int64_t(4) * tokens * parts * (experts + 2)));
  const int tile_rows = launch.threads / launch.lanes / launch.token_teams * launch.rows;
  it.workgroups = {ceil_div(experts + op.shared_gate.has_value(), tile_rows),
                   ceil_div(tokens, launch.tokens * launch.token_teams), parts};
  it.tickets = it.workgroups[1];
  it.work = 2e-12 * tokens * experts * width(op.in);
  link_upcoming(weights.vector(op.router), int64_t(4) * experts * width(op.in));

  // These can run beside the route and the products of a shared expert, which come before the experts'.
  for (const Op* reader : values_[op.out].readers) {
    const auto* next = std::get_if<Experts>(reader);
    if (!next || next->route != op.out || method_for(*next) == Method::kMatvec) continue;
    const gpu::Stack stack = weights.hidden_stacks(*next)[0];
    const Problem problem = problem_of(*next, stack, tokens * next->chosen);
    if (next->in == op.in) prepared(op.in, problem);
    lists_of(*next, problem);
  }
}

// A matvec reads an expert again for each row that chose it. That beats sorting the rows while few share one.
Method Lowering::method_for(const Experts& op) const {
  constexpr int kFewRows = 32;
  constexpr double kBytesInTheTimeOfASort = 16e6;
  const Method method = method_for(op.in);
  const double pairs = double(rows(op.in)) * op.chosen, read = experts_read(op.count, pairs);
  const double tile_cost = method == Method::kFragments ? 1 : method == Method::kMatrix ? 1.5 : 2.5;
  const double bytes = 3.0 * double(target_.weights.down_stack(op).stride);
  const double allowance = rows(op.in) <= kFewRows ? kBytesInTheTimeOfASort / bytes : 0;
  return pairs <= tile_cost * read + allowance ? Method::kMatvec : method;
}

Problem Lowering::problem_of(const Experts& op, const gpu::Stack& stack, int result_rows) const {
  return {method_with(method_for(op), stack.matrix), stack.matrix, result_rows,
          stack.matrix.groups * gpu::kGroupRows, op.count};
}

int Lowering::lists_of(const Experts& op, const Problem& problem) {
  const int tile_tokens = target_.choose(problem).tokens, route = plain(op.route);
  const auto [found, is_new] = lists_.try_emplace({op.route, op.count, op.chosen, tile_tokens});
  if (!is_new) return found->second;
  const int lists = problem.token_tiles(tile_tokens);
  found->second = scratch(int64_t(4) * lists * (tile_tokens + 1));
  const int threads = device_.kind == DeviceKind::kSoftwareGpu ? 128 : problem.tokens <= 1024 ? 256 : 1024;
  Dispatch& it = add("sort", "sort_pairs", std::min(threads, device_.threads));
  it.constants({{"EXPERTS", op.count}, {"CHOSEN", op.chosen}});
  it.reads("route", route).writes("result", found->second);
  it.set("pairs", problem.tokens).set("lists", lists).set("tile_tokens", tile_tokens);
  return found->second;
}

Dispatch& Lowering::multiply(const Experts& op, const Linear& linear, const gpu::Stack& stack,
                             const Problem& problem, bool is_up, int order) {
  const bool sorted = problem.method != Method::kMatvec;
  const int route = sorted ? lists_of(op, problem) : plain(op.route);
  Dispatch& it = multiply(linear, stack, problem, is_up, order);
  it.constants({{"EXPERTS", op.count},
                {"CHOSEN", op.chosen},
                {"SOURCE_PAIRS", linear.in == op.in ? op.chosen : 1},
                {"EXPERT_STRIDE", stack.stride}});
  return it.reads(sorted ? "lists" : "route", route);
}

// Whether a matvec's workgroup can take all of a row's experts, each with some of its threads.
bool Lowering::mixes_in_matvec(const Experts& op, const gpu::Layout& down) const {
  constexpr int kOtherBytes = 10 << 10;
  return op.chosen == 1 || (op.chosen * std::max(device_.subgroup, 32) <= device_.threads &&
                            op.chosen * down.tiles() * staged_tile_bytes(down, target_.takes_int8(down)) <=
                                device_.shared_bytes - kOtherBytes);
}

void Lowering::lower(const Experts& op) {
  const auto stacks = target_.weights.hidden_stacks(op);
  const gpu::Stack down = target_.weights.down_stack(op);
  const Method method = method_for(op);
  const int pairs = rows(op.in) * op.chosen, columns = stacks[0].matrix.columns;
  const bool mixes = method == Method::kMatvec && mixes_in_matvec(op, down.matrix.layout);
  const Value hidden = add_value(pairs, columns), terms = mixes ? op.out : add_value(pairs, width(op.out));
  prepared_.resize(values_.size());
  const int route = plain(op.route), shared = op.shared ? plain(*op.shared) : -1;
  const int residual = op.residual ? plain(*op.residual) : -1;
  const bool narrows =
      target_.narrow_outputs && method >= Method::kMatrix && stacks.size() == 1 && columns % 4 == 0;

  last_matvecs_.clear();
  const Linear first{.in = op.in, .out = hidden, .activation = op.activation};
  for (const gpu::Stack& stack : stacks) {
    const bool is_up = &stack != stacks.data();
    multiply(op, first, stack, problem_of(op, stack, pairs), is_up,
             narrows ? down.matrix.layout.item_weights : 0)
        .constants({{"LIMIT", std::bit_cast<uint32_t>(op.limit)}});
    if (method != Method::kMatvec) cut_by_rows();
  }
  link_upcoming(down.matrix.address, down.stride);
  last_matvecs_.clear();

  Problem problem = problem_of(op, down, rows(terms));
  problem.slots = mixes ? op.chosen : 1;
  Dispatch* last = &multiply(op, {.in = hidden, .out = terms}, down, problem, false, 0);
  if (mixes) {
    last->constants({{"MIXES", true}}).looks_back = true;
  } else {
    if (method != Method::kMatvec) cut_by_rows();
    last_matvecs_.clear();
    const int source = plain(terms), result = plain(op.out);
    last = &add("mix", "mix", 128).constants({{"EXPERTS", op.count}, {"CHOSEN", op.chosen}});
    last->reads("route", route).reads("source", source).writes("result", result);
    sweep(last->set("row_vectors", stride(op.out) / 4), op.out);
  }
  if (op.shared) last->constants({{"SHARED_EXPERT", true}}).reads("shared_expert", shared);
  if (op.residual) last->constants({{"RESIDUAL", true}}).reads("residual", residual);
}

}  // namespace plancha::glsl

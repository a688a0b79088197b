#version 460
// Norm, linear and epilogue for one token or a few, at the speed of memory. A workgroup takes GROUPS groups
// of eight rows, which are one run of tiles; each team of 32 threads streams an equal share of that run.
// Over a stack of experts a workgroup takes one pair; or, if it MIXES, all of a row's, each with its own threads.
#include "common.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS;
  uvec2 matrix;
  Floats4 source;
  FixedFloats4 norm_weight, norm_bias;
  Floats result, residual;
  FixedFloats bias;
  uvec2 upcoming;  // the weights that the step reads next
  FreshFloats route, shared_expert;
  uint items, upcoming_bytes, tokens, columns, stride, awaited_before;
};

#define FRESH OVERLAP
#include "sync.glsl"
#include "routes.glsl"
#include "stack.glsl"
#include "weights.glsl"
#include "epilogue.glsl"

layout(constant_id = 30) const uint TOKENS = 1;
layout(constant_id = 31) const uint GROUPS = 2;
layout(constant_id = 32) const uint IN_FLIGHT = 4;  // items that a thread loads before it uses one
layout(constant_id = 33) const uint STAGED_TILES = 1;  // of the input; the rest does not fit in shared memory
layout(constant_id = 34) const bool NORM = false;
layout(constant_id = 35) const bool CENTRED = false;
layout(constant_id = 36) const bool NORM_BIAS = false;
layout(constant_id = 37) const bool MIXED_DOT = false;  // unsigned by signed bytes is fast
layout(constant_id = 38) const bool TOUCH = false;
layout(constant_id = 39) const uint EPSILON = 0;  // a float's bits
layout(constant_id = 40) const bool MIXES = false;
layout(constant_id = 41) const bool SHARED_EXPERT = false;

const uint PAIRS = MIXES ? CHOSEN : 1, INPUTS = TOKENS * PAIRS;  // TOKENS is 1 over a stack
const uint WORKERS = THREADS / PAIRS, TEAMS = WORKERS / 32;       // on one matrix
#define WORKER (PAIRS == 1 ? THREAD : THREAD % WORKERS)
const uint RUN = CEIL_DIV(GROUPS * TILES, TEAMS);
// A row can end only after this many items of a round.
const uint ROW_ALIGNMENT = (RUN | TILES | IN_FLIGHT) % 4 == 0 ? 4 : (RUN | TILES | IN_FLIGHT) % 2 == 0 ? 2 : 1;
const uint ITEM_VECTORS = ITEM_WEIGHTS / 4;
const uint VECTORS = CEIL_DIV(WIDTH, 4), PADDED_VECTORS = TILES * ITEM_WEIGHTS;
const uint LOADS = LESSER(CEIL_DIV(PADDED_VECTORS, WORKERS), 4);
const bool LATE_SCALE = NORM && !CENTRED && !NORM_BIAS;  // 1 / RMS goes on the sums: one pass over the input

// A team's sums for a group are at team + group: both only rise along the run, so no two meet.
shared float partial_sums[INPUTS][TEAMS + TEAMS * RUN / TILES + 1][8];
shared float squares[TOKENS][SUBGROUPS];
shared float terms[MIXES ? PAIRS * GROUPS * 8 : 1];
vec2 mean_and_scale[TOKENS];

uint input_of(uint slot) { return PAIRS == 1 ? slot : THREAD / WORKERS; }
uint own_pair() { return gl_WorkGroupID.y * PAIRS + input_of(0); }
uint token_of(uint slot) { return ROUTED ? own_pair() / SOURCE_PAIRS : min(gl_WorkGroupID.y * TOKENS + slot, tokens - 1); }

vec4 load_input(uint slot, uint vector) {
  const bool is_whole = PADDED_VECTORS * 4 == WIDTH;
  const uint index = token_of(slot) * VECTORS + (is_whole ? vector : min(vector, VECTORS - 1));
  const vec4 x = FRESH ? FreshFloats4(source).at[index] : source.at[index];
  return is_whole ? x : within(x, vector, WIDTH);
}

vec4 load_gain(uint vector) { return NORM ? norm_weight.at[min(vector, VECTORS - 1)] : vec4(1); }

vec4 normalise(vec4 x, vec4 gain, uint slot, uint vector) {
  if (!NORM || LATE_SCALE) return x * gain;
  x = (x - mean_and_scale[slot].x) * mean_and_scale[slot].y * gain;
  return within(NORM_BIAS ? x + norm_bias.at[min(vector, VECTORS - 1)] : x, vector, WIDTH);
}

#ifdef INT8_DOT
#include "matvec_int8.glsl"
#else
shared vec4 staged[INPUTS][STAGED_TILES * ITEM_WEIGHTS];  // [tile][vector of an item][lane % 4]

void stage_vector(uint slot, uint vector, vec4 x) {
  const uint item = vector / ITEM_VECTORS;
  if (item / 4 < STAGED_TILES) staged[input_of(slot)][item / 4 * ITEM_WEIGHTS + vector % ITEM_VECTORS * 4 + item % 4] = x;
}

void accumulate(Item item, uint column, inout float sums[TOKENS]) {
  UNROLLED(i, ITEM_VECTORS) {
    const vec4 w = item_floats(item, i);
    const uint vector = (column * 4 + THREAD % 4) * ITEM_VECTORS + i;
    UNROLLED(slot, TOKENS) {
      vec4 x;
      if (STAGED_TILES == TILES || column < STAGED_TILES)
        x = staged[input_of(slot)][column * ITEM_WEIGHTS + i * 4 + THREAD % 4];
      else
        x = normalise(load_input(slot, vector), load_gain(vector), slot, vector);
      sums[slot] = fma(w.x, x.x, fma(w.y, x.y, fma(w.z, x.z, fma(w.w, x.w, sums[slot]))));
    }
  }
}
#endif

void measure_input(uint slot) {
  float sum = 0, spread = 0;
  for (uint vector = THREAD; CENTRED && vector < VECTORS; vector += THREADS)
    sum += dot(load_input(slot, vector), vec4(1));
  const float mean = CENTRED ? workgroup_sum(sum) / WIDTH : 0;
  for (uint vector = THREAD; vector < VECTORS; vector += THREADS) {
    const vec4 x = within(load_input(slot, vector) - mean, vector, WIDTH);
    spread += dot(x, x);
  }
  mean_and_scale[slot] = vec2(mean, inversesqrt(workgroup_sum(spread) / WIDTH + uintBitsToFloat(EPSILON)));
}

void stage_input(uint slot, vec4 first_gains[LOADS]) {
  if (NORM && !LATE_SCALE) measure_input(slot);
  float sum = 0;
  for (uint first = 0; first < PADDED_VECTORS; first += LOADS * WORKERS) {
    vec4 x[LOADS];
    UNROLLED(i, LOADS) x[i] = load_input(slot, min(first + i * WORKERS + WORKER, PADDED_VECTORS - 1));
    UNROLLED(i, LOADS) {
      const uint vector = first + i * WORKERS + WORKER;
      if (vector < PADDED_VECTORS) {
        sum += dot(x[i], x[i]);
        stage_vector(slot, vector, normalise(x[i], first == 0 ? first_gains[i] : load_gain(vector), slot, vector));
      }
    }
  }
  if (LATE_SCALE) {
    sum = team_sum(sum, SUBGROUP);
    if (THREAD % SUBGROUP == 0) squares[slot][THREAD / SUBGROUP] = sum;
  }
}

float late_scale(uint slot) {
  if (!LATE_SCALE) return 1;
  vec4 sums = vec4(0);
  UNROLLED(i, SUBGROUPS) sums[i % 4] += squares[slot][i];
  return inversesqrt(dot(sums, vec4(1)) / WIDTH + uintBitsToFloat(EPSILON));
}

// Every thread takes part in the shuffles: some drivers mishandle those that only a part of a subgroup reaches.
void flush(bool ends_row, uint place, inout float sums[TOKENS]) {
  UNROLLED(slot, TOKENS) {
    const float sum = team_sum(sums[slot], 4);
    if (ends_row && THREAD % 4 == 0) partial_sums[input_of(slot)][place][THREAD % 32 / 4] = sum;
    if (ends_row) sums[slot] = 0;
  }
}

float row_sum(uint slot, uint row) {
  const uint group = row / 8, first = group * TILES / RUN, last = (group * TILES + TILES - 1) / RUN;
  float sum = 0;
  UNROLLED(i, LESSER(CEIL_DIV(TILES - 1, RUN) + 1, TEAMS)) {
    if (first + i <= last) sum += partial_sums[input_of(slot)][first + i + group][row % 8];
  }
  return sum;
}

float load_output(Floats from, uint index) { return FRESH ? FreshFloats(from).at[index] : from.at[index]; }

// Tile `first + ahead` of the team's run, where `at` is the cursor of `first`.
Item load_tile(Cursor at, uint first, const uint ahead) {
  if ((RUN | IN_FLIGHT) % 2 == 0) at.odd = 0;
  return ROW_ITEMS % 4 == 0 ? load_item(at, ahead, 0) : load_item(first + ahead, THREAD % 32);
}

Item pending[IN_FLIGHT];
float sums[TOKENS];
uint column, place;

// Uses `count` pending items, from tile `first` on, and loads `reloads` more behind them.
void stream(uint first, const uint count, const uint reloads) {
  const Cursor at = cursor_at(first + IN_FLIGHT, THREAD % 32);
  UNROLLED(i, count) {
    accumulate(settle(pending[i], column, THREAD % 32), column, sums);
    if (i < reloads) pending[i] = load_tile(at, first + IN_FLIGHT, i);
    ++column;
    if ((i + 1) % ROW_ALIGNMENT == 0 && TILES % RUN != 0) {
      flush(column == TILES, place, sums);
      if (column == TILES) ++place, column = 0;
    }
  }
}

// Memory would idle while this op ends and the next starts. Reading a word of every 32 bytes of the next op's
// first weights has it fill the last-level cache meanwhile. The first team has the outputs to publish.
void touch_upcoming() {
  const uint word = (gl_WorkGroupID.x * (THREADS - 32) + THREAD - 32) * 8;
  const uvec2 start = ROUTED && !MIXES ? advance(upcoming, expert * upcoming_bytes) : upcoming;  // down's stack
  if (THREAD < 32 || word >= upcoming_bytes / 4) return;
  // Changes nothing, but the load must have a use.
  if (floatBitsToUint(FreshFloats(start).at[word]) == 0x7fc12345) atomicOr(control.serial, 0, gl_ScopeQueueFamily, 0, 0);
}

// Each pair's threads give their weighed term for a column, and the first pair's add them up.
float mix_terms(float term, uint local_column, bool has_output) {
  if (has_output) terms[input_of(0) * GROUPS * 8 + local_column] = term;
  barrier();
  float sum = 0;
  UNROLLED(pair, PAIRS) sum += terms[pair * GROUPS * 8 + local_column];
  return sum;
}

void main() {
  // The last workgroup reaches back over the one before, so that every run is whole. What the last teams
  // read past their workgroup's tiles goes to sums that nobody reads.
  const uint groups = items / (8 * ROW_ITEMS);
  const uint first_group = min(gl_WorkGroupID.x * GROUPS, groups - GROUPS), begin = WORKER / 32 * RUN;
  uint first = first_group * TILES + begin;

  // Weights do not depend on the op before, so their loads start before the wait. An expert's depend on the
  // route, which the product that mixes has a stage earlier than its input.
  vec4 gains[LOADS];
  UNROLLED(i, LOADS) gains[i] = load_gain(i * THREADS + THREAD);
  if (ROUTED) load_codebook();
  if (MIXES) await_stage(stage - 2, awaited_before); else if (ROUTED) await_inputs();
  const float number = ROUTED ? route.at[place_of_pair(own_pair())] : 0;
  expert = is_expert(number) ? uint(number) : 0;
  UNROLLED(i, LESSER(IN_FLIGHT, RUN)) pending[i] = load_tile(cursor_at(first, THREAD % 32), first, i);
  if (!ROUTED) load_codebook();

  // The host keeps a workgroup's outputs within one a thread.
  const uint outputs = GATED ? GROUPS * 4 : GROUPS * 8, slot = WORKER / outputs, local_column = WORKER % outputs;
  const uint local_row = GATED ? local_column / 8 * 16 + local_column % 8 : local_column;
  const uint row = first_group * 8 + local_row, token = gl_WorkGroupID.y * TOKENS + slot;
  const bool has_output = slot < TOKENS && token < tokens && row >= gl_WorkGroupID.x * GROUPS * 8 && column_of(row) < columns;

  const uint index = token * stride + column_of(row), bias_row = expert * groups * 8 + row;
  const vec2 biases = BIAS && has_output ? vec2(bias.at[bias_row], GATED ? bias.at[bias_row + 8] : 0) : vec2(0);
  const float weight = MIXES && has_output ? route.at[place_of_pair(own_pair()) + CHOSEN] : 0;
  const float shared_weight = SHARED_EXPERT && has_output ? route.at[token * ROUTE_WIDTH + SHARED_WEIGHT] : 0;

  if (MIXES || !ROUTED) await_inputs();
  const bool stores = has_output && input_of(0) == 0;
  const float added = RESIDUAL && stores ? load_output(residual, index) : 0;
  const float shared_term = SHARED_EXPERT && stores ? shared_expert.at[index] : 0;
  UNROLLED(i, TOKENS) stage_input(i, gains), sums[i] = 0;
  barrier();

  column = begin % TILES, place = WORKER / 32 + begin / TILES;
  const uint rounds = RUN / IN_FLIGHT, rest = RUN % IN_FLIGHT;
  [[dont_unroll]] for (uint round = 1; round < rounds; ++round, first += IN_FLIGHT) stream(first, IN_FLIGHT, IN_FLIGHT);
  if (rounds != 0) stream(first, IN_FLIGHT, rest), first += IN_FLIGHT;
  stream(first, rest, 0);
  flush(true, place, sums);
  const float scale = has_output ? late_scale(slot) : 0;
  barrier();

  float x = 0;
  if (has_output) {
    x = activate(scale * row_sum(slot, local_row) + biases.x);
    if (GATED) x *= up_factor(scale * row_sum(slot, local_row + 8) + biases.y);
    if (MULTIPLY) x *= load_output(result, index);
  }
  if (MIXES) x = mix_terms(is_expert(number) ? weight * x : 0, local_column, has_output) + shared_weight * shared_term;
  if (stores) result.at[index] = x + added;
  publish_outputs();
  if (TOUCH) touch_upcoming();
}

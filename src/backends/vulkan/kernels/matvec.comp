#version 460
// Norm, linear and epilogue for one token or a few, at the speed of memory. A workgroup takes GROUPS groups
// of eight rows, which are one run of tiles; each team of 32 threads streams an equal share of that run.
#include "common.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS;
  uvec2 matrix;
  Floats4 source;
  FixedFloats4 norm_weight, norm_bias;
  Floats result, residual;
  FixedFloats bias;
  uvec2 upcoming;  // the weights that the step reads next
  uint items, upcoming_bytes, groups, tokens, columns, stride;
  float epsilon;
};

#include "sync.glsl"
#include "weights.glsl"
#include "epilogue.glsl"
#include "upcoming.glsl"

layout(constant_id = 30) const uint TOKENS = 1;
layout(constant_id = 31) const uint GROUPS = 2;
layout(constant_id = 32) const uint IN_FLIGHT = 4;  // items that a thread loads before it uses one
layout(constant_id = 33) const uint STAGED_TILES = 1;  // of the input; the rest does not fit in shared memory
layout(constant_id = 34) const bool NORM = false;
layout(constant_id = 35) const bool CENTRED = false;
layout(constant_id = 36) const bool NORM_BIAS = false;

const uint TEAMS = THREADS / 32;
const uint RUN = CEIL_DIV(GROUPS * TILES, TEAMS);
const uint ITEM_VECTORS = ITEM_WEIGHTS / 4;
const uint VECTORS = CEIL_DIV(WIDTH, 4), PADDED_VECTORS = TILES * ITEM_WEIGHTS;
const uint LOADS = LESSER(CEIL_DIV(PADDED_VECTORS, THREADS), 4);
const bool LATE_SCALE = NORM && !CENTRED && !NORM_BIAS;  // 1 / RMS goes on the sums: one pass over the input

// A team's sums for a group are at team + group: both only rise along the run, so no two meet.
shared float partial_sums[TOKENS][TEAMS + GROUPS][8];
shared float squares[TOKENS][SUBGROUPS];
vec2 mean_and_scale[TOKENS];

uint token_of(uint slot) { return min(gl_WorkGroupID.y * TOKENS + slot, tokens - 1); }

vec4 load_input(uint slot, uint vector) {
  if (PADDED_VECTORS * 4 == WIDTH) return source.at[token_of(slot) * VECTORS + vector];
  return within(source.at[token_of(slot) * VECTORS + min(vector, VECTORS - 1)], vector, WIDTH);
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
shared vec4 staged[TOKENS][STAGED_TILES * ITEM_WEIGHTS];  // [tile][vector of an item][lane % 4]

void stage_vector(uint slot, uint vector, vec4 x) {
  const uint item = vector / ITEM_VECTORS;
  if (item / 4 < STAGED_TILES) staged[slot][item / 4 * ITEM_WEIGHTS + vector % ITEM_VECTORS * 4 + item % 4] = x;
}

void accumulate(Item item, uint column, inout float sums[TOKENS]) {
  UNROLLED(i, ITEM_VECTORS) {
    const vec4 w = item_floats(item, i);
    const uint vector = (column * 4 + THREAD % 4) * ITEM_VECTORS + i;
    UNROLLED(slot, TOKENS) {
      vec4 x;
      if (STAGED_TILES == TILES || column < STAGED_TILES)
        x = staged[slot][column * ITEM_WEIGHTS + i * 4 + THREAD % 4];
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
  mean_and_scale[slot] = vec2(mean, inversesqrt(workgroup_sum(spread) / WIDTH + epsilon));
}

void stage_input(uint slot, vec4 first_gains[LOADS]) {
  if (NORM && !LATE_SCALE) measure_input(slot);
  float sum = 0;
  for (uint first = 0; first < PADDED_VECTORS; first += LOADS * THREADS) {
    vec4 x[LOADS];
    UNROLLED(i, LOADS) x[i] = load_input(slot, min(first + i * THREADS + THREAD, PADDED_VECTORS - 1));
    UNROLLED(i, LOADS) {
      const uint vector = first + i * THREADS + THREAD;
      if (vector < PADDED_VECTORS) {
        sum += dot(x[i], x[i]);
        stage_vector(slot, vector, normalise(x[i], first == 0 ? first_gains[i] : load_gain(vector), slot, vector));
      }
    }
  }
  if (LATE_SCALE) {
    sum = subgroupAdd(sum);
    if (THREAD % SUBGROUP == 0) squares[slot][THREAD / SUBGROUP] = sum;
  }
}

float late_scale(uint wanted_slot) {
  float scale = 1;
  UNROLLED(slot, LATE_SCALE ? TOKENS : 0) {
    float sum = 0;
    for (uint i = THREAD % SUBGROUP; i < SUBGROUPS; i += SUBGROUP) sum += squares[slot][i];
    sum = subgroupAdd(sum);
    if (slot == wanted_slot) scale = inversesqrt(sum / WIDTH + epsilon);
  }
  return scale;
}

void flush(uint place, inout float sums[TOKENS]) {
  UNROLLED(slot, TOKENS) {
    const float sum = team_sum(sums[slot], 4);
    if (THREAD % 4 == 0) partial_sums[slot][place][THREAD % 32 / 4] = sum;
    sums[slot] = 0;
  }
}

float row_sum(uint slot, uint row) {
  const uint group = row / 8, first = group * TILES / RUN, last = (group * TILES + TILES - 1) / RUN;
  float sum = 0;
  UNROLLED(i, LESSER(CEIL_DIV(TILES - 1, RUN) + 1, TEAMS)) {
    if (first + i <= last) sum += partial_sums[slot][first + i + group][row % 8];
  }
  return sum;
}

void main() {
  const uint first_group = gl_WorkGroupID.x * GROUPS, tiles = min(GROUPS, groups - first_group) * TILES;
  const uint begin = min(THREAD / 32 * RUN, tiles), count = min(RUN, tiles - begin);
  const uint first_tile = first_group * TILES + begin;

  // Weights do not depend on the op before, so their loads start before the wait.
  Item pending[IN_FLIGHT];
  vec4 gains[LOADS];
  UNROLLED(i, LOADS) gains[i] = load_gain(i * THREADS + THREAD);
  UNROLLED(i, IN_FLIGHT) if (i < count) pending[i] = load_item(first_tile + i, THREAD % 32);
  load_codebook();
  await_inputs();

  // The host keeps a workgroup's outputs within one a thread.
  const uint outputs = GATED ? GROUPS * 4 : GROUPS * 8, slot = THREAD / outputs, local_column = THREAD % outputs;
  const uint local_row = GATED ? local_column / 8 * 16 + local_column % 8 : local_column;
  const uint row = first_group * 8 + local_row, token = gl_WorkGroupID.y * TOKENS + slot;
  const bool has_output = slot < TOKENS && token < tokens && column_of(row) < columns;
  const vec3 addends = has_output ? load_addends(token, row) : vec3(0);
  UNROLLED(i, TOKENS) stage_input(i, gains);
  barrier();
  const float scale = late_scale(slot);

  float sums[TOKENS];
  UNROLLED(i, TOKENS) sums[i] = 0;
  uint column = begin % TILES, place = THREAD / 32 + begin / TILES;
  [[dont_unroll]] for (uint done = 0; done < count; done += IN_FLIGHT) {
    UNROLLED(i, IN_FLIGHT) {
      if (done + i < count) {
        accumulate(pending[i], column, sums);
        if (++column == TILES) flush(place++, sums), column = 0;
      }
    }
    if (RUN <= IN_FLIGHT) break;
    UNROLLED(i, IN_FLIGHT) {
      if (done + IN_FLIGHT + i < count) pending[i] = load_item(first_tile + done + IN_FLIGHT + i, THREAD % 32);
    }
  }
  if (count != 0 && column != 0) flush(place, sums);
  if (TOUCH_EARLY) touch_upcoming();
  barrier();

  if (has_output)
    store_output(token, row, scale * vec2(row_sum(slot, local_row), GATED ? row_sum(slot, local_row + 8) : 0), addends);
  publish_outputs();
  if (!TOUCH_EARLY) touch_upcoming();
}

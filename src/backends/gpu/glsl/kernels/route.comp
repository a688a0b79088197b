#version 460
// The Route op, in float32. Workgroups divide the router's rows along x, the tokens along y and the width
// along z. A team of LANES threads takes TOKENS tokens and ROWS rows. The last workgroup to finish with some
// tokens chooses their experts, a subgroup for each.
#include "common.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS;
  uvec2 source, router, shared_gate;
  FixedFloats4 norm_weight;
  FixedFloats bias, selection_bias, expert_scales;
  Floats parts, result;
  uint tokens;
};

#define FRESH OVERLAP
#include "sync.glsl"
#include "routes.glsl"

layout(constant_id = 30) const uint WIDTH = 128;
layout(constant_id = 31) const bool NORM = false;  // an RMS norm with no bias, whose 1 / RMS goes on the sums
layout(constant_id = 32) const uint EPSILON = 0;   // a float's bits
layout(constant_id = 33) const uint LANES = 4;
layout(constant_id = 34) const uint TOKENS = 1;
layout(constant_id = 35) const uint ROWS = 1;
layout(constant_id = 36) const uint TOKEN_TEAMS = 1;
layout(constant_id = 37) const uint PARTS = 1;
layout(constant_id = 38) const uint IN_FLIGHT = 1;  // vectors of a row that a thread loads before it uses one
layout(constant_id = 40) const bool SIGMOID = false;
layout(constant_id = 41) const bool NORMALISES = false;
layout(constant_id = 42) const bool BIAS = false;
layout(constant_id = 43) const bool SELECTION_BIAS = false;
layout(constant_id = 44) const bool EXPERT_SCALES = false;
layout(constant_id = 45) const bool SHARED_GATE = false;

const uint VECTORS = CEIL_DIV(WIDTH, 4), ROUNDS = CEIL_DIV(VECTORS, PARTS * LANES * IN_FLIGHT);
const bool WHOLE = ROUNDS * PARTS * LANES * IN_FLIGHT * 4 == WIDTH;
const uint ROW_TEAMS = THREADS / LANES / TOKEN_TEAMS, TILE_TOKENS = TOKENS * TOKEN_TEAMS;
// A part has a sum for each expert, the shared gate's, and that of the input's squares.
const uint ALL_ROWS = EXPERTS + (SHARED_GATE ? 1 : 0), SQUARES = EXPERTS + 1, PART_FLOATS = EXPERTS + 2;
const uint HELD = CEIL_DIV(EXPERTS, SUBGROUP);  // experts that a thread has, in the choice

vec4 load_weights(uint row, uint vector) {
  const uvec2 start = SHARED_GATE && row >= EXPERTS ? shared_gate : advance(router, min(row, EXPERTS - 1) * WIDTH * 4);
  if (WIDTH % 4 == 0) return FixedFloats4(start).at[vector];
  vec4 weights;
  UNROLLED(i, 4) weights[i] = FixedFloats(start).at[min(vector * 4 + i, WIDTH - 1)];
  return weights;
}

vec4 load_input(uint token, uint vector) {
  const uvec2 start = advance(source, min(token, tokens - 1) * VECTORS * 16);
  return FRESH ? FreshFloats4(start).at[vector] : uintBitsToFloat(CachedWords4(start).at[vector]);
}

float add_dot(float sum, vec4 a, vec4 b) { return fma(a.x, b.x, fma(a.y, b.y, fma(a.z, b.z, fma(a.w, b.w, sum)))); }

void multiply() {
  const uint lane = THREAD % LANES, team = THREAD / LANES;
  const uint first_row = (gl_WorkGroupID.x * ROW_TEAMS + team % ROW_TEAMS) * ROWS;
  const uint first_token = gl_WorkGroupID.y * TILE_TOKENS + team / ROW_TEAMS * TOKENS;
  float sums[TOKENS][ROWS + 1];
  UNROLLED(t, TOKENS) UNROLLED(r, ROWS + 1) sums[t][r] = 0;

  [[dont_unroll]] for (uint round = 0; round < ROUNDS; ++round) {
    const uint first = (gl_WorkGroupID.z * ROUNDS + round) * IN_FLIGHT * LANES + lane;
    vec4 w[IN_FLIGHT][ROWS], x[IN_FLIGHT][TOKENS];
    UNROLLED(i, IN_FLIGHT) {
      const uint vector = WHOLE ? first + i * LANES : min(first + i * LANES, VECTORS - 1);
      UNROLLED(r, ROWS) w[i][r] = load_weights(first_row + r, vector) * (NORM ? norm_weight.at[vector] : vec4(1));
    }
    if (round == 0) await_inputs();
    UNROLLED(i, IN_FLIGHT) UNROLLED(t, TOKENS)
      x[i][t] = load_input(first_token + t, WHOLE ? first + i * LANES : min(first + i * LANES, VECTORS - 1));
    UNROLLED(i, IN_FLIGHT) UNROLLED(t, TOKENS) {
      if (!WHOLE) x[i][t] = within(x[i][t], first + i * LANES, WIDTH);
      UNROLLED(r, ROWS) sums[t][r] = add_dot(sums[t][r], w[i][r], x[i][t]);
      if (NORM) sums[t][ROWS] = add_dot(sums[t][ROWS], x[i][t], x[i][t]);
    }
  }

  UNROLLED(t, TOKENS) UNROLLED(r, ROWS + (NORM ? 1 : 0)) {
    const float sum = team_sum(sums[t][r], LANES);
    if (lane == r % LANES && first_token + t < tokens && (r < ROWS ? first_row + r < ALL_ROWS : first_row == 0))
      parts.at[((first_token + t) * PARTS + gl_WorkGroupID.z) * PART_FLOATS + (r < ROWS ? first_row + r : SQUARES)] = sum;
  }
}

float whole_sum(uint token, uint row) {
  float sum = 0;
  UNROLLED(part, PARTS) sum += parts.at[(token * PARTS + part) * PART_FLOATS + row];
  return sum;
}

// Keys are in the order of their floats. Those below CHOSEN are the slots of experts that have been taken,
// and CHOSEN stands for no expert.
uint key_of(float value) {
  const uint bits = floatBitsToUint(value);
  return max(bits > 0x80000000u ? ~bits : bits | 0x80000000u, CHOSEN + 1);
}

void choose(uint token) {
  const uint lane = THREAD % SUBGROUP;
  const float squares = NORM ? whole_sum(token, SQUARES) : 0, gate = SHARED_GATE ? whole_sum(token, EXPERTS) : 0;
  float logits[HELD], scales[HELD], scores[HELD], peak = -INFINITY, total = 0;
  UNROLLED(i, HELD) {
    const uint expert = min(i * SUBGROUP + lane, EXPERTS - 1);
    logits[i] = whole_sum(token, expert), scales[i] = EXPERT_SCALES ? expert_scales.at[expert] : 1;
    scores[i] = BIAS ? bias.at[expert] : 0;
  }
  const float scale = NORM ? inversesqrt(squares / WIDTH + uintBitsToFloat(EPSILON)) : 1;
  UNROLLED(i, HELD) logits[i] = logits[i] * scale + scores[i], peak = max(peak, logits[i]);
  peak = subgroupMax(peak);
  UNROLLED(i, HELD) {
    scores[i] = SIGMOID ? sigmoid(logits[i]) : exp(logits[i] - peak);
    if (i * SUBGROUP + lane < EXPERTS) total += scores[i];
  }
  const float share = SIGMOID ? 1 : 1 / subgroupAdd(total);

  uint keys[HELD];
  UNROLLED(i, HELD) {
    const uint expert = i * SUBGROUP + lane;
    scores[i] *= share;
    keys[i] = expert >= EXPERTS ? CHOSEN : key_of(SELECTION_BIAS ? scores[i] + selection_bias.at[expert] : logits[i]);
  }
  for (uint slot = 0; slot < CHOSEN; ++slot) {
    uint own = 0, place = 0;
    UNROLLED(i, HELD) own = max(own, keys[i]);
    const uint best = subgroupMax(own);
    UNROLLED(i, HELD) if (keys[HELD - 1 - i] == own) place = HELD - 1 - i;
    const uint expert = subgroupMin(own == best ? place * SUBGROUP + lane : ~0u);
    UNROLLED(i, HELD) if (i * SUBGROUP + lane == expert) keys[i] = slot;
  }

  total = 0;
  UNROLLED(i, HELD) total += keys[i] < CHOSEN ? scores[i] : 0;
  total = NORMALISES ? subgroupAdd(total) : 1;
  const uint start = token * ROUTE_WIDTH;
  UNROLLED(i, HELD) if (keys[i] < CHOSEN) {
    result.at[start + keys[i]] = i * SUBGROUP + lane;
    result.at[start + CHOSEN + keys[i]] = scores[i] / total * scales[i];
  }
  if (SHARED_WEIGHT + lane < ROUTE_WIDTH)
    result.at[start + SHARED_WEIGHT + lane] = lane != 0 ? 0 : SHARED_GATE ? sigmoid(gate * scale) : 1;
}

void main() {
  multiply();
  if (arrives_last(gl_WorkGroupID.y, gl_NumWorkGroups.x * PARTS)) {
    const uint first = gl_WorkGroupID.y * TILE_TOKENS, end = min(first + TILE_TOKENS, tokens);
    [[dont_unroll]] for (uint token = first + THREAD / SUBGROUP; token < end; token += SUBGROUPS) choose(token);
  }
  publish_outputs();
}

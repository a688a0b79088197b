#version 460
// A workgroup a row: an optional norm, written as plain floats, as a matrix product's input, or both.
// An f16 input is scaled to its row's peak, so that no activation can overflow.
#include "common.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS;
  Floats4 source, residual;
  FixedFloats4 norm_weight, norm_bias;
  Floats4 result, prepared;
  Floats row_scales;
  uint tokens;
  float result_scale;
};

#include "sync.glsl"
#include "prepared.glsl"
#ifdef INT8_DOT
#include "int8.glsl"
#endif

layout(constant_id = 30) const uint WIDTH = 128;
layout(constant_id = 31) const bool NORM = false;
layout(constant_id = 32) const bool CENTRED = false;
layout(constant_id = 33) const bool NORM_BIAS = false;
layout(constant_id = 34) const bool PLAIN = false;
layout(constant_id = 35) const uint PREPARED_FOR = 0;
layout(constant_id = 36) const bool HALVES = false;
layout(constant_id = 37) const bool RESIDUAL = false;
layout(constant_id = 38) const bool SCALED = false;
layout(constant_id = 39) const uint EPSILON = 0;  // a float's bits

const uint VECTORS = CEIL_DIV(WIDTH, 4), PADDED_VECTORS = CEIL_DIV(WIDTH, 128) * 32;
const uint LOADS = CEIL_DIV(PADDED_VECTORS, THREADS);

uint vector_of(uint i) { return i * THREADS + THREAD; }
uint clamped(uint i) { return min(vector_of(i), VECTORS - 1); }

void main() {
  const uint token = min(gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x, tokens - 1);
  vec4 x[LOADS], gains[LOADS], addends[LOADS];
  UNROLLED(i, NORM ? LOADS : 0) gains[i] = norm_weight.at[clamped(i)];
  await_inputs();
  UNROLLED(i, LOADS) x[i] = source.at[token * VECTORS + clamped(i)];
  UNROLLED(i, RESIDUAL ? LOADS : 0) addends[i] = residual.at[token * VECTORS + clamped(i)];
  UNROLLED(i, LOADS) x[i] = within(x[i], vector_of(i), WIDTH);

  if (NORM) {
    float sum = 0, spread = 0;
    UNROLLED(i, LOADS) sum += dot(x[i], vec4(1));
    const float mean = CENTRED ? workgroup_sum(sum) / WIDTH : 0;
    UNROLLED(i, LOADS) x[i] = within(x[i] - mean, vector_of(i), WIDTH), spread += dot(x[i], x[i]);
    const float scale = inversesqrt(workgroup_sum(spread) / WIDTH + uintBitsToFloat(EPSILON));
    UNROLLED(i, LOADS)
      x[i] = within(x[i] * scale * gains[i] + (NORM_BIAS ? norm_bias.at[clamped(i)] : vec4(0)), vector_of(i), WIDTH);
  }
  UNROLLED(i, RESIDUAL ? LOADS : 0) x[i] += within(addends[i], vector_of(i), WIDTH);
  UNROLLED(i, SCALED ? LOADS : 0) x[i] *= result_scale;
  UNROLLED(i, PLAIN ? LOADS : 0) if (vector_of(i) < VECTORS) result.at[token * VECTORS + vector_of(i)] = x[i];

#ifdef INT8_DOT
  UNROLLED(i, LOADS) {
    const uint vector = vector_of(i), index = prepared_bytes(token, vector * 4, WIDTH);
    vec2 scale_and_sum;
    const uint bytes = quantise_team(x[i], scale_and_sum);
    if (vector < PADDED_VECTORS) Words(prepared).at[index * 4 + vector % 4] = bytes;
    if (vector < PADDED_VECTORS && vector % 4 == 0) Floats2(row_scales).at[index] = scale_and_sum;
  }
#else
  float scale = 1;
  if (HALVES) {
    float peak = 1e-20;
    UNROLLED(i, LOADS) peak = max(peak, largest(abs(x[i])));
    scale = uintBitsToFloat(floatBitsToUint(workgroup_max(peak)) & 0x7f800000u) / 1024;
    if (THREAD == 0) row_scales.at[token] = scale;
  }
  UNROLLED(i, PREPARED_FOR != 0 ? LOADS : 0) {
    const uint vector = vector_of(i), index = prepared_piece(token, vector * 4, WIDTH, PREPARED_FOR) * 2 + vector % 2;
    if (vector < PADDED_VECTORS && HALVES) Words2(prepared).at[index] = pack_halves(x[i] * (1 / scale));
    if (vector < PADDED_VECTORS && !HALVES) prepared.at[index] = x[i];
  }
#endif
  publish_outputs();
}

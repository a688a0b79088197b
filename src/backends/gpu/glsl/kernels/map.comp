#version 460
// The Map op, and what the custom op does to the result of a user's kernel.
#include "common.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS;
  Floats4 source, result, factor, addend;
  FixedFloats4 vector, columns;
  uint vectors, factor_vectors;
  float in_scale, scale, banned;
};

#include "epilogue.glsl"
#include "sync.glsl"

layout(constant_id = 30) const uint WIDTH = 4;
layout(constant_id = 31) const bool VECTOR = false;
layout(constant_id = 32) const bool BANS = false;
layout(constant_id = 33) const bool GATHERS = false;

void main() {
  await_inputs();
  for (uint i = gl_GlobalInvocationID.x; i < vectors; i += gl_NumWorkGroups.x * THREADS) {
    const uint row = i / CEIL_DIV(WIDTH, 4), column = i % CEIL_DIV(WIDTH, 4);
    vec4 x = source.at[i];
    UNROLLED(j, GATHERS ? 4 : 0) x[j] = Floats(source).at[(i - column) * 4 + uint(columns.at[column][j])];
    if (BANS) x = mix(x, vec4(banned), equal(floatBitsToUint(x), uvec4(0xff800000u)));
    UNROLLED(j, 4) x[j] = activate(x[j] * in_scale) * scale;
    if (VECTOR) x *= vector.at[column];
    if (MULTIPLY) x *= factor.at[row * factor_vectors + column];
    result.at[i] = RESIDUAL ? x + addend.at[i] : x;
  }
  publish_outputs();
}

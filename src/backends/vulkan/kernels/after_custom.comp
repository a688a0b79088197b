#version 460
// What the custom op does to the result of a user's kernel.
#include "common.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS;
  Floats4 result, factor;
  uint vectors;
  float banned;
};

#include "sync.glsl"

layout(constant_id = 30) const bool MULTIPLY = false;
layout(constant_id = 31) const bool BANS = false;

void main() {
  await_inputs();
  for (uint i = gl_GlobalInvocationID.x; i < vectors; i += gl_NumWorkGroups.x * THREADS) {
    vec4 x = result.at[i];
    if (BANS) x = mix(x, vec4(banned), equal(floatBitsToUint(x), uvec4(0xff800000u)));
    result.at[i] = MULTIPLY ? x * factor.at[i] : x;
  }
  publish_outputs();
}

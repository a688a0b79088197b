#version 460
// Reads memory as fast as the device can, to measure its bandwidth.
#include "common.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS;
  Words4 source;
  uint vectors;
};

void main() {
  const uint threads = gl_NumWorkGroups.x * THREADS;
  uvec4 bits = uvec4(0);
  for (uint i = gl_GlobalInvocationID.x; i + 3 * threads < vectors; i += 4 * threads) {
    UNROLLED(j, 4) bits ^= FixedWords4(source).at[i + j * threads];
  }
  if (bits == uvec4(1, 2, 3, 4)) source.at[0] = bits;  // keeps the loads alive
}

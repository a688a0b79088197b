#version 460
// The first dispatch of a step: brings its tables over from the host, and clears its counters.
#include "common.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS;
  FixedWords4 source;  // starts with the vectors in use and the step's serial number
  Words4 result;
  uint fixed_vectors, counters;
};

void main() {
  const uint thread = gl_GlobalInvocationID.x, threads = gl_NumWorkGroups.x * THREADS;
  const uvec4 header = source.at[0];
  // Each read crosses the bus, so the part whose size is known does not wait for the header.
  uint i = thread;
  for (; i < fixed_vectors; i += threads) result.at[i] = source.at[i];
  for (; i < header.x; i += threads) result.at[i] = source.at[i];
  for (i = thread; i < counters; i += threads) control.counters[i] = 0;
  if (thread == 0) control.serial = header.y;
}

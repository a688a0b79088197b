#version 460
// Pools each output's rows.
#include "common.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS;
  Floats4 source, result;
  FixedWords2 outputs;  // first row and count
  uint vectors, count;
};

#include "sync.glsl"

layout(constant_id = 30) const bool MAXIMUM = false;

void main() {
  const uint index = min(gl_WorkGroupID.z * gl_NumWorkGroups.y + gl_WorkGroupID.y, count - 1);
  const uint vector = min(gl_WorkGroupID.x * THREADS + THREAD, vectors - 1);
  const uvec2 rows = outputs.at[index];
  await_inputs();
  vec4 pooled = vec4(MAXIMUM ? -INFINITY : 0);
  for (uint first = 0; first < rows.y; first += 8) {
    vec4 x[8];
    UNROLLED(i, 8) x[i] = source.at[(rows.x + min(first + i, rows.y - 1)) * vectors + vector];
    UNROLLED(i, 8) if (first + i < rows.y) pooled = MAXIMUM ? max(pooled, x[i]) : pooled + x[i];
  }
  result.at[index * vectors + vector] = MAXIMUM ? pooled : pooled / float(rows.y);
  publish_outputs();
}

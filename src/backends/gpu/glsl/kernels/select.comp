#version 460
// Pools each output's rows, or lays them side by side.
#include "common.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS;
  Floats4 source, result;
  FixedWords2 outputs;  // first row and count
  uint vectors, count;
};

#include "sync.glsl"

layout(constant_id = 30) const bool MAXIMUM = false;
layout(constant_id = 31) const uint JOINED_WIDTH = 0;  // of a source row, if they are joined

vec4 joined(uvec2 rows, uint vector) {
  const uint width = max(JOINED_WIDTH, 1u), source_vectors = (width + 3) / 4;
  if (width % 4 == 0) return source.at[rows.x * source_vectors + vector];
  vec4 x;
  UNROLLED(i, 4) {
    const uint row = (4 * vector + i) / width, column = (4 * vector + i) % width;
    x[i] = row < rows.y ? source.at[(rows.x + row) * source_vectors + column / 4][column % 4] : 0;
  }
  return x;
}

vec4 pooled(uvec2 rows, uint vector) {
  vec4 sum = vec4(MAXIMUM ? -INFINITY : 0);
  for (uint first = 0; first < rows.y; first += 8) {
    vec4 x[8];
    UNROLLED(i, 8) x[i] = source.at[(rows.x + min(first + i, rows.y - 1)) * vectors + vector];
    UNROLLED(i, 8) if (first + i < rows.y) sum = MAXIMUM ? max(sum, x[i]) : sum + x[i];
  }
  return MAXIMUM ? sum : sum / float(rows.y);
}

void main() {
  const uint index = min(gl_WorkGroupID.z * gl_NumWorkGroups.y + gl_WorkGroupID.y, count - 1);
  const uint vector = min(gl_WorkGroupID.x * THREADS + THREAD, vectors - 1);
  const uvec2 rows = outputs.at[index];
  await_inputs();
  result.at[index * vectors + vector] = JOINED_WIDTH != 0 ? joined(rows, vector) : pooled(rows, vector);
  publish_outputs();
}

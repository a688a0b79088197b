#version 460
// The end of the Experts op: each row's pairs, weighed and added in the order of their slots.
#include "common.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS;
  CachedFloats route;
  Floats4 source, shared_expert, residual, result;
  uint vectors, row_vectors;
};

#include "sync.glsl"
#include "routes.glsl"

layout(constant_id = 30) const bool SHARED_EXPERT = false;
layout(constant_id = 31) const bool RESIDUAL = false;

void main() {
  await_inputs();
  for (uint i = gl_GlobalInvocationID.x; i < vectors; i += gl_NumWorkGroups.x * THREADS) {
    const uint row = i / row_vectors, start = row * ROUTE_WIDTH;
    vec4 sum = vec4(0);
    UNROLLED(slot, CHOSEN) {
      const vec4 term = source.at[(row * CHOSEN + slot) * row_vectors + i % row_vectors] * route.at[start + CHOSEN + slot];
      sum += mix(vec4(0), term, bvec4(is_expert(route.at[start + slot])));
    }
    if (SHARED_EXPERT) sum += shared_expert.at[i] * route.at[start + SHARED_WEIGHT];
    result.at[i] = RESIDUAL ? sum + residual.at[i] : sum;
  }
  publish_outputs();
}

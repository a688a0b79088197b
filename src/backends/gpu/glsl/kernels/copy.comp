#version 460
// Copies a value to the host, or cache pages to other pages.
#include "common.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS;
  Words4 source, result;
  FixedWords4 page_pairs;  // the addresses from and to
  uint vectors;
};

#include "sync.glsl"

layout(constant_id = 30) const bool PAGES = false;

void main() {
  await_inputs();
  const uvec4 pair = PAGES ? page_pairs.at[gl_WorkGroupID.y] : uvec4(uvec2(source), uvec2(result));
  const uint end = PAGES && is_void() ? 0 : vectors;  // a void step leaves the cache as it is
  for (uint i = gl_GlobalInvocationID.x; i < end; i += gl_NumWorkGroups.x * THREADS)
    Words4(pair.zw).at[i] = Words4(pair.xy).at[i];
  publish_outputs();
}

#version 460
// From the CPU's layout of a matrix to ours, as repack.h describes. A thread has one word of every chunk.
#include "common.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS;
  FixedWords table, source;
  Words target;
  uint words, strip_groups, experts, strips, chunks, last_strip, skipped, groups;
  uint source_expert, source_strip, source_chunk, target_expert, target_group;
};

layout(constant_id = 30) const uint TERMS = 8;

void main() {
  const uint column = gl_GlobalInvocationID.x, columns = words * strip_groups;
  if (column >= columns) return;
  uint places[TERMS], masks[TERMS];
  UNROLLED(term, TERMS) {
    places[term] = table.at[2 * term * columns + column];
    masks[term] = table.at[(2 * term + 1) * columns + column];
  }
  const uint constant = table.at[2 * TERMS * columns + column];

  for (uint i = gl_WorkGroupID.y; i < experts * strips; i += gl_NumWorkGroups.y) {
    const uint expert = i / strips, strip = i % strips, group = strip * strip_groups + column / words - skipped;
    if (group >= groups) continue;
    uint from = expert * source_expert + min(strip, last_strip) * source_strip;
    uint to = expert * target_expert + group * target_group + column % words;
    for (uint chunk = 0; chunk < chunks; ++chunk, from += source_chunk, to += words) {
      uint result = constant, word = 0, loaded = ~0u;
      UNROLLED(term, TERMS) {
        if (places[term] / 32 != loaded) word = source.at[from + (loaded = places[term] / 32)];
        result ^= (word << (places[term] & 31) | word >> (-places[term] & 31)) & masks[term];
      }
      target.at[to] = result;
    }
  }
}

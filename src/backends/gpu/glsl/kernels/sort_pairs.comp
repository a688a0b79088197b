#version 460
// One workgroup sorts a route's pairs by expert, into lists of a tile each; the lists left over are empty.
// The order among an expert's pairs varies from run to run, but no pair's sums depend on it.
#include "common.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS;
  Floats route;
  Words result;
  uint pairs, lists, tile_tokens;
};

#include "sync.glsl"
#include "routes.glsl"

const uint IN_FLIGHT = 8;

shared uint counts[EXPERTS + 1], first_lists[EXPERTS + 1];

void visit_pairs(const bool writes) {
  for (uint first = THREAD; first < pairs; first += IN_FLIGHT * THREADS) {
    float experts[IN_FLIGHT];
    UNROLLED(i, IN_FLIGHT) experts[i] = route.at[place_of_pair(min(first + i * THREADS, pairs - 1))];
    UNROLLED(i, IN_FLIGHT) if (first + i * THREADS < pairs && is_expert(experts[i])) {
      const uint expert = uint(experts[i]), rank = atomicAdd(counts[expert], 1, gl_ScopeWorkgroup, 0, 0);
      if (!writes) continue;
      const uint list = min(first_lists[expert] + rank / tile_tokens, lists - 1);
      result.at[list_start(list, tile_tokens) + 1 + rank % tile_tokens] = first + i * THREADS;
    }
  }
}

void main() {
  for (uint expert = THREAD; expert <= EXPERTS; expert += THREADS) counts[expert] = 0;
  await_inputs();
  barrier();
  visit_pairs(false);
  barrier();

  for (uint first = 0, before = 0; THREAD < SUBGROUP && first <= EXPERTS; first += SUBGROUP) {
    const uint expert = first + THREAD, own = CEIL_DIV(counts[min(expert, EXPERTS)], tile_tokens);
    const uint start = before + subgroupExclusiveAdd(own);
    if (expert <= EXPERTS) first_lists[expert] = start;
    before += subgroupAdd(own);
  }
  barrier();

  for (uint expert = THREAD; expert < EXPERTS; expert += THREADS) {
    for (uint done = 0, list = first_lists[expert]; done < counts[expert]; done += tile_tokens, ++list)
      result.at[list_start(list, tile_tokens)] = list_heading(expert, min(counts[expert] - done, tile_tokens));
    counts[expert] = 0;
  }
  for (uint list = first_lists[EXPERTS] + THREAD; list < lists; list += THREADS)
    result.at[list_start(list, tile_tokens)] = list_heading(0, 0);
  barrier();
  visit_pairs(true);
  publish_outputs();
}

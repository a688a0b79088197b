#version 460
// Chooses a token for each output, as plan/batch.h defines it. Workgroups along x summarise a share of the
// logits each, in chunks of eight; the last to finish applies the filters, passing over chunks that are too low.
#include "common.glsl"

// step.h has the host's copies.
struct Sampling {
  float temperature;
  uint top_k;
  float top_p, min_p;
  uvec2 key;
  uint adjustments, adjustment_count, allowed;  // offsets into `tables`; `allowed` may be 0
  uint alternatives;
};
layout(buffer_reference, buffer_reference_align = 8) readonly buffer Samplings { Sampling at[]; };
const uint CHOICE_CANDIDATES = 33;

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS;
  Floats4 source, adjusted, summaries;
  Floats chunk_peaks;
  Samplings samplings;
  FixedWords tables;
  Words sampled;
  Words2 choices;
  uint vocabulary;
};

#include "sync.glsl"

const uint NONE = 0xffffffffu;
Sampling sampling;
uint chunks, vectors;
Floats4 logits;
Floats peaks;

struct Best {
  float score;
  uint token;
};

void consider(inout Best best, float score, uint token) {
  if (score > best.score || (score == best.score && token < best.token && score > -INFINITY)) best = Best(score, token);
}

// Tokens are exact as floats: the host refuses vocabularies past 2^24.
Best workgroup_best(Best best) {
  const float score = workgroup_max(best.score);
  const float token = -workgroup_max(best.score == score ? -float(best.token) : -INFINITY);
  return Best(score, score > -INFINITY ? uint(token) : NONE);
}

uint scramble(uint bits) {
  bits = (bits ^ bits >> 16) * 0x7feb352du;
  bits = (bits ^ bits >> 15) * 0x846ca68bu;
  return bits ^ bits >> 16;
}

// As plan/noise.h. A GPU's log() is coarse near 1, where the series takes over.
float noisy(float logit, uint token) {
  const float u = min((float(scramble(scramble(token ^ sampling.key.x) + sampling.key.y)) + 0.5) / 4294967296.0, 0.99999994);
  const float wait = u < 0.0625 ? u * (1 + u * (0.5 + u * (0.33333333 + u * (0.25 + u * 0.2)))) : -log(1 - u);
  return logit / sampling.temperature - log(wait);
}

void load_chunk(uint chunk, out float x[8]) {
  const vec4 low = logits.at[chunk * 2], high = logits.at[min(chunk * 2 + 1, vectors - 1)];
  UNROLLED(i, 8) x[i] = chunk * 8 + i >= vocabulary ? -INFINITY : i < 4 ? low[i % 4] : high[i % 4];
}

#include "sample_filters.glsl"

// Returns whether a logit of the model's is not finite.
bool adjust(uint first, uint end) {
  const bool adjusts = sampling.adjustment_count != 0 || sampling.allowed != 0;
  const uvec2 copy = advance(uvec2(adjusted), gl_WorkGroupID.y * chunks * 32);
  if (!adjusts) return false;
  bool broken = false;
  for (uint chunk = first + THREAD; chunk < end; chunk += THREADS) {
    float x[8];
    load_chunk(chunk, x);
    const uint allowed = sampling.allowed == 0 ? 255 : tables.at[sampling.allowed + chunk / 4] >> chunk % 4 * 8;
    UNROLLED(i, 8) {
      broken = broken || (chunk * 8 + i < vocabulary && (isnan(x[i]) || isinf(x[i])));
      Floats(copy).at[chunk * 8 + i] = (allowed >> i & 1) != 0 ? x[i] : -INFINITY;
    }
  }
  buffer_barrier();
  for (uint i = THREAD; i < sampling.adjustment_count; i += THREADS) {
    const uint at = sampling.adjustments + 3 * i, token = tables.at[at];
    if (token / 8 < first || token / 8 >= end) continue;
    const float x = Floats(copy).at[token], penalty = uintBitsToFloat(tables.at[at + 1]);
    Floats(copy).at[token] = (x < 0 ? x * penalty : x / penalty) + uintBitsToFloat(tables.at[at + 2]);
  }
  buffer_barrier();
  logits = Floats4(copy);
  return broken;
}

// A summary is the peak logit, the sum of exp(logit - peak) or -1 if a logit is broken, and the best token.
void summarise() {
  const uint first = gl_WorkGroupID.x * chunks / gl_NumWorkGroups.x, end = (gl_WorkGroupID.x + 1) * chunks / gl_NumWorkGroups.x;
  const bool bans = sampling.adjustment_count != 0 || sampling.allowed != 0;
  bool broken = adjust(first, end);
  Best best = Best(-INFINITY, NONE);
  float peak = -1e38, sum = 0;
  for (uint chunk = first + THREAD; chunk < end; chunk += THREADS) {
    float x[8], chunk_peak = -INFINITY;
    load_chunk(chunk, x);
    UNROLLED(i, 8) {
      broken = broken || (!bans && chunk * 8 + i < vocabulary && (isnan(x[i]) || isinf(x[i])));
      chunk_peak = max(chunk_peak, x[i]);
      consider(best, sampling.temperature > 0 && !filters() ? noisy(x[i], chunk * 8 + i) : x[i], chunk * 8 + i);
    }
    peaks.at[chunk] = chunk_peak;
    sum *= exp(peak - max(peak, chunk_peak)), peak = max(peak, chunk_peak);
    UNROLLED(i, 8) sum += exp(x[i] - peak);
  }
  const float shared_peak = workgroup_max(peak);
  sum = workgroup_sum(broken ? -1e30 : sum * exp(peak - shared_peak));
  best = workgroup_best(best);
  if (THREAD == 0)
    summaries.at[gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x] =
        vec4(shared_peak, sum >= 0 ? sum : -1, best.score, best.token == NONE ? 0 : float(best.token));
}

void report(uint place, uint token, float log_probability) {
  if (THREAD == 0) choices.at[gl_WorkGroupID.y * CHOICE_CANDIDATES + place] = uvec2(token, floatBitsToUint(log_probability));
}

void choose() {
  vec4 summary = vec4(-1e38, 0, -INFINITY, 0);
  if (THREAD < gl_NumWorkGroups.x) summary = summaries.at[gl_WorkGroupID.y * gl_NumWorkGroups.x + THREAD];
  const float peak = workgroup_max(summary.x), sum = workgroup_sum(summary.y < 0 ? -1e30 : summary.y * exp(summary.x - peak));
  Best best = workgroup_best(Best(summary.z, uint(summary.w)));
  if (!(sum > 0)) best.token = NONE;
  if (best.token != NONE && filters()) best = choose_filtered(peak);

  if (THREAD == 0) sampled.at[gl_WorkGroupID.y] = best.token == NONE ? 0 : best.token;
  const float logit = sampling.temperature > 0 && best.token != NONE ? Floats(logits).at[best.token] : best.score;
  report(0, best.token, logit - peak - log(sum));

  Best own = Best(INFINITY, 0), taken = own;
  for (uint place = 1; place <= sampling.alternatives; ++place) {
    if (own == taken) own = best_after(taken);
    taken = workgroup_best(own);
    report(place, taken.token, taken.score - peak - log(sum));
  }
}

void main() {
  sampling = samplings.at[gl_WorkGroupID.y];
  chunks = CEIL_DIV(vocabulary, 8), vectors = CEIL_DIV(vocabulary, 4);
  logits = Floats4(advance(uvec2(source), gl_WorkGroupID.y * vectors * 16));
  peaks = Floats(advance(uvec2(chunk_peaks), gl_WorkGroupID.y * chunks * 4));
  await_inputs();
  summarise();
  if (arrives_last(gl_WorkGroupID.y, gl_NumWorkGroups.x)) choose();
  publish_outputs();
}

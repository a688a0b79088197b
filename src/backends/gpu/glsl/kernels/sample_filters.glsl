// Exact top-k, top-p and min-p by one workgroup, without sorting. A token's depth is how far its score lies
// below the peak, in fixed point; each filter is a greatest depth, found a digit at a time from histograms.

// The noise spans less than 26, so a token deeper than this can never be chosen, and weighs under e^-32.
const float DEEPEST = 32;
const uint DIGIT_BITS = 10, BINS = 1 << DIGIT_BITS, DEPTHS = 1 << 3 * DIGIT_BITS;
const uint THREAD_BINS = BINS / THREADS;

shared uint histogram[BINS], subgroup_totals[SUBGROUPS], found_bin, found_before;

bool filters() { return sampling.temperature > 0 && (sampling.top_k != 0 || sampling.top_p < 1 || sampling.min_p > 0); }

float fall_of(float logit, float peak) { return (peak - logit) / sampling.temperature; }
uint depth_of(float fall) { return uint(min(fall, DEEPEST) * (DEPTHS / DEEPEST)); }

// Runs `body` for each token within `limit`, with its `logit` and `fall`; or for the chunks' peaks alone.
#define FOR_TOKENS(limit, peaks_only, body)                                         \
  for (uint base = THREAD; base < chunks; base += 8 * THREADS) {                    \
    float highest[8];                                                               \
    uint wanted = 0;                                                                \
    UNROLLED(c, 8) highest[c] = peaks.at[min(base + c * THREADS, chunks - 1)];      \
    UNROLLED(c, 8) if (base + c * THREADS < chunks && depth_of(fall_of(highest[c], peak)) <= limit) wanted |= 1u << c; \
    for (; wanted != 0; wanted &= wanted - 1) {                                     \
      const uint chunk = base + findLSB(wanted) * THREADS;                          \
      float x[8];                                                                   \
      if (peaks_only) {                                                             \
        UNROLLED(c, 8) x[c] = c == findLSB(wanted) ? highest[c] : -INFINITY;        \
      } else {                                                                      \
        load_chunk(chunk, x);                                                       \
      }                                                                             \
      UNROLLED(c, 8) {                                                              \
        const float logit = x[c], fall = fall_of(logit, peak);                      \
        if (depth_of(fall) <= limit) body;                                          \
      }                                                                             \
    }                                                                               \
  }

// Sets found_bin to the first bin where the running sum reaches `target`, or to BINS.
void find_bin(uint target) {
  uint own = 0;
  UNROLLED(i, THREAD_BINS) own += histogram[THREAD * THREAD_BINS + i];
  uint before = subgroupExclusiveAdd(own);
  if (THREAD % SUBGROUP == SUBGROUP - 1) subgroup_totals[THREAD / SUBGROUP] = before + own;
  if (THREAD == 0) found_bin = BINS;
  barrier();
  for (uint i = 0; i < THREAD / SUBGROUP; ++i) before += subgroup_totals[i];
  UNROLLED(i, THREAD_BINS) {
    const uint after = before + histogram[THREAD * THREAD_BINS + i];
    if (before < target && after >= target) found_bin = THREAD * THREAD_BINS + i, found_before = before;
    before = after;
  }
  barrier();
}

// The least depth whose tokens add up to `target`, each counting 1, or `unit` times its weight if that is not 0.
// A first round over the chunks' peaks gives a bound, so that the exact rounds read few chunks.
uint find_limit(float peak, uint limit, uint target, float unit) {
  uint lowest = 0;
  for (uint round = 0; round < 4; ++round) {
    const uint shift = (3 - max(round, 1)) * DIGIT_BITS;
    UNROLLED(i, THREAD_BINS) histogram[i * THREADS + THREAD] = 0;
    barrier();
    FOR_TOKENS(limit, round == 0, if (depth_of(fall) >= lowest)
      atomicAdd(histogram[depth_of(fall) >> shift & BINS - 1], unit == 0 ? 1 : uint(unit * exp(-fall) + 0.5), gl_ScopeWorkgroup, 0, 0))
    barrier();
    find_bin(target);
    if (found_bin == BINS && round > 0) break;
    if (found_bin != BINS) limit = min(limit, lowest + (found_bin + 1 << shift) - 1);
    if (round > 0) lowest += found_bin << shift, target -= found_before;
  }
  return limit;
}

Best choose_filtered(float peak) {
  uint limit = DEPTHS - 1;
  if (sampling.top_k != 0) limit = find_limit(peak, limit, sampling.top_k, 0);
  if (sampling.top_p < 1) {
    float mass = 0;
    FOR_TOKENS(limit, false, mass += exp(-fall))
    const float whole = 2147483648.0;
    limit = find_limit(peak, limit, max(uint(sampling.top_p * whole), 1), whole / workgroup_sum(mass));
  }
  if (sampling.min_p > 0) limit = min(limit, depth_of(max(-log(sampling.min_p), 0)));
  Best best = Best(-INFINITY, NONE);
  FOR_TOKENS(limit, false, consider(best, noisy(logit, chunk * 8 + c), chunk * 8 + c))
  return workgroup_best(best);
}

// This thread's likeliest token among those that rank below `taken`.
Best best_after(Best taken) {
  Best best = Best(-INFINITY, NONE);
  for (uint chunk = THREAD; chunk < chunks; chunk += THREADS) {
    if (peaks.at[chunk] <= best.score) continue;
    float x[8];
    load_chunk(chunk, x);
    UNROLLED(i, 8) {
      if (x[i] < taken.score || (x[i] == taken.score && chunk * 8 + i > taken.token)) consider(best, x[i], chunk * 8 + i);
    }
  }
  return best;
}

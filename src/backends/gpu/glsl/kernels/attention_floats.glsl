// The walk over the keys in float32, on any device.

Piece queries[QUERIES][PIECES], running[QUERIES][VALUE_PIECES];

void start_walk() {}
void start_query(const uint q, const uint p, Piece query) { queries[q][p] = query; }
void start_sums(const uint q, const uint p, Piece sums) { running[q][p] = sums; }
Piece read_sums(const uint q, const uint p) { return running[q][p]; }

void walk_keys() {
  for (uint first = first_key + key_team() * STEP_KEYS; first < end_key; first += KEY_TEAMS * STEP_KEYS) {
    CachedWords4 head = CachedWords4(head_address(page_of(first), kv_head));
    float scores[QUERIES][STEP_KEYS];
    UNROLLED(k, STEP_KEYS) {
      UNROLLED(q, QUERIES) scores[q][k] = 0;
      UNROLLED(p, PIECES) {
        const Piece key = load_cached(head, false, first + k, dimension_of(p));
        UNROLLED(q, QUERIES) UNROLLED(i, 4)
          scores[q][k] = fma(queries[q][p].low[i], key.low[i], fma(queries[q][p].high[i], key.high[i], scores[q][k]));
      }
    }
    UNROLLED(q, QUERIES) {
      float peak = -INFINITY;
      UNROLLED(k, STEP_KEYS) {
        scores[q][k] = masked(biased(team_sum(scores[q][k], LANES), q, first + k), q, first + k);
        peak = max(peak, scores[q][k]);
      }
      if (peak > reference[q] + SLACK) {
        const float kept = exp2(reference[q] - peak);
        UNROLLED(p, VALUE_PIECES) running[q][p].low *= kept, running[q][p].high *= kept;
        total[q] *= kept, reference[q] = peak;
      }
      UNROLLED(k, STEP_KEYS) scores[q][k] = exp2(scores[q][k] - reference[q]), total[q] += scores[q][k];
    }
    UNROLLED(k, STEP_KEYS) UNROLLED(p, VALUE_PIECES) {
      const Piece value = load_cached(head, true, first + k, dimension_of(value_piece(p)));
      UNROLLED(q, QUERIES) running[q][p].low += scores[q][k] * value.low, running[q][p].high += scores[q][k] * value.high;
    }
  }
}

// From running sums to the output, merging those of the teams and workgroups that divided the keys.

void store_from_registers() {
  UNROLLED(q, QUERIES) UNROLLED(p, VALUE_PIECES) {
    const Piece sums = read_sums(q, p);
    if (query_of(q) / TILE_HEADS < tile.tokens) {
      store_vector(token_of(q), head_of(q), dimension_of(p), sums.low, reference[q], total[q]);
      store_vector(token_of(q), head_of(q), dimension_of(p) + 4, sums.high, reference[q], total[q]);
    }
  }
}

const uint MERGED_TEAMS = TILE_TOKENS == 1 ? KEY_TEAMS : 1;
const uint HEAD_VECTORS = DIM / SLICES / 4, TILE_VECTORS = TILE_HEADS * HEAD_VECTORS;
shared vec4 team_sums[MERGED_TEAMS][TILE_VECTORS];
shared vec2 team_totals[MERGED_TEAMS][TILE_HEADS];  // reference and total

// A workgroup's part is its sums, then a vector a head with its reference and total.
uint part_start(uint z) {
  return ((gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x) * gl_NumWorkGroups.z + z) * (TILE_VECTORS + TILE_HEADS);
}

void merge_parts(uint vector) {
  const uint head = vector / HEAD_VECTORS, count = gl_NumWorkGroups.z;
  vec4 merged = vec4(0);
  float peak = -1e30, sum = 0;
  for (uint first = 0; first < count; first += 8) {
    vec4 sums[8];
    vec2 totals[8];
    UNROLLED(i, 8) {
      sums[i] = parts.at[part_start(min(first + i, count - 1)) + vector];
      totals[i] = parts.at[part_start(min(first + i, count - 1)) + TILE_VECTORS + head].xy;
    }
    UNROLLED(i, 8) if (first + i < count) {
      const float raised = max(peak, totals[i].x), kept = exp2(peak - raised), weight = exp2(totals[i].x - raised);
      merged = merged * kept + sums[i] * weight, sum = sum * kept + totals[i].y * weight, peak = raised;
    }
  }
  store_vector(0, first_head + head, vector % HEAD_VECTORS * 4, merged, peak, sum);
}

void merge_and_store() {
  UNROLLED(q, QUERIES) if (query_of(q) < TILE_HEADS) {
    UNROLLED(p, VALUE_PIECES) {
      const Piece sums = read_sums(q, p);
      team_sums[key_team()][query_of(q) * HEAD_VECTORS + dimension_of(p) / 4] = sums.low;
      team_sums[key_team()][query_of(q) * HEAD_VECTORS + dimension_of(p) / 4 + 1] = sums.high;
    }
    if (THREAD % LANES == 0) team_totals[key_team()][query_of(q)] = vec2(reference[q], total[q]);
  }
  barrier();
  // After a loop from THREAD on, Mesa 22.3's lavapipe skips the rest of this function.
  UNROLLED(i, CEIL_DIV(TILE_VECTORS, THREADS)) if (i * THREADS + THREAD < TILE_VECTORS) {
    const uint vector = i * THREADS + THREAD, head = vector / HEAD_VECTORS;
    vec4 merged = vec4(0);
    float peak = -1e30, sum = 0;
    UNROLLED(team, MERGED_TEAMS) peak = max(peak, team_totals[team][head].x);
    UNROLLED(team, MERGED_TEAMS) {
      const float weight = exp2(team_totals[team][head].x - peak);
      merged += team_sums[team][vector] * weight, sum += team_totals[team][head].y * weight;
    }
    if (gl_NumWorkGroups.z == 1) {
      store_vector(0, first_head + head, vector % HEAD_VECTORS * 4, merged, peak, sum);
    } else {
      parts.at[part_start(gl_WorkGroupID.z) + vector] = merged;
      if (vector % HEAD_VECTORS == 0) parts.at[part_start(gl_WorkGroupID.z) + TILE_VECTORS + head] = vec4(peak, sum, 0, 0);
    }
  }
  if (gl_NumWorkGroups.z > 1 && arrives_last(gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x, gl_NumWorkGroups.z))
    for (uint vector = THREAD; vector < TILE_VECTORS; vector += THREADS) merge_parts(vector);
}

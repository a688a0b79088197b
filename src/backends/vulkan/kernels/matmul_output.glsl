// The end of a matrix product. The kernel gives PAIRS, the sums that a thread holds for a row and the row
// eight below, and place(), their token and first row within the tile.

// Parts are added in a fixed order, so the result does not depend on which comes last.
bool gather_parts(inout vec2 sums[PAIRS]) {
  const uint tile = gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x, count = gl_NumWorkGroups.z;
  const uint first = tile * count * PAIRS * THREADS + THREAD;
  UNROLLED(i, PAIRS) parts.at[first + (gl_WorkGroupID.z * PAIRS + i) * THREADS] = sums[i];
  if (!arrives_last(tile, count)) return false;
  UNROLLED(i, PAIRS) sums[i] = vec2(0);
  for (uint part = 0; part < count; ++part) {
    UNROLLED(i, PAIRS) sums[i] += parts.at[first + (part * PAIRS + i) * THREADS];
  }
  return true;
}

uvec2 token_and_row(uint i) { return place(i) + gl_WorkGroupID.xy * uvec2(TILE_TOKENS, TILE_ROWS); }

void store_tile(vec2 sums[PAIRS]) {
  const uint BATCH = LESSER(PAIRS, 8);  // loads cannot pass stores, so several go ahead of them
  float peak = 0;
  UNROLLED(batch, PAIRS / BATCH) {
    vec3 addends[BATCH][2];
    float scales[BATCH];
    UNROLLED(i, BATCH) {
      const uvec2 at = min(token_and_row(batch * BATCH + i), uvec2(tokens - 1, groups * 8 - 9));
      scales[i] = ROW_SCALES ? row_scales.at[at.x] : 1;
      UNROLLED(h, GATED ? 1 : 2) addends[i][h] = load_addends(at.x, at.y + 8 * h);
    }
    UNROLLED(i, BATCH) {
      const uvec2 at = token_and_row(batch * BATCH + i);
      const vec2 pair = sums[batch * BATCH + i] * scales[i];
      UNROLLED(h, GATED ? 1 : 2) {
        if (at.x < tokens && column_of(at.y + 8 * h) < columns)
          peak = max(peak, abs(store_output(at.x, at.y + 8 * h, h == 0 ? pair : pair.yx, addends[i][h])));
      }
    }
  }
  if (PREPARED_FOR != 0 && peak > 65504) report_fault(FAULT_RANGE);
}

void finish_tile(vec2 sums[PAIRS]) {
  if (!SPLIT || gather_parts(sums)) store_tile(sums);
  publish_outputs();
}

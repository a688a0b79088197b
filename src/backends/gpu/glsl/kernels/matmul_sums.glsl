// Sums in plain registers, on their way out. The kernel gives PAIRS, the sums that a thread holds for a row
// and the row eight below, and place(), their token and first row within the tile.
vec2 sums[PAIRS];
shared vec4 passing[PASS_TOKENS][TILE_ROWS / 4 + 1];

vec4 leaving(uint slot, uint vector) { return passing[slot][vector]; }

void put_pass(uint first) {
  if (PASS_TOKENS < TILE_TOKENS) barrier();
  UNROLLED(i, PAIRS) {
    const uvec2 at = place(i);
    if (PASS_TOKENS == TILE_TOKENS || at.x / PASS_TOKENS == first / PASS_TOKENS)
      UNROLLED(h, 2) passing[at.x % PASS_TOKENS][at.y / 4 + 2 * h][at.y % 4] = sums[i][h];
  }
}

// Parts are added in a fixed order, so the result does not depend on which comes last.
bool gather_parts() {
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

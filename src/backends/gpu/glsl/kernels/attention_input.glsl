// The tile's queries, and with STORES the token's own key and value, which start the running sums.

shared vec4 rotated[STORES ? TILE_HEADS + 2 : 1][DIM / 4];

uint source_head(uint i) { return i < TILE_HEADS ? first_head + i : HEADS + (i - TILE_HEADS) * KV_HEADS + kv_head; }

void rotate_and_store() {
  const Row row = rows.at[tile.first_row];
  const bool writes_cache = gl_WorkGroupID.z == 0 && slice() == 0 && first_head % (HEADS / KV_HEADS) == 0;
  vec4 factors[LANE_PAIRS];
  load_factors(tile.first_row, source_head(min(THREAD / SUBGROUP, TILE_HEADS + 1)), factors);
  await_inputs();
  const bool stores = writes_cache && !is_void();
  // As a plain loop from the subgroup's number, this gives wrong results on Mesa 22.3's lavapipe.
  UNROLLED(round, CEIL_DIV(TILE_HEADS + 2, SUBGROUPS)) if (round * SUBGROUPS + THREAD / SUBGROUP < TILE_HEADS + 2) {
    const uint i = round * SUBGROUPS + THREAD / SUBGROUP;
    if (round > 0) load_factors(tile.first_row, source_head(i), factors);
    vec2 x[LANE_PAIRS];
    load_head(tile.first_row, source_head(i), factors, x);
    UNROLLED(j, LANE_PAIRS) UNROLLED(side, 2) {
      if (has_element(j, side)) rotated[i][element_of(j, side) / 4][element_of(j, side) % 4] = x[j][side];
    }
    for (uint d = HEAD_DIM + THREAD % SUBGROUP; d < DIM; d += SUBGROUP) rotated[i][d / 4][d % 4] = 0;
    if (i >= TILE_HEADS && stores) store_head(row, source_head(i), x);
  }
  barrier();
}

Piece rotated_piece(uint head, uint p) {
  return Piece(rotated[head][dimension_of(p) / 4], rotated[head][dimension_of(p) / 4 + 1]);
}

void load_queries() {
  const float scale = uintBitsToFloat(SCALE) * LOG2_E;
  UNROLLED(q, QUERIES) {
    const bool takes_own = STORES && gl_WorkGroupID.z == 0 && key_team() == 0;
    float own_score = 0;
    UNROLLED(p, PIECES) {
      const uint d = dimension_of(JOINT ? value_piece(p) : p);
      Piece query = STORES ? rotated_piece(query_of(q) % TILE_HEADS, p) : Piece(load_query_vector(q, d), load_query_vector(q, d + 4));
      query = Piece(query.low * scale, query.high * scale);
      if (takes_own) {
        const Piece key = rotated_piece(TILE_HEADS, p);
        own_score += dot(query.low, key.low) + dot(query.high, key.high);
      }
      start_query(q, p, query);
    }
    UNROLLED(p, VALUE_PIECES) start_sums(q, p, takes_own ? rotated_piece(TILE_HEADS + 1, value_piece(p)) : Piece(vec4(0), vec4(0)));
    if (STORES) own_score = biased(team_sum(own_score, LANES), q, tile.first_index);
    reference[q] = takes_own ? own_score : -1e30;
    total[q] = takes_own ? 1 : 0;
  }
}

// The gated delta rule for one value head, whose matrix stays in registers. A team of four threads has whole
// columns of it, so a token needs no barrier. TOKENS at a time are first convolved by all.
layout(constant_id = 40) const uint TOKENS = 1;

const uint TEAMS = THREADS / 4, TAIL = TAPS - 1, PLACES = 2 * (KEYS + VALUES);
const uint COLUMNS = RECURRENT ? CEIL_DIV(VALUES, TEAMS) : 1, HELD = RECURRENT ? KEYS / 16 : 1;
const uint ROUNDS = RECURRENT ? CEIL_DIV(PLACES, THREADS) : 1;

vec4 matrix[COLUMNS][HELD];
float taps[ROUNDS][TAPS], inputs[ROUNDS][TAIL + TOKENS], gains[ROUNDS];
uvec2 kept;  // the piece to write
// A query, a key, a value and a gate, padded with zeros. The value's place then takes the result.
shared vec4 staged[TOKENS][RECURRENT ? PLACES / 4 : 1];
shared float gates[TOKENS][2];  // the rate and the decay

uint own_column(const uint c) { return c * TEAMS + THREAD / 4; }
uint matrix_place(const uint c, const uint i) { return (i * VALUES + own_column(c)) * 4 + THREAD % 4; }

// What a thread stages in one round: `i` is its element of a row of history.
struct Channel {
  uint place, i, column;
  bool exists, is_gate;
};

Channel channel_of(const uint round) {
  const uint place = round * THREADS + THREAD;
  const uint part = uint(place >= KEYS) + uint(place >= 2 * KEYS) + uint(place >= 2 * KEYS + VALUES);
  const uint d = place - (part < 3 ? part * KEYS : 2 * KEYS + VALUES);
  const bool exists = d < (part < 2 ? KEY_DIM : VALUE_DIM), is_gate = exists && part == 3;
  const uint i = !exists ? 0 : is_gate ? d : part * KEY_DIM + d;
  return Channel(place, i, is_gate ? CHANNELS + PIECE * VALUE_DIM + d : column_of(i), exists, is_gate);
}

void load_state() {
  UNROLLED(c, COLUMNS) UNROLLED(i, HELD) {
    matrix[c][i] = vec4(0);
    if (span.read_state != 0 && own_column(c) < VALUES) matrix[c][i] = Floats4(piece_in(span.read_state)).at[matrix_place(c, i)];
  }
  UNROLLED(round, ROUNDS) {
    const Channel it = channel_of(round);
    UNROLLED(tap, TAPS) taps[round][tap] = it.is_gate ? float(tap == TAIL) : convolution.at[it.column * TAPS + tap];
    UNROLLED(t, TAIL) inputs[round][t] = history(t, it.i);
    gains[round] = it.is_gate ? norm.at[it.i] : float(it.exists);
  }
  kept = span.write_state != 0 ? piece_in(span.write_state) : uvec2(0);
}

// Two threads have each token's b and a.
void convolve_tokens(uint first, bool keeps, vec2 decay) {
  const uint own = first + THREAD / 2 % TOKENS, side = THREAD % 2;
  float gate = read_source(own, column_of(HEAD_CHANNELS + side));
  UNROLLED(round, ROUNDS) UNROLLED(t, TOKENS) inputs[round][TAIL + t] = read_source(first + t, channel_of(round).column);
  if (first < span.accepted) {
    if (own < span.accepted) gate = history(TAIL + own, HEAD_CHANNELS + side);
    UNROLLED(round, ROUNDS) UNROLLED(t, TOKENS)
      if (first + t < span.accepted) inputs[round][TAIL + t] = history(TAIL + first + t, channel_of(round).i);
  }
  if (THREAD < 2 * TOKENS) {
    gates[THREAD / 2][side] = side == 0 ? sigmoid(gate) : exp(decay.x * softplus(gate + decay.y));
    if (keeps) keep(kept, TAIL + own, HEAD_CHANNELS + side, gate);
  }
  UNROLLED(round, ROUNDS) {
    const Channel it = channel_of(round);
    UNROLLED(t, TOKENS) {
      float sum = 0;
      UNROLLED(tap, TAPS) sum += inputs[round][t + tap] * taps[round][tap];
      if (it.place < PLACES) staged[t][it.place / 4][it.place % 4] = sum * sigmoid(sum) * gains[round];
    }
    if (keeps && it.exists && !it.is_gate && first + TOKENS >= decided() - min(decided(), TAIL))
      UNROLLED(t, TAIL + TOKENS) keep(kept, first + t, it.i, inputs[round][t]);
    UNROLLED(t, TAIL) inputs[round][t] = inputs[round][TOKENS + t];
  }
}

// Over `vectors` of a token's staged row. The whole subgroup calls it.
float sum_of_squares(uint t, const uint start, const uint vectors) {
  float sum = 0;
  UNROLLED(round, CEIL_DIV(vectors, SUBGROUP)) {
    const uint i = round * SUBGROUP + THREAD % SUBGROUP;
    if (i < vectors) sum += dot(staged[t][start + i], staged[t][start + i]);
  }
  return subgroupAdd(sum);
}

void take_token(uint t, bool keeps) {
  const float of_query = inversesqrt((sum_of_squares(t, 0, KEYS / 4) + 1e-6) * KEY_DIM);
  const float of_key = inversesqrt(sum_of_squares(t, KEYS / 4, KEYS / 4) + 1e-6), rate = gates[t][0], decay = gates[t][1];
  UNROLLED(c, COLUMNS) {
    const uint place = 2 * KEYS + own_column(c);
    const bool leads = THREAD % 4 == 0 && own_column(c) < VALUES;
    vec4 held = vec4(0), found = vec4(0);
    UNROLLED(i, HELD) held += matrix[c][i] * staged[t][KEYS / 4 + i * 4 + THREAD % 4];
    float value = 0;
    if (leads) value = staged[t][place / 4][place % 4];
    const float change = team_sum(value - dot(held, vec4(of_key * decay)), 4) * rate * of_key;
    UNROLLED(i, HELD) {
      matrix[c][i] = matrix[c][i] * decay + staged[t][KEYS / 4 + i * 4 + THREAD % 4] * change;
      found += matrix[c][i] * staged[t][i * 4 + THREAD % 4];
    }
    if (keeps && own_column(c) < VALUES) UNROLLED(i, HELD) Floats4(kept).at[matrix_place(c, i)] = matrix[c][i];
    const float sum = team_sum(dot(found, vec4(of_query)), 4);
    if (leads) staged[t][place / 4][place % 4] = sum;
  }
}

void store_result(uint token, uint t) {
  const float scale = inversesqrt(sum_of_squares(t, KEYS / 2, VALUES / 4) / VALUE_DIM + epsilon);
  UNROLLED(round, CEIL_DIV(VALUE_DIM, SUBGROUP)) {
    const uint d = round * SUBGROUP + THREAD % SUBGROUP, vector = KEYS / 2 + d / 4;
    if (token >= span.accepted && d < VALUE_DIM)
      result.at[row_of(token) * STRIDE + PIECE * VALUE_DIM + d] = staged[t][vector][d % 4] * staged[t][vector + VALUES / 4][d % 4] * scale;
  }
}

void follow_delta_rule() {
  // All that is older than this step is loaded before the wait.
  load_state();
  const vec2 decay = vec2(decay_rate.at[PIECE], decay_bias.at[PIECE]);
  await_inputs();
  const bool keeps = !is_void() && span.write_state != 0;
  [[dont_unroll]] for (uint first = 0; first < span_tokens(); first += TOKENS) {
    const uint count = min(span_tokens() - first, TOKENS);
    if (first != 0) barrier();
    convolve_tokens(first, keeps, decay);
    barrier();
    [[dont_unroll]] for (uint t = 0; t < count; ++t) take_token(t, keeps && first + t + 1 == decided());
    barrier();
    UNROLLED(round, CEIL_DIV(TOKENS, SUBGROUPS)) {
      const uint t = round * SUBGROUPS + THREAD / SUBGROUP;
      if (t < count) store_result(first + t, t);
    }
  }
}

// The gated delta rule for one value head, whose matrix stays in registers. A team of four threads has whole
// columns of it, so a token needs no barrier. TOKENS at a time are first convolved and normed by all.
const uint TOKENS = 8, TEAMS = THREADS / 4;
const uint COLUMNS = RECURRENT ? CEIL_DIV(VALUES, TEAMS) : 1, HELD = RECURRENT ? KEYS / 16 : 1;

vec4 matrix[COLUMNS][HELD];
// A query, a key and a value, padded with zeros. The value's place then takes the result.
shared vec4 staged[TOKENS][RECURRENT ? (2 * KEYS + VALUES) / 4 : 1];
shared vec4 factors[TOKENS];  // of the query and of the key, the decay, and the rate

uint own_column(const uint c) { return c * TEAMS + THREAD / 4; }
uint matrix_place(const uint c, const uint i) { return (i * VALUES + own_column(c)) * 4 + THREAD % 4; }

void load_matrix() {
  UNROLLED(c, COLUMNS) UNROLLED(i, HELD) {
    matrix[c][i] = vec4(0);
    if (span.read_state != 0 && own_column(c) < VALUES) matrix[c][i] = Floats4(piece_in(span.read_state)).at[matrix_place(c, i)];
  }
}

void store_matrix() {
  UNROLLED(c, COLUMNS) UNROLLED(i, HELD)
    if (own_column(c) < VALUES) Floats4(piece_in(span.write_state)).at[matrix_place(c, i)] = matrix[c][i];
}

void convolve_tokens(uint first, uint count) {
  UNROLLED(round, CEIL_DIV(2 * KEYS + VALUES, THREADS)) {
    const uint place = round * THREADS + THREAD, part = min(place / max(KEYS, 1), 2), d = place - part * KEYS;
    const bool exists = d < (part < 2 ? KEY_DIM : VALUE_DIM);
    const uint i = exists ? part * KEY_DIM + d : 0;
    float inputs[TAPS - 1 + TOKENS];
    UNROLLED(t, TAPS - 1 + TOKENS) inputs[t] = t < TAPS - 1 + count ? read_input(first + t, i) : 0;
    UNROLLED(t, TOKENS) {
      float sum = 0;
      UNROLLED(tap, TAPS) sum += inputs[t + tap] * convolution.at[column_of(i) * TAPS + tap];
      if (place < 2 * KEYS + VALUES) staged[t][place / 4][place % 4] = exists ? sum * sigmoid(sum) : 0;
    }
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

// log(1 + x) for x up to 1. Drivers' logarithms are coarse near 1, and a slow decay adds that up.
float log_of_one_plus(float x) {
  const float y = x / (2 + x), z = y * y;
  return 2 * y * (1 + z * (1.0 / 3 + z * (1.0 / 5 + z * (1.0 / 7 + z * (1.0 / 9 + z * (1.0 / 11 + z / 13))))));
}

void find_factors(uint first, uint t) {
  const float query = sum_of_squares(t, 0, KEYS / 4), key = sum_of_squares(t, KEYS / 4, KEYS / 4);
  const float b = read_input(first + t + TAPS - 1, HEAD_CHANNELS);
  const float a = read_input(first + t + TAPS - 1, HEAD_CHANNELS + 1) + decay_bias.at[PIECE];
  const float decay = exp(decay_rate.at[PIECE] * (max(a, 0) + log_of_one_plus(exp(-abs(a)))));
  if (THREAD % SUBGROUP == 0) factors[t] = vec4(inversesqrt((query + 1e-6) * KEY_DIM), inversesqrt(key + 1e-6), decay, sigmoid(b));
}

void take_token(uint t) {
  const vec4 factor = factors[t];
  UNROLLED(c, COLUMNS) {
    const uint place = 2 * KEYS + own_column(c);
    const bool leads = THREAD % 4 == 0 && own_column(c) < VALUES;
    vec4 held = vec4(0), found = vec4(0);
    UNROLLED(i, HELD) held += matrix[c][i] * staged[t][KEYS / 4 + i * 4 + THREAD % 4];
    float value = 0;
    if (leads) value = staged[t][place / 4][place % 4];
    const float change = team_sum(value - dot(held, vec4(factor.y * factor.z)), 4) * factor.w * factor.y;
    UNROLLED(i, HELD) {
      matrix[c][i] = matrix[c][i] * factor.z + staged[t][KEYS / 4 + i * 4 + THREAD % 4] * change;
      found += matrix[c][i] * staged[t][i * 4 + THREAD % 4];
    }
    const float sum = team_sum(dot(found, vec4(factor.x)), 4);
    if (leads) staged[t][place / 4][place % 4] = sum;
  }
}

void store_result(uint token, uint t, bool wanted) {
  const float scale = inversesqrt(sum_of_squares(t, KEYS / 2, VALUES / 4) / VALUE_DIM + epsilon);
  UNROLLED(round, CEIL_DIV(VALUE_DIM, SUBGROUP)) {
    const uint d = round * SUBGROUP + THREAD % SUBGROUP, column = PIECE * VALUE_DIM + d;
    if (wanted && d < VALUE_DIM) {
      const float gate = source.at[row_of(token) * SOURCE_STRIDE + CHANNELS + column];
      result.at[row_of(token) * STRIDE + column] = staged[t][KEYS / 2 + d / 4][d % 4] * scale * norm.at[d] * gate * sigmoid(gate);
    }
  }
}

// It keeps the matrix as it is after `kept` tokens, unless that is 0.
void follow_delta_rule(uint kept) {
  const uint tokens = span.accepted + span.rows;
  [[dont_unroll]] for (uint first = 0; first < tokens; first += TOKENS) {
    const uint count = min(tokens - first, TOKENS);
    convolve_tokens(first, count);
    barrier();
    UNROLLED(round, CEIL_DIV(TOKENS, SUBGROUPS)) {
      const uint t = round * SUBGROUPS + THREAD / SUBGROUP;
      if (t < count) find_factors(first, t);
    }
    barrier();
    [[dont_unroll]] for (uint t = 0; t < count; ++t) {
      take_token(t);
      if (first + t + 1 == kept) store_matrix();
    }
    barrier();
    UNROLLED(round, CEIL_DIV(TOKENS, SUBGROUPS)) {
      const uint t = round * SUBGROUPS + THREAD / SUBGROUP;
      if (t < count) store_result(first + t, t, first + t >= span.accepted);
    }
    barrier();
  }
}

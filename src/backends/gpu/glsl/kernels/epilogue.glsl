// What a linear op does to its sums.
layout(constant_id = 20) const uint ACTIVATION = 0;
layout(constant_id = 21) const bool GATED = false;  // groups of eight rows alternate between gate and up
layout(constant_id = 22) const bool BIAS = false;
layout(constant_id = 23) const bool RESIDUAL = false;
layout(constant_id = 24) const bool MULTIPLY = false;   // by what `result` holds: a gate in another format
layout(constant_id = 25) const uint LIMIT = 0;  // a float's bits: the limit of the Experts op

// What the activated gate is multiplied by.
float up_factor(float x) {
  const float limit = uintBitsToFloat(LIMIT);
  return LIMIT == 0 ? x : (abs(x) > limit ? sign(x) * limit : x) + 1;
}

float activate(float x) {
  if (MULTIPLY && LIMIT != 0) return up_factor(x);
  if (LIMIT != 0) {
    if (x > uintBitsToFloat(LIMIT)) x = uintBitsToFloat(LIMIT);  // min() would drop a NaN
    return x * sigmoid(1.702 * x);  // kLimitedGateSlope
  }
  if (ACTIVATION == 1) return x * sigmoid(x);
  if (ACTIVATION == 2) {  // the logarithm of the normal tail as a polynomial; within 6e-7
    const float t = min(abs(x), 10), high = -0.0522298679 + t * (0.00723399594 - 0.000493254883 * t);
    return (x < 0 ? 0 : x) - t * exp2(-1 + t * (-1.15102553 + t * (-0.459516788 + t * high)));
  }
  if (ACTIVATION == 3) return x * sigmoid(1.5957691216 * (x + 0.044715 * x * x * x));
  if (ACTIVATION == 4) return x < 0 ? 0 : x;
  if (ACTIVATION == 5) return exact_tanh(x);
  if (ACTIVATION == 6) return sigmoid(x);
  return x;
}

uint column_of(uint row) { return GATED ? row / 16 * 8 + row % 8 : row; }

// What a linear op does to its sums.
layout(constant_id = 20) const uint ACTIVATION = 0;
layout(constant_id = 21) const bool GATED = false;  // groups of eight rows alternate between gate and up
layout(constant_id = 22) const bool BIAS = false;
layout(constant_id = 23) const bool RESIDUAL = false;
layout(constant_id = 24) const bool MULTIPLY = false;   // by what `result` holds: a gate in another format

float sigmoid(float x) { return 1 / (1 + exp(min(-x, 80))); }

float activate(float x) {
  if (ACTIVATION == 1) return x * sigmoid(x);
  if (ACTIVATION == 2) {  // erfc by Abramowitz and Stegun's 7.1.26, within 1.5e-7
    const float t = 1 / (1 + 0.3275911 * 0.70710678 * abs(x));
    const float series = 0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)));
    return max(x, 0) - 0.5 * abs(x) * t * series * exp(-0.5 * x * x);
  }
  if (ACTIVATION == 3) return x * sigmoid(1.5957691216 * (x + 0.044715 * x * x * x));
  if (ACTIVATION == 4) return x < 0 ? 0 : x;
  if (ACTIVATION == 5) return 2 * sigmoid(2 * x) - 1;
  return x;
}

uint column_of(uint row) { return GATED ? row / 16 * 8 + row % 8 : row; }

// OpSDot and OpSUDot on packed bytes. Debian 12's compiler has no built-ins for them.
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4450)
int packed_dot(uint a, uint b, spirv_literal int format);
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4452)
int packed_mixed_dot(uint a, uint b, spirv_literal int format);

int dot_bytes(uint a, uint b) { return packed_dot(a, b, 0); }
int dot_unsigned_bytes(uint unsigned_bytes, uint b) { return packed_mixed_dot(b, unsigned_bytes, 0); }

// Four neighbouring threads quantise 16 numbers. Returns this thread's four, in the order of item_bytes();
// `scale_and_sum` is the step and the sum of all 16 as rounded.
uint quantise_team(vec4 x, out vec2 scale_and_sum) {
  const float peak = team_max(largest(abs(x)), 4), scale = peak / 127;
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
  const uvec4 levels = floatBitsToUint(fma(x, vec4(peak > 1e-30 ? 127 / peak : 0), vec4(12582912))) & 255u;
  const uint bytes = levels.x | levels.z << 8 | levels.y << 16 | levels.w << 24;
  // max() and the rounding would drop a NaN, which has to reach the logits to be reported.
  const float sum = team_sum(float(dot_bytes(bytes, 0x01010101u)) + (any(isnan(x)) ? INFINITY : 0), 4);
  scale_and_sum = vec2(isinf(sum) ? sum : scale, scale * sum);
  return bytes;
}

// A 16 x 8 x 16 product on registers that the kernel fills itself, with no trip through shared memory.
// Vulkan leaves the place of each element to the driver; this is NVIDIA's, which follows its
// tensor cores', and the self-check confirms it. With g = lane / 4 and t = lane % 4, each word is two f16:
//   a: row g at k = 2t and at k = 2t + 8, then row g + 8
//   b: column g at k = 2t, then at k = 2t + 8
//   sums: row g at columns 2t and 2t + 1, then row g + 8
#ifdef EMULATED  // so that software drivers can test the kernels; the whole workgroup must call it
#define Fragment vec4
shared uvec4 emulated_a[THREADS];
shared uvec2 emulated_b[THREADS];

Fragment multiply_add(uvec4 a, uvec2 b, Fragment sums) {
  barrier();
  emulated_a[THREAD] = a, emulated_b[THREAD] = b;
  barrier();
  [[dont_unroll]] for (uint t = 0; t < 4; ++t) {
    const uint column = THREAD / 32 * 32 + THREAD % 4 * 8 + t;
    const uvec4 rows = emulated_a[THREAD / 4 * 4 + t];
    const vec4 left = unpack_halves(emulated_b[column]), right = unpack_halves(emulated_b[column + 4]);
    const vec4 upper = unpack_halves(rows.xy), lower = unpack_halves(rows.zw);
    sums += vec4(dot(upper, left), dot(upper, right), dot(lower, left), dot(lower, right));
  }
  return sums;
}
#else
#define Fragment coopmat<float, gl_ScopeSubgroup, 16, 8, gl_MatrixUseAccumulator>
Fragment multiply_add(uvec4 a, uvec2 b, Fragment sums) {
  coopmat<float16_t, gl_ScopeSubgroup, 16, 16, gl_MatrixUseA> left;
  coopmat<float16_t, gl_ScopeSubgroup, 16, 8, gl_MatrixUseB> right;
  UNROLLED(i, 8) left[i] = unpackFloat2x16(a[i / 2])[i % 2];
  UNROLLED(i, 4) right[i] = unpackFloat2x16(b[i / 2])[i % 2];
  return coopMatMulAdd(left, right, sums);
}
#endif

#include "backends/cpu/kernels.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>

#include "base/arithmetic.h"
#include "base/os.h"

#ifdef __x86_64__
#include <cpuid.h>
#define HWY_BASELINE_TARGETS HWY_SSSE3
#else
#define HWY_BASELINE_TARGETS HWY_NEON
#endif
#define HWY_DISABLED_TARGETS (~(HWY_SSSE3 | HWY_AVX2 | HWY_AVX3 | HWY_NEON))

// Highway includes this file again for each target, and with it the headers in kernels/.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels.cpp"
#include <hwy/foreach_target.h>
// Only after foreach_target.h:
#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
// Each builds on those before it.
// clang-format off
#include "backends/cpu/kernels/vectors.h"
#include "backends/cpu/kernels/dots.h"
#include "backends/cpu/kernels/rows.h"
#include "backends/cpu/kernels/tiles.h"
#include "backends/cpu/kernels/quantised.h"
#include "backends/cpu/kernels/float8.h"
#include "backends/cpu/kernels/linear.h"
#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/scan.h"
// clang-format on
HWY_AFTER_NAMESPACE();

namespace plancha::cpu::HWY_NAMESPACE {

template <bool kDotInstructions>
Kernels kernels(std::string_view tier) {
  return {tier,         kStrip,        widen,      encode,     linear<kDotInstructions>,
          unpack_row,   norm,          map,        rotate,     store,
          attend,       convolve,      delta_rule, all_finite, softmax,
          exponentiate, find_at_least, stream};
}

}  // namespace plancha::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace plancha::cpu {
namespace {

std::vector<Kernels> detect_kernels() {
  std::vector<Kernels> found;
#ifdef __x86_64__
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool avx512_vnni = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ecx & bit_AVX512VNNI);
  const bool avx_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI);
  const int64_t targets = hwy::SupportedTargets();
  found.push_back(N_SSSE3::kernels<false>("ssse3"));
  if (targets & HWY_AVX2) found.push_back(N_AVX2::kernels<false>("avx2"));
  if (targets & HWY_AVX2 && avx_vnni) found.push_back(N_AVX2::kernels<true>("avx2-vnni"));
  if (targets & HWY_AVX3) found.push_back(N_AVX3::kernels<false>("avx512"));
  if (targets & HWY_AVX3 && avx512_vnni) found.push_back(N_AVX3::kernels<true>("avx512-vnni"));
#else
  found.push_back(N_NEON::kernels<false>("neon"));
  if (has_arm_dot_product()) found.push_back(N_NEON::kernels<true>("neon-dotprod"));
#endif
  return found;
}

}  // namespace

const std::vector<Kernels>& supported_kernels() {
  static const std::vector<Kernels> found = detect_kernels();
  return found;
}

}  // namespace plancha::cpu
#endif

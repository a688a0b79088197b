#pragma once

#include <cuda_fp16.h>

#include <algorithm>

#include "backends/cuda/kernels.h"
#include "base/arithmetic.h"

// What every kernel uses: launching, order between kernels and blocks, sums, copies and tensor cores.
namespace plancha::cuda {

#define INLINE __device__ __forceinline__
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

constexpr unsigned kWarp = 0xffffffff;
constexpr int kFreeSharedBytes = 8192;  // that any kernel may add to its own without asking

template <class Arguments>
void run(Stream& stream, void (*kernel)(Arguments), dim3 grid, dim3 block, int shared_bytes,
         const Arguments& arguments) {
  // Kernels share a core only if they agree on how its memory is divided.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100),
        "loading a kernel");
  if (shared_bytes > kFreeSharedBytes)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, stream.card.shared_bytes),
          "loading a kernel");
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid, block, size_t(shared_bytes), stream.handle, &early, stream.chained};
  check(cudaLaunchKernelEx(&config, kernel, arguments), "launching a kernel");
  stream.chained = stream.card.overlaps;
}

/// Shared memory is allotted in one piece, so blocks of kernels that overlap in turn each take half a core's:
/// what one leaves then always holds the next.
inline int in_halves(const Card& card, int shared_bytes) {
  return card.overlaps ? std::max(shared_bytes, card.core_shared_bytes / 2 - 2048) : shared_bytes;
}

/// Every block calls this before it touches anything that the step writes.
INLINE void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// The next kernel may start, and run as far as its await_inputs().
INLINE void admit_next() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Has a value worked out here and kept, where the compiler would work it out again later.
INLINE void keep(int& value) { asm volatile("" : "+r"(value)); }

INLINE void keep(const char*& value) { asm volatile("" : "+l"(value)); }

INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

/// After a fault, this step and the next are void, and the host runs them again.
INLINE bool is_void(const Control* control) { return __ldcg(&control->faults) != 0; }

INLINE void check_range(Control* control, float peak) {
  if (!(peak >= 65504) || is_void(control) || atomicOr(&control->faults, gpu::kFaultRange) != 0) return;
  *reinterpret_cast<uint2*>(control->report) = {gpu::kFaultRange, control->serial};
}

/// True in the last of `count` blocks to come here with this ticket, which then sees what the others wrote.
INLINE bool arrives_last(Control* control, int ticket, int count) {
  __syncthreads();
  if (count == 1) return true;
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicInc(&control->tickets[ticket], count - 1) == count - 1;
    __threadfence();
  }
  return __syncthreads_or(last);
}

INLINE float4 splat(float x) { return {x, x, x, x}; }
INLINE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
INLINE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
INLINE float4 operator+(float4 a, float b) { return a + splat(b); }
INLINE float4 operator*(float4 a, float b) { return a * splat(b); }
INLINE float sum_of(float4 a) { return a.x + a.y + a.z + a.w; }
INLINE float dot(float4 a, float4 b, float sum = 0) {
  return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, fmaf(a.w, b.w, sum))));
}
INLINE float peak_of(float4 a, float peak = 0) {
  return fmaxf(fmaxf(fmaxf(fabsf(a.x), fabsf(a.y)), fmaxf(fabsf(a.z), fabsf(a.w))), peak);
}
/// Zeroes all but the first `count`.
INLINE float4 first(float4 a, int count) {
  return {count > 0 ? a.x : 0, count > 1 ? a.y : 0, count > 2 ? a.z : 0, count > 3 ? a.w : 0};
}
INLINE auto element(const auto& a, int i) { return i == 0 ? a.x : i == 1 ? a.y : i == 2 ? a.z : a.w; }

template <class To, class From>
INLINE To as(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}
template <class Vector = float4>
INLINE Vector& at(const void* base, size_t index = 0) {
  return static_cast<Vector*>(const_cast<void*>(base))[index];
}
INLINE uint32_t to_halves(float a, float b) { return as<uint32_t>(__floats2half2_rn(a, b)); }
INLINE uint2 to_halves(float4 a) { return {to_halves(a.x, a.y), to_halves(a.z, a.w)}; }
INLINE uint4 to_halves(float4 a, float4 b) {
  return {to_halves(a.x, a.y), to_halves(a.z, a.w), to_halves(b.x, b.y), to_halves(b.z, b.w)};
}
INLINE float2 from_halves(uint32_t word) { return __half22float2(as<half2>(word)); }
INLINE float4 from_halves(uint2 words) {
  const float2 low = from_halves(words.x), high = from_halves(words.y);
  return {low.x, low.y, high.x, high.y};
}

struct Sum {
  INLINE float operator()(float a, float b) const { return a + b; }
};
struct Max {
  INLINE float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// Over `lanes` neighbouring threads, a power of two. The whole warp calls it.
template <class Combine>
INLINE float over_team(float value, int lanes = 32) {
  UNROLLED (i, 5)
    if (1 << i < lanes) value = Combine()(value, __shfl_xor_sync(kWarp, value, 1 << i));
  return value;
}

/// Over the block's x axis. A block with a y axis is one warp wide.
template <class Combine>
INLINE float over_block(float value) {
  __shared__ float by_warp[32];
  value = over_team<Combine>(value);
  if (blockDim.x == 32) return value;
  __syncthreads();
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = value;
  __syncthreads();
  const float identity = std::is_same_v<Combine, Sum> ? 0 : -INFINITY;
  return over_team<Combine>(threadIdx.x % 32 < blockDim.x / 32 ? by_warp[threadIdx.x % 32] : identity);
}

INLINE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

/// Starts copying 16 bytes to shared memory, or zeros. Turing has no such copies, and waits for each.
INLINE void start_copy(void* shared, const void* global, bool wanted = true) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(wanted ? 16 : 0)
               : "memory");
#else
  at<uint4>(shared) = wanted ? at<uint4>(global) : uint4{};
#endif
}

/// The same for 8 bytes.
INLINE void start_short_copy(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(shared_address(shared)), "l"(global)
               : "memory");
#else
  at<uint2>(shared) = at<uint2>(global);
#endif
}

INLINE void end_copy_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

/// Waits until at most `pending` of this thread's groups of copies are under way.
INLINE void await_copies(int pending) {
#if __CUDA_ARCH__ >= 800
  if (pending >= 3) asm volatile("cp.async.wait_group 3;" ::: "memory");
  if (pending == 2) asm volatile("cp.async.wait_group 2;" ::: "memory");
  if (pending == 1) asm volatile("cp.async.wait_group 1;" ::: "memory");
  if (pending == 0) asm volatile("cp.async.wait_group 0;" ::: "memory");
#endif
}

/// A 16 x 8 x 16 product of f16. With g = lane / 4 and t = lane % 4, each word is two numbers:
///   a: rows g and g + 8 at k = 2t, then at k = 2t + 8
///   b: column g at k = 2t, then at k = 2t + 8
///   sums: row g at columns 2t and 2t + 1, then row g + 8
INLINE void multiply_add(uint4 a, uint2 b, float (&sums)[4]) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
#else
  UNROLLED (i, 2)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(i ? a.z : a.x), "r"(i ? a.w : a.y), "r"(i ? b.y : b.x));
#endif
}

// Four 8 x 8 matrices, whose rows the lanes point to.
template <bool kTransposed = false>
INLINE uint4 load_operands(const uint4* row) {
  const auto address = shared_address(row);
  uint4 x;
  if (kTransposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "r"(address)
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "r"(address)
                 : "memory");
  return x;
}

constexpr float kLog2E = 1.4426950409F;

// One instruction each, within two units of the last place.
INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float sigmoid(float x) { return reciprocal(1 + power_of_two(-kLog2E * x)); }

INLINE float4 sigmoid(float4 x) { return {sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w)}; }

INLINE float activate(Activation activation, float x) {
  switch (activation) {
    case Activation::kSilu:
      return x * sigmoid(x);
    case Activation::kGelu: {  // the logarithm of the normal tail as a polynomial; within 6e-7
      const float t = fabsf(x), high = -0.0522298679F + t * (0.00723399594F - 0.000493254883F * t);
      return fmaxf(x, 0) - t * power_of_two(-1 + t * (-1.15102553F + t * (-0.459516788F + t * high)));
    }
    case Activation::kGeluTanh:
      return x * sigmoid(1.5957691216F * (x + 0.044715F * x * x * x));
    case Activation::kRelu:
      return x < 0 ? 0 : x;
    case Activation::kTanh:
      return tanhf(x);
    case Activation::kSigmoid:
      return sigmoid(x);
    default:
      return x;
  }
}

template <int kCount>
INLINE void activate_all(Activation activation, float4 (&x)[kCount]) {
  UNROLLED (kind, int(Activation::kSigmoid) + 1) {
    const auto of = [&](float value) { return activate(Activation(kind), value); };
    if (activation == Activation(kind))
      UNROLLED (i, kCount) x[i] = {of(x[i].x), of(x[i].y), of(x[i].z), of(x[i].w)};
  }
}

/// Turns the sums of gates, or the only sums, into an expert's hidden numbers.
template <int kCount>
INLINE void apply(const Gating& gating, float4 (&x)[kCount], const float4 (&ups)[kCount]) {
  if (const float limit = gating.limit; limit != 0) {
    const auto of = [&](float gate, float up) {
      gate = fminf(gate, limit);
      return gate * sigmoid(kLimitedGateSlope * gate) * (fminf(fmaxf(up, -limit), limit) + 1);
    };
    UNROLLED (i, kCount)
      x[i] = {of(x[i].x, ups[i].x), of(x[i].y, ups[i].y), of(x[i].z, ups[i].z), of(x[i].w, ups[i].w)};
    return;
  }
  activate_all(gating.activation, x);
  if (gating.interleaved || gating.gates)
    UNROLLED (i, kCount) x[i] = x[i] * ups[i];
}

}  // namespace plancha::cuda

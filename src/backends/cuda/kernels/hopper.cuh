#pragma once

#include "backends/cuda/kernels/common.cuh"

// What only Hopper has. A *team* of four warps starts products on the tensor cores, which read shared memory
// themselves while the warps go on.
namespace plancha::cuda {

constexpr int kTeamThreads = 128;
/// An operand in shared memory has rows of 64 f16. Piece p of row r lies at p ^ r % 8, from an aligned start.
constexpr int kOperandWidth = 64, kOperandAlignment = 1024;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

struct Barrier {
  INLINE void expect_arrivals(int count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(count));
  }
  INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  INLINE void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory"); }
  /// At this barrier's place in a block of the cluster.
  INLINE void arrive_in(int block) {
    asm volatile(
        "{.reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(address),
        "r"(block)
        : "memory");
  }
  INLINE void await(int round) {
    for (uint32_t passed = 0; !passed;) {
      asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                   : "=r"(passed)
                   : "r"(address), "r"(round & 1)
                   : "memory");
    }
  }
  uint32_t address;  // in shared memory
};

struct Barriers {
  // The shuffle keeps the compiler from working the address out again at each use.
  INLINE explicit Barriers(uint64_t* states) : first(__shfl_sync(kWarp, shared_address(states), 0)) {}
  INLINE Barrier operator[](unsigned index) const { return {first + 8 * index}; }
  uint32_t first;
};

template <class T>
INLINE T* aligned_for_operands(char* shared) {
  return reinterpret_cast<T*>(shared + -shared_address(shared) % kOperandAlignment);
}

/// The address, the bytes from eight rows to the next, and the shuffling of pieces. `panel_bytes` is for an
/// operand that is read transposed, and is wider than its rows.
INLINE uint64_t operand_at(uint32_t address, uint32_t offset = 0, uint32_t panel_bytes = 16) {
  return as<uint64_t>(uint2{((address & 0x3ffff) >> 4 | panel_bytes / 16 << 16) + offset / 16, 64 | 1 << 30});
}

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
INLINE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// A product's sums, as operands of its instruction: their values, and their names.
#define FOUR(i) "+f"(sums[i].x), "+f"(sums[i].y), "+f"(sums[i].z), "+f"(sums[i].w)
#define SIXTEEN(i) FOUR(i), FOUR(i + 1), FOUR(i + 2), FOUR(i + 3)
#define TEN(n) "%" #n "0,%" #n "1,%" #n "2,%" #n "3,%" #n "4,%" #n "5,%" #n "6,%" #n "7,%" #n "8,%" #n "9,"

/// Keeps the compiler from moving a use of the sums across the tensor cores' waits.
template <int kCount>
INLINE void pin(float4 (&sums)[kCount]) {
  UNROLLED (n, kCount) asm volatile("" : FOUR(n)::"memory");
}
template <int kCount>
INLINE void pin(float4 (&both)[2][kCount]) {
  pin(both[0]), pin(both[1]);
}

#endif

}  // namespace plancha::cuda

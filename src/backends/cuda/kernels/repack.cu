#include "backends/cuda/kernels/common.cuh"

namespace plancha::cuda {
namespace {

constexpr int kRepackThreads = 128;

// From the CPU's layout of a matrix to ours, as gpu/repack.h describes. A thread has one word of every chunk.
__global__ void repack(gpu::Repack in) {
  const uint32_t column = blockIdx.x * kRepackThreads + threadIdx.x, columns = in.words * in.strip_groups;
  if (column >= columns) return;
  const auto* table = reinterpret_cast<const uint32_t*>(in.table) + column;
  uint32_t places[gpu::kRepackTerms], masks[gpu::kRepackTerms];
  UNROLLED (term, gpu::kRepackTerms) {
    places[term] = table[2 * term * columns];
    masks[term] = table[(2 * term + 1) * columns];
  }
  const uint32_t constant = table[2 * gpu::kRepackTerms * columns];

  for (uint32_t i = blockIdx.y; i < in.experts * in.strips; i += gridDim.y) {
    const size_t expert = i / in.strips;
    const uint32_t strip = i % in.strips, group = strip * in.strip_groups + column / in.words - in.skipped;
    if (group >= in.groups) continue;
    const uint32_t* from = reinterpret_cast<const uint32_t*>(in.source) + expert * in.source_expert +
                           size_t(min(strip, in.last_strip)) * in.source_strip;
    uint32_t* to = reinterpret_cast<uint32_t*>(in.target) + expert * in.target_expert +
                   size_t(group) * in.target_group + column % in.words;
    for (uint32_t chunk = 0; chunk < in.chunks; ++chunk, from += in.source_chunk, to += in.words) {
      uint32_t result = constant, word = 0, loaded = ~0U;
      UNROLLED (term, gpu::kRepackTerms) {
        if (places[term] / 32 != loaded) word = __ldg(from + (loaded = places[term] / 32));
        result ^= (word << (places[term] & 31) | word >> (-places[term] & 31)) & masks[term];
      }
      *to = result;
    }
  }
}

}  // namespace

void launch(Stream& stream, const gpu::Repack& kernel) {
  const dim3 grid(ceil_div(int(kernel.words * kernel.strip_groups), kRepackThreads),
                  std::min(int(kernel.experts * kernel.strips), 8 * stream.card.cores));
  // Unlike the step's kernels it wants the core's memory as a cache, so it does not go through run().
  const cudaLaunchConfig_t config{grid, kRepackThreads, 0, stream.handle};
  check(cudaLaunchKernelEx(&config, repack, kernel), "launching a kernel");
}

}  // namespace plancha::cuda

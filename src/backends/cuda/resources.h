#pragma once

#include <memory>

#include "backends/cuda/kernels.h"

namespace plancha::cuda {

/// Owns one of CUDA's handles.
template <class Handle, auto kDestroy>
using Owned =
    std::unique_ptr<std::remove_pointer_t<Handle>, std::integral_constant<decltype(kDestroy), kDestroy>>;

using OwnedStream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Graph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

/// Makes the card this thread's, which all that follows needs.
void use(const Card& card);
OwnedStream make_stream();
Event make_event(bool timed = false);

/// Memory on the card, or on the host where kernels can reach it.
class Buffer {
 public:
  using Place = gpu::Place;
  Buffer() = default;
  Buffer(int64_t bytes, Place place);

  std::byte* data() const { return data_.get(); }
  gpu::Address address() const { return reinterpret_cast<gpu::Address>(data()); }
  int64_t bytes() const { return data_ ? bytes_ : 0; }

 private:
  std::unique_ptr<std::byte, cudaError_t (*)(void*)> data_{nullptr, cudaFree};
  int64_t bytes_ = 0;
};

template <class T>
T* pointer(gpu::Address address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace plancha::cuda

#pragma once

#include <memory>

#include "backends/cuda/kernels.h"
#include "backends/gpu/driver.h"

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
class Buffer : public gpu::Buffer {
 public:
  using Place = gpu::Place;
  Buffer(int64_t bytes, Place place);
  /// Pins memory that the host already has.
  explicit Buffer(std::span<std::byte> memory);

  std::byte* data() const { return data_.get(); }
  gpu::Address address() const override { return reinterpret_cast<gpu::Address>(data()); }
  int64_t bytes() const override { return bytes_; }
  std::byte* mapped() const override { return place_ == Place::kHost ? data() : nullptr; }

 private:
  std::unique_ptr<std::byte, cudaError_t (*)(void*)> data_{nullptr, cudaFree};
  int64_t bytes_;
  Place place_;
};

class CardMemory : public gpu::Memory {
 public:
  explicit CardMemory(const Card& card) : card_(card) {}

  int64_t largest_allocation() const override { return int64_t(1) << 40; }  // so that no matrix is split
  std::shared_ptr<gpu::Buffer> allocate(int64_t bytes, gpu::Place place) override;
  void upload(const std::vector<gpu::Parcel>& parcels,
              std::span<const std::shared_ptr<gpu::Buffer>> blocks) override;
  void write(gpu::Buffer& buffer, std::span<const std::byte> bytes) override;
  std::shared_ptr<gpu::Buffer> pin(std::span<std::byte> memory) override;
  gpu::Job copier(std::vector<gpu::Copy> copies) override;

 private:
  Card card_;
  OwnedStream copies_ = make_stream();
};

template <class T>
T* pointer(gpu::Address address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace plancha::cuda

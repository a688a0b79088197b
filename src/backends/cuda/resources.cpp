#include "backends/cuda/resources.h"

#include "base/error.h"

namespace plancha::cuda {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or cuBLASLt would report it again
  fail(status == cudaErrorMemoryAllocation ? ErrorKind::kOutOfMemory : ErrorKind::kDevice,
       "CUDA failed in {}: {}", action, cudaGetErrorString(status));
}

void use(const Card& card) { check(cudaSetDevice(card.index), "opening the card"); }

OwnedStream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return OwnedStream(stream);
}

Event make_event(bool timed) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, timed ? cudaEventDefault : cudaEventDisableTiming),
        "creating an event");
  return Event(event);
}

Buffer::Buffer(int64_t bytes, Place place) : bytes_(bytes) {
  const bool on_host = place == Place::kHost;
  void* data = nullptr;
  check(
      on_host ? cudaMallocHost(&data, bytes) : cudaMalloc(&data, bytes),
      formatted("allocating {} MB on the {}", (bytes + 999999) / 1000000, on_host ? "host" : "card").c_str());
  data_ = {static_cast<std::byte*>(data), on_host ? cudaFreeHost : cudaFree};
}

}  // namespace plancha::cuda

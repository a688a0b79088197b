#include "backends/cuda/resources.h"

#include "backends/gpu/shipping.h"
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

Buffer::Buffer(int64_t bytes, Place place) : bytes_(bytes), place_(place) {
  const bool on_host = place == Place::kHost;
  void* data = nullptr;
  check(
      on_host ? cudaMallocHost(&data, bytes) : cudaMalloc(&data, bytes),
      formatted("allocating {} MB on the {}", (bytes + 999999) / 1000000, on_host ? "host" : "card").c_str());
  data_ = {static_cast<std::byte*>(data), on_host ? cudaFreeHost : cudaFree};
}

Buffer::Buffer(std::span<std::byte> memory) : bytes_(std::ssize(memory)), place_(Place::kHost) {
  if (const cudaError_t status = cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterDefault)) {
    cudaGetLastError();
    fail(ErrorKind::kUnsupported, "CUDA refused pinning memory: {}", cudaGetErrorString(status));
  }
  data_ = {memory.data(), cudaHostUnregister};
}

std::shared_ptr<gpu::Buffer> CardMemory::pin(std::span<std::byte> memory) {
  use(card_);
  return std::make_shared<Buffer>(memory);
}

gpu::Job CardMemory::copier(std::vector<gpu::Copy> copies) {
  return [this, copies = std::move(copies)] {
    use(card_);
    for (const gpu::Copy& it : copies)
      check(
          cudaMemcpyAsync(pointer<void>(it.to->address() + it.to_offset), it.from->mapped() + it.from_offset,
                          it.bytes, cudaMemcpyHostToDevice, copies_.get()),
          "streaming weights");
    check(cudaStreamSynchronize(copies_.get()), "streaming weights");
  };
}

std::shared_ptr<gpu::Buffer> CardMemory::allocate(int64_t bytes, gpu::Place place) {
  use(card_);
  return std::make_shared<Buffer>(bytes, place);
}

void CardMemory::write(gpu::Buffer& buffer, std::span<const std::byte> bytes) {
  const OwnedStream stream = make_stream();
  check(cudaMemcpyAsync(pointer<void>(buffer.address()), bytes.data(), bytes.size(), cudaMemcpyDefault,
                        stream.get()),
        "writing a buffer");
  check(cudaStreamSynchronize(stream.get()), "writing a buffer");
}

void CardMemory::upload(const std::vector<gpu::Parcel>& parcels,
                        std::span<const std::shared_ptr<gpu::Buffer>> /*blocks*/) {
  gpu::ship(parcels, gpu::Weights::kParcelBytes, [&](int64_t bytes, const gpu::Packer& pack) {
    use(card_);
    const OwnedStream stream = make_stream();
    const Buffer staging(bytes, Buffer::Place::kHost);
    for (auto pieces = pack(staging.data()); !pieces.empty(); pieces = pack(staging.data())) {
      for (const gpu::Parcel::Piece& piece : pieces)
        check(cudaMemcpyAsync(pointer<void>(piece.target), staging.data() + piece.offset, piece.bytes,
                              cudaMemcpyDefault, stream.get()),
              "uploading weights");
      check(cudaStreamSynchronize(stream.get()), "uploading weights");
    }
  });
}

}  // namespace plancha::cuda

#include "backends/cuda/runner.h"

#include <cstring>

#include "backends/cuda/custom.h"
#include "backends/gpu/shipping.h"
#include "base/arithmetic.h"
#include "plan/custom.h"

namespace plancha::cuda {
namespace {

constexpr int64_t kLargestBlock = int64_t(1) << 40;  // so that no matrix is split
constexpr int64_t kReportBytes = 8;                  // a fault, and the serial number of its step
// A graph costs a few steps' launches to make, and gains nothing where kernels are long.
constexpr int kUsesBeforeGraph = 2, kMostGraphTokens = 256;

}  // namespace

CudaRunner::CudaRunner(const Card& card, const Program& program, Precision precision)
    : QueuedRunner(program),
      weights_(program, precision, kLargestBlock,
               [&](int64_t bytes, gpu::Place place) { return blocks_.emplace_back(bytes, place).address(); }),
      control_(sizeof(Control), Buffer::Place::kDevice),
      report_(kReportBytes, Buffer::Place::kHost),
      target_{card, precision, program_, weights_, pointer<Control>(control_.address())} {
  for (const CustomKernel* kernel : kernels_of(program)) function_of(card, *kernel);
  const auto cache_of = [&](const CacheLayer& layer, int64_t offset = 0) {
    const int number_bytes = layer.eight_bit ? 1 : precision == Precision::kAuto ? 2 : 4;
    const int row_bytes = round_up(layer.head_dim, 8) * number_bytes;
    const int head_bytes = 2 * kPageTokens * (row_bytes + (layer.eight_bit ? 4 : 0));
    return Cache{offset, layer.kv_heads, layer.head_dim, number_bytes, row_bytes, head_bytes};
  };
  const PageLayout page(program.cache_layers,
                        [&](const CacheLayer& layer) { return cache_of(layer).head_bytes; });
  for (size_t i = 0; i < page.offsets.size(); ++i)
    target_.caches.push_back(cache_of(program.cache_layers[i], page.offsets[i]));
  target_.page_bytes = page.bytes;
  check(cudaMemsetAsync(control_.data(), 0, sizeof(Control), stream_.get()), "clearing counters");
  clear_faults();
  upload_weights();
}

CudaRunner::~CudaRunner() {
  cudaSetDevice(target_.card.index);
  cudaStreamSynchronize(stream_.get());
}

void CudaRunner::upload_weights() {
  gpu::ship(weights_.take_parcels(), gpu::Weights::kParcelBytes, [&](int64_t bytes, const gpu::Packer& pack) {
    use(target_.card);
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

void CudaRunner::grow_cache(int pages) {
  const int64_t count = pages - std::ssize(pages_), bytes = std::max<int64_t>(target_.page_bytes, 16);
  if (count <= 0) return;
  use(target_.card);
  const gpu::Address start = blocks_.emplace_back(count * bytes, Buffer::Place::kDevice).address();
  for (int64_t i = 0; i < count; ++i) pages_.push_back(start + i * bytes);
}

void CudaRunner::reserve(Buffer& buffer, int64_t bytes, Buffer::Place place) {
  if (buffer.data() && buffer.bytes() >= bytes) return;
  check(cudaStreamSynchronize(stream_.get()), "a step");
  compiled_.for_each([](Compiled& it) { it.recordings = {}; });
  buffer = {};
  buffer = Buffer(std::max<int64_t>(bytes + std::min<int64_t>(bytes / 2, 16 << 20), 1 << 16), place);
}

void CudaRunner::clear_faults() {
  std::memset(report_.data(), 0, kReportBytes);
  const gpu::Control control{.report = report_.address()};
  check(cudaMemcpyAsync(control_.data(), &control, sizeof control, cudaMemcpyHostToDevice, stream_.get()),
        "clearing faults");
}

void CudaRunner::run(const Slot& slot, const gpu::StepShape& shape,
                     const std::function<void(std::string)>& stamp) {
  Run place{{stream_.get(), target_.card},
            blas_,
            slot.compiled->schedule.buffers,
            arena_.data(),
            tables_.data(),
            slot.upload.data(),
            slot.results.data(),
            stamp};
  if (stamp) place.stream.card.overlaps = false;
  if (stamp) stamp("");
  const Lowering launches(target_, shape, slot.compiled->layout, &place);
}

std::shared_ptr<CudaRunner::Recording> CudaRunner::record(const Slot& slot, const gpu::StepShape& shape) {
  auto made = std::make_shared<Recording>();
  const std::function<void(std::string)> stamp = [&](std::string label) {
    const Event& event = made->stamps.emplace_back(std::move(label), make_event(true)).second;
    check(cudaEventRecordWithFlags(event.get(), stream_.get(), cudaEventRecordExternal), "recording a time");
  };
  cudaGraph_t captured = nullptr;
  check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeRelaxed), "recording a step");
  try {
    run(slot, shape, profiles() ? stamp : nullptr);
  } catch (...) {
    if (cudaStreamEndCapture(stream_.get(), &captured) == cudaSuccess) cudaGraphDestroy(captured);
    throw;
  }
  check(cudaStreamEndCapture(stream_.get(), &captured), "recording a step");
  const Owned<cudaGraph_t, cudaGraphDestroy> graph(captured);
  cudaGraphExec_t ready = nullptr;
  check(cudaGraphInstantiate(&ready, graph.get()), "making a graph");
  made->graph.reset(ready);
  return made;
}

void CudaRunner::launch(const Step& step, const gpu::StepShape& shape) {
  use(target_.card);
  std::shared_ptr<Compiled>& kept = compiled_[shape];
  if (!kept) {
    const gpu::StepLayout layout(program_, shape);
    kept = std::make_shared<Compiled>(Compiled{layout, Lowering(target_, shape, layout, nullptr).arranged()});
  }
  Slot& slot = slots_[step.slot];
  Compiled& compiled = *(slot.compiled = kept);
  const int64_t table_bytes = gpu::table_bytes(compiled.layout, step.batch);
  reserve(arena_, compiled.schedule.arena_bytes, Buffer::Place::kDevice);
  reserve(tables_, table_bytes + gpu::kSlackBytes, Buffer::Place::kDevice);
  reserve(slot.upload, table_bytes, Buffer::Place::kHost);
  reserve(slot.results, compiled.layout.result_bytes, Buffer::Place::kHost);
  gpu::write_tables(program_.plans[shape.plan], compiled.layout, step.batch, pages_, step.serial,
                    slot.upload.data());

  std::shared_ptr<Recording>& recording = compiled.recordings[step.slot];
  if (!recording && (profiles() || (shape.tokens <= kMostGraphTokens && ++compiled.uses > kUsesBeforeGraph)))
    recording = record(slot, shape);
  slot.recording = recording;
  if (recording)
    check(cudaGraphLaunch(recording->graph.get(), stream_.get()), "launching a step");
  else
    run(slot, shape, nullptr);
  check(cudaEventRecord(slot.done.get(), stream_.get()), "launching a step");
}

uint32_t CudaRunner::await(const Step& step) {
  use(target_.card);
  check(cudaEventSynchronize(slots_[step.slot].done.get()), "a step");
  const volatile auto* report = pointer<uint32_t>(report_.address());
  return report[1] == step.serial ? report[0] : 0;
}

void CudaRunner::avoid(uint32_t /*fault*/) {
  target_.narrow = false;
  clear_faults();
}

StepResult CudaRunner::collect(const Step& step) {
  const Slot& slot = slots_[step.slot];
  for (size_t i = 1; slot.recording && i < slot.recording->stamps.size(); ++i) {
    const auto& stamps = slot.recording->stamps;
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, stamps[i - 1].second.get(), stamps[i].second.get()),
          "reading a time");
    add_time({stamps[i].first, 1, 1e-3 * milliseconds});
  }
  return gpu::read_results(program_.plans[step.batch.plan], slot.compiled->layout, step.batch,
                           slot.results.data());
}

}  // namespace plancha::cuda

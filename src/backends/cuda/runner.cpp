#include "backends/cuda/runner.h"

#include "backends/cuda/custom.h"
#include "base/arithmetic.h"
#include "plan/custom.h"

namespace plancha::cuda {
namespace {

// A graph costs a few steps' launches to make, and gains nothing where kernels are long.
constexpr int kUsesBeforeGraph = 2, kMostGraphTokens = 256;

Cache cache_of(const CacheLayer& layer, Precision precision, int64_t offset = 0) {
  const int number_bytes = layer.eight_bit ? 1 : precision == Precision::kAuto ? 2 : 4;
  const int row_bytes = round_up(layer.head_dim, 8) * number_bytes;
  const int head_bytes = 2 * kPageTokens * (row_bytes + (layer.eight_bit ? 4 : 0));
  return {offset, layer.kv_heads, layer.head_dim, number_bytes, row_bytes, head_bytes};
}

}  // namespace

CudaRunner::CudaRunner(const Card& card, const Program& program, Precision precision,
                       std::shared_ptr<gpu::Host> host)
    : GpuRunner(std::make_shared<CardMemory>(card), program, precision,
                {program.cache_layers,
                 [&](const CacheLayer& layer) { return cache_of(layer, precision).head_bytes; },
                 program.state_layers},
                sizeof(Control), std::move(host)),
      target_{card, precision, program_, weights_, pointer<Control>(control_->address()), {}, page_} {
  for (const CustomKernel* kernel : kernels_of(program)) function_of(card, *kernel);
  for (size_t i = 0; i < page_.offsets.size(); ++i)
    target_.caches.push_back(cache_of(program.cache_layers[i], precision, page_.offsets[i]));
  for (Event& event : done_) event = make_event();
  memory_->write(*control_, std::vector<std::byte>(sizeof(Control)));
  clear_faults();
  prepare_streaming();
  upload_weights();
}

CudaRunner::~CudaRunner() {
  cudaSetDevice(target_.card.index);
  cudaStreamSynchronize(stream_.get());
}

void CudaRunner::run(const Slot& slot, const gpu::StepShape& shape,
                     const std::function<void(std::string)>& stamp, const std::function<void()>& end_leg) {
  Run place{{stream_.get(), target_.card},
            blas_,
            slot.compiled->schedule.buffers,
            pointer<std::byte>(slot.workspace.arena->address()),
            pointer<std::byte>(slot.workspace.tables->address()),
            slot.workspace.upload->mapped(),
            slot.workspace.results->mapped(),
            stamp,
            end_leg};
  if (stamp) place.stream.card.overlaps = false;
  if (stamp) stamp("");
  const Lowering launches(target_, shape, slot.compiled->layout, &place);
}

std::shared_ptr<CudaRunner::Recorded> CudaRunner::record(const Slot& slot, const gpu::StepShape& shape) {
  auto made = std::make_shared<Recorded>();
  const std::function<void(std::string)> stamp = [&](std::string label) {
    const Event& event = made->stamps.emplace_back(std::move(label), make_event(true)).second;
    check(cudaEventRecordWithFlags(event.get(), stream_.get(), cudaEventRecordExternal), "recording a time");
  };
  const auto begin_capture = [&] {
    check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeRelaxed), "recording a step");
  };
  const auto end_capture = [&] {
    cudaGraph_t captured = nullptr;
    check(cudaStreamEndCapture(stream_.get(), &captured), "recording a step");
    const Owned<cudaGraph_t, cudaGraphDestroy> graph(captured);
    cudaGraphExec_t ready = nullptr;
    check(cudaGraphInstantiate(&ready, graph.get()), "making a graph");
    made->legs.emplace_back(ready);
  };
  begin_capture();
  try {
    run(slot, shape, profiles() ? stamp : nullptr, [&] {
      end_capture();
      begin_capture();
      if (profiles()) stamp("");
    });
  } catch (...) {
    cudaGraph_t captured = nullptr;
    if (cudaStreamEndCapture(stream_.get(), &captured) == cudaSuccess) cudaGraphDestroy(captured);
    throw;
  }
  end_capture();
  return made;
}

gpu::Schedule CudaRunner::lower(const gpu::StepShape& shape, const gpu::StepLayout& layout) {
  use(target_.card);
  return Lowering(target_, shape, layout, nullptr).arranged();
}

void CudaRunner::start(int index, Slot& slot, const gpu::StepShape& shape) {
  use(target_.card);
  if (!slot.recording &&
      (profiles() || (shape.tokens <= kMostGraphTokens && slot.compiled->uses > kUsesBeforeGraph)))
    slot.recording = record(slot, shape);
  int leg = 0;
  const auto end_leg = [&] {
    check(cudaStreamSynchronize(stream_.get()), "a step");
    pause(slot, leg++);
  };
  if (slot.recording) {
    const std::vector<Graph>& legs = static_cast<Recorded&>(*slot.recording).legs;
    for (const Graph& graph : legs) {
      check(cudaGraphLaunch(graph.get(), stream_.get()), "launching a step");
      if (&graph != &legs.back()) end_leg();
    }
  } else {
    run(slot, shape, nullptr, end_leg);
  }
  check(cudaEventRecord(done_[index].get(), stream_.get()), "launching a step");
}

void CudaRunner::finish(int index, const Slot& /*slot*/) {
  use(target_.card);
  check(cudaEventSynchronize(done_[index].get()), "a step");
}

void CudaRunner::avoid(uint32_t /*fault*/) {
  target_.narrow = false;
  clear_faults();
}

gpu::Job CudaRunner::repacker(std::vector<gpu::Repack> repacks) {
  return [this, repacks = std::move(repacks)] {
    Stream stream{stream_.get(), target_.card};
    for (const gpu::Repack& it : repacks) cuda::launch(stream, it);
    check(cudaStreamSynchronize(stream.handle), "repacking weights");
  };
}

std::vector<OpTime> CudaRunner::Recorded::times() const {
  std::vector<OpTime> found;
  for (size_t i = 1; i < stamps.size(); ++i) {
    if (stamps[i].first.empty()) continue;  // the host's turn
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, stamps[i - 1].second.get(), stamps[i].second.get()),
          "reading a time");
    found.push_back({stamps[i].first, 1, 1e-3 * milliseconds});
  }
  return found;
}

}  // namespace plancha::cuda

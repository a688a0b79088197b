#include "backends/cuda/lowering.h"

namespace plancha::cuda {

void Lowering::lower(const Scan& op) {
  const StateLayer& layer = program_.state_layers[op.state_layer];
  const bool recurrent = layer.value_heads != 0;
  const Operand input = any_form(op.in);
  const bool as_halves =
      recurrent && narrows() && rows(op.out) > 1 && width(op.out) % 8 == 0 && only_feeds_products(op.out);
  const Operand result = as_halves ? halves_[op.out].emplace(new_halves(op.out)) : any_form(op.out);
  const auto vector = [&](std::optional<Weight> weight) {
    return pointer<float>(target_.weights.vector(weight));
  };
  const auto over_spans = [&](int first, int count) {
    const auto* spans = reads<gpu::ScanEntry>(table(layout_.scans));
    return ScanKernel{.control = target_.control,
                      .layer = layer,
                      .source = source(input),
                      .result = sink(result),
                      .spans = spans ? spans + first : nullptr,
                      .tables = reads<gpu::Address>(table(0)),
                      .convolution = vector(op.convolution),
                      .decay_rate = vector(op.decay_rate),
                      .decay_bias = vector(op.decay_bias),
                      .norm = vector(op.norm),
                      .span_count = count,
                      .tokens = shape_.tokens,
                      .matrix_floats = layer.matrix_floats(),
                      .history_floats = layer.history_floats(),
                      .first_slot = target_.page.first_slots[op.state_layer],
                      .page_slots = target_.page.page_slots,
                      .slot_bytes = int(target_.page.slot_bytes),
                      .epsilon = op.epsilon,
                      .tiled = op.tiled};
  };
  const int chunked = narrows() && gpu::suits_chunks(layer) ? shape_.long_scans : 0;
  if (chunked < shape_.scans) emit("scan", 0, over_spans(chunked, shape_.scans - chunked));
  if (chunked == 0) return;
  const int records = scratch(int64_t(gpu::kScanRecordBytes) * shape_.scan_chunks * layer.value_heads);
  using enum ChunkedScanKernel::Phase;
  for (const auto& [phase, name] :
       {std::pair(kPrepare, "scan, prepare"), {kCarry, "scan, carry"}, {kFinish, "scan, finish"}})
    emit(name, 0,
         ChunkedScanKernel{over_spans(0, chunked), writes<uint4>(records), shape_.scan_chunks, phase});
}

}  // namespace plancha::cuda

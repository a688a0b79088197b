#include <algorithm>
#include <bit>

#include "backends/gpu/glsl/lowering.h"
#include "base/arithmetic.h"

namespace plancha::glsl {

gpu::Dispatch& Lowering::add_scan(const Scan& op, std::string_view kernel, int threads, int first_span) {
  const StateLayer& layer = program_.state_layers[op.state_layer];
  const int source = plain(op.in);
  gpu::Dispatch& it = add(std::string(kernel), kernel, threads);
  it.constants({{"TAPS", layer.taps},
                {"CHANNELS", layer.channels},
                {"KEY_HEADS", layer.key_heads},
                {"VALUE_HEADS", layer.value_heads},
                {"KEY_DIM", layer.key_dim},
                {"VALUE_DIM", layer.value_dim},
                {"TILED", op.tiled},
                {"PAGE_SLOTS", target_.page.page_slots},
                {"SLOT_BYTES", target_.page.slot_bytes}});
  it.reads("source", source)
      .reads("spans", table(layout_.scans), first_span * int64_t(sizeof(gpu::ScanEntry)))
      .reads("tables", table(0));
  const gpu::Weights& weights = target_.weights;
  it.set("convolution", weights.vector(op.convolution))
      .set("norm", weights.vector(op.norm))
      .set("epsilon", op.epsilon);
  it.set("decay_rate", weights.vector(op.decay_rate)).set("decay_bias", weights.vector(op.decay_bias));
  return it.set("first_slot", target_.page.first_slots[op.state_layer]);
}

void Lowering::lower(const Scan& op) {
  const StateLayer& layer = program_.state_layers[op.state_layer];
  const int result = plain(op.out);
  const double work = 1e-10 * shape_.tokens * layer.pieces() * layer.matrix_floats();
  const int64_t record_bytes = int64_t(gpu::kScanRecordBytes) * shape_.scan_chunks * layer.value_heads;
  const bool has_matrices = target_.precision == Precision::kAuto && target_.tier >= Tier::kMatrix &&
                            device_.matrix_shape[0] != 0 && device_.subgroup >= 8 &&
                            4 * device_.subgroup <= device_.threads && device_.shared_bytes >= 32 << 10;
  // A software driver takes minutes to compile these kernels.
  const bool suits = target_.settings.get("matrix_scan", device_.kind != DeviceKind::kSoftwareGpu) &&
                     has_matrices && target_.narrow_outputs && gpu::suits_chunks(layer) &&
                     record_bytes < 1LL << 32;
  const int chunked = suits ? shape_.long_scans : 0;
  if (chunked != 0) {
    const int records = scratch(record_bytes);
    const auto phase = [&](std::string_view kernel) -> gpu::Dispatch& {
      const auto [m, n, k] = device_.matrix_shape;
      gpu::Dispatch& it = add_scan(op, kernel, 4 * device_.subgroup, 0);
      it.workgroups = {layer.value_heads, shape_.scan_chunks, 1};
      it.work = work / 30;
      return it.constants({{"M", m}, {"N", n}, {"K", k}}).writes("records", records);
    };
    phase("scan_prepare");
    phase("scan_carry").workgroups = {layer.value_heads, chunked, ceil_div(layer.value_dim, 32)};
    phase("scan_finish").writes("result", result);
  }
  if (chunked == shape_.scans) return;
  const int threads = std::min(
      {device_.threads, 256, std::max(layer.value_heads ? 4 * round_up(layer.value_dim, 32) : 256, 128)});
  gpu::Dispatch& it = add_scan(op, "scan", int(std::bit_floor(unsigned(threads))), chunked);
  it.constants({{"TOKENS", shape_.single_tokens ? 1 : shape_.tokens < 8 * shape_.scans ? 4 : 8}});
  // With no recurrence, workgroups can divide a long span's rows.
  it.writes("result", result).workgroups = {
      layer.pieces(), shape_.scans - chunked,
      layer.value_heads ? 1 : std::clamp(shape_.tokens / shape_.scans / 8, 1, 64)};
  it.shares_output = chunked != 0;
  it.work = chunked != 0 ? 0 : work;
}

}  // namespace plancha::glsl

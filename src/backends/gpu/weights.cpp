#include "backends/gpu/weights.h"

#include <algorithm>
#include <cstring>

#include "backends/gpu/berths.h"
#include "base/arithmetic.h"
#include "base/error.h"
#include "checkpoint/views.h"

namespace plancha::gpu {
namespace {

constexpr int64_t kAlignment = 256;
constexpr int64_t kOverrun = 32 << 10;  // kernels may read 32 tiles past a matrix's end
constexpr int kPairRows = 2 * kGroupRows;

// Consecutive rows of one segment, and their place among the joined rows.
struct RowRun {
  size_t segment;
  int64_t first, count, joined;
};

// The runs within joined rows [first, end), which are multiples of 16. Gated runs have gaps between groups.
std::vector<RowRun> runs_of(const std::vector<int64_t>& heights, bool gated, int64_t first, int64_t end) {
  std::vector<RowRun> runs;
  int64_t start = 0;
  for (size_t segment = 0; segment < heights.size(); ++segment) {
    const int64_t from = gated ? first / 2 : std::max<int64_t>(first - start, 0);
    const int64_t to = std::min(gated ? end / 2 : end - start, heights[segment]);
    if (from < to)
      runs.push_back(
          {segment, from, to - from, gated ? first + int64_t(segment) * kGroupRows : start + from});
    start += heights[segment];
  }
  return runs;
}

int64_t joined_row(const RowRun& run, bool gated, int64_t i) {
  return run.joined + (gated ? i / kGroupRows * kPairRows + i % kGroupRows : i);
}

std::vector<int64_t> heights_of(const std::vector<Tensor>& segments) {
  std::vector<int64_t> heights(segments.size());
  std::transform(segments.begin(), segments.end(), heights.begin(),
                 [](const Tensor& it) { return it.rows(); });
  return heights;
}

void pack_groups(const Matrix& matrix, const std::vector<Tensor>& segments, int64_t first_row, int groups,
                 std::byte* target) {
  const Layout& layout = matrix.layout;
  const auto runs =
      runs_of(heights_of(segments), matrix.gated, first_row, first_row + int64_t(groups) * kGroupRows);
  int64_t rows = 0;
  for (const RowRun& run : runs) rows += run.count;
  if (rows < int64_t(groups) * kGroupRows || layout.width % layout.item_weights != 0)
    std::memset(target, 0, layout.bytes(groups));

  std::vector<std::byte> scratch;
  for (const RowRun& run : runs) {
    const Tensor& tensor = segments[run.segment];
    const std::byte* source = tensor.source->read(run.first, run.count, scratch);
    for (int64_t i = 0; i < run.count; ++i) {
      const int64_t row = joined_row(run, matrix.gated, i) - first_row;
      std::array<std::byte*, kPlanes> group{};
      for (int plane = 0; plane < kPlanes; ++plane)
        group[plane] =
            target + layout.plane_start(plane, groups) + row / kGroupRows * layout.group_bytes[plane];
      if (!pack_row(layout, tensor.format, source + i * tensor.row_bytes(), int(row % kGroupRows), group))
        fail(ErrorKind::kUnsupported, "{} has a weight too large for 16 bits: use dtype float32",
             tensor.name);
    }
  }
}

void add_parcels(const Matrix& matrix, const std::vector<Tensor>& segments, int64_t first_row,
                 std::vector<Parcel>& parcels) {
  const Layout& layout = matrix.layout;
  const int step =
      int(std::max<int64_t>((Weights::kParcelBytes - matrix.table_bytes()) / layout.bytes(2), 1) * 2);
  for (int first = 0; first < matrix.groups; first += step) {
    const int groups = std::min(step, matrix.groups - first);
    Parcel parcel{.write = [=](std::byte* target) {
      pack_groups(matrix, segments, first_row + int64_t(first) * kGroupRows, groups, target);
    }};
    for (int plane = 0; plane < kPlanes; ++plane) {
      const int64_t bytes = layout.group_bytes[plane];
      const Address target = matrix.address + layout.plane_start(plane, matrix.groups) + first * bytes;
      if (bytes != 0) parcel.pieces.push_back({layout.plane_start(plane, groups), groups * bytes, target});
    }
    parcels.push_back(std::move(parcel));
  }
  if (matrix.table_bytes() == 0) return;
  // With the last rows, as a stack has thousands of matrices.
  Parcel& last = parcels.back();
  last.write = [rows = last.write, start = last.bytes(), format = layout.format](std::byte* target) {
    rows(target);
    const std::vector<uint32_t> table = grid_table(format);
    std::ranges::copy(std::as_bytes(std::span(table)), target + start);
  };
  last.pieces.push_back({last.bytes(), matrix.table_bytes(), matrix.address + layout.bytes(matrix.groups)});
}

int64_t first_row_of(const Matrix& matrix) { return int64_t(matrix.first_column) * (matrix.gated ? 2 : 1); }

int64_t stride_of(const Matrix& expert) { return round_up(expert.bytes(), kAlignment); }

}  // namespace

int load_of(const Op& op, std::span<const int> loads) {
  if (loads.empty()) return kOnDevice;
  if (const auto* experts = std::get_if<Experts>(&op)) return loads[experts->up.matrix];
  const auto* linear = std::get_if<Linear>(&op);
  return linear ? loads[linear->segments[0].matrix] : kOnDevice;
}

Weights::Weights(const Program& program, Precision precision, int64_t largest_block,
                 const std::function<Address(int64_t, Place)>& allocate, std::span<const int> loads)
    : largest_block_(largest_block - kOverrun), loads_(loads.begin(), loads.end()) {
  for (const Tensor& tensor : program.weights) {
    const bool narrowed = precision == Precision::kAuto && tensor.format == Format::kF32;
    shapes_.push_back({narrowed ? Format::kF16 : tensor.format, tensor.rows(), tensor.columns()});
  }
  for (const Plan& plan : program.plans)
    for (const Op& op : plan.ops)
      if (load_of(op, loads) != kNeverStreamed) claim(program, op);

  for (size_t first = 0, end = 0; first < claims_.size(); first = end) {
    int64_t bytes = 0;
    do bytes += round_up(claims_[end++].bytes, kAlignment);
    while (end < claims_.size() && claims_[end].memory == claims_[first].memory &&
           bytes + round_up(claims_[end].bytes, kAlignment) <= largest_block_);
    Address address = allocate(bytes + kOverrun, claims_[first].memory);
    for (size_t i = first; i < end; ++i) {
      claims_[i].place(address);
      address += round_up(claims_[i].bytes, kAlignment);
    }
  }
  claims_.clear();
  place_streamed(allocate);
}

bool Weights::claim_streamed(Matrix& matrix, const Join& join, int experts) {
  if (loads_.empty() || loads_[join.matrices[0]] == kOnDevice) return false;
  streamed_.push_back({loads_[join.matrices[0]], matrix, join.matrices, experts, stride_of(matrix)});
  unplaced_.push_back(&matrix);
  return true;
}

void Weights::place_streamed(const std::function<Address(int64_t, Place)>& allocate) {
  Berths berths(largest_block_);
  std::vector<Berths::Berth> taken;
  std::vector<Address> blocks;
  for (const Streamed& it : streamed_) taken.push_back(berths.take(it.load, it.experts * it.stride));
  for (const int64_t bytes : berths.blocks()) blocks.push_back(allocate(bytes + kOverrun, Place::kDevice));
  for (size_t i = 0; i < taken.size(); ++i)
    unplaced_[i]->address = streamed_[i].matrix.address = blocks[taken[i].block] + taken[i].offset;
  unplaced_.clear();
}

std::vector<Weights::Biases> Weights::joins(const Linear& op) const {
  std::vector<Biases> found;
  for (const auto& [matrix, bias] : op.segments) {
    if (found.empty() || shapes_[found.back().first.matrices[0]].format != shapes_[matrix].format)
      found.emplace_back();
    found.back().first.matrices.push_back(matrix);
    found.back().second.push_back(bias.value_or(-1));
  }
  found[0].first.gated = op.gated && found.size() == 1;
  return found;
}

std::vector<Product> Weights::products(const Linear& op) const {
  std::vector<Product> found;
  int start = 0;
  for (const Biases& join : joins(op)) {
    const auto bias = biases_.find(join);
    for (const Matrix& matrix : matrices_.at(join.first)) {
      found.push_back({matrix, bias == biases_.end() ? 0 : bias->second + 4 * first_row_of(matrix)});
      found.back().matrix.first_column += start;
    }
    if (!op.gated) start = found.back().matrix.first_column + found.back().matrix.columns;
  }
  return found;
}

Linear Weights::hidden_linear(const Experts& op) {
  const Linear::Segment up{op.up.matrix, op.up.bias};
  if (!op.gate) return {.segments = {up}};
  return {.segments = {{op.gate->matrix, op.gate->bias}, up}, .gated = true};
}

Linear Weights::down_linear(const Experts& op) { return {.segments = {{op.down.matrix, op.down.bias}}}; }

std::vector<Stack> Weights::stacks(const Linear& op, int experts) const {
  std::vector<Stack> found;
  for (const Product& product : products(op)) found.push_back({product, experts, stride_of(product.matrix)});
  return found;
}

void Weights::claim(const Program& program, const Op& op) {
  if (const auto* experts = std::get_if<Experts>(&op)) {
    claim_linear(program, hidden_linear(*experts), experts->count);
    claim_linear(program, down_linear(*experts), experts->count);
    return;
  }
  if (const auto* linear = std::get_if<Linear>(&op)) claim_linear(program, *linear);
  visit_operands(op, [&](Operand kind, Weight weight) {
    if (kind == Operand::kVector && !vectors_.contains(weight))
      claim_floats(program.weights[weight].to_floats(), vectors_[weight]);
    if (kind != Operand::kTable) return;
    const size_t first = claims_.size();
    claim_linear(program, {.segments = {{weight}}});
    if (const auto* embed = std::get_if<Embed>(&op); embed && embed->on_host && embed->tokens == weight)
      for (Claim& claim : std::span(claims_).subspan(first)) claim.memory = Place::kHost;
  });
}

void Weights::claim_linear(const Program& program, const Linear& op, int experts) {
  for (const Biases& key : joins(op)) {
    const auto& [join, biases] = key;
    if (!matrices_.contains(join))
      experts ? claim_stack(program, join, experts) : claim_matrix(program, join);
    if (biases_.contains(key) || *std::max_element(biases.begin(), biases.end()) < 0) continue;

    const Matrix& last = matrices_.at(join).back();
    const int64_t count = std::max(experts, 1), rows = first_row_of(last) + int64_t(last.groups) * kGroupRows;
    std::vector<float> joined(count * rows);
    std::vector<int64_t> heights;
    for (const Weight matrix : join.matrices) heights.push_back(shapes_[matrix].rows / count);
    for (const RowRun& run : runs_of(heights, join.gated, 0, rows)) {
      if (biases[run.segment] < 0) continue;
      const std::vector<float> values = program.weights[biases[run.segment]].to_floats();
      for (int64_t expert = 0; expert < count; ++expert)
        for (int64_t i = 0; i < run.count; ++i)
          joined[expert * rows + joined_row(run, join.gated, i)] = values[expert * run.count + i];
    }
    claim_floats(std::move(joined), biases_[key]);
  }
}

void Weights::claim_matrix(const Program& program, const Join& join) {
  std::vector<Tensor> segments;
  int columns = 0;
  for (const Weight weight : join.matrices) {
    segments.push_back(program.weights[weight]);
    columns = (join.gated ? 0 : columns) + int(shapes_[weight].rows);
  }
  const Layout layout(shapes_[join.matrices[0]].format, width(join.matrices[0]));
  const int pair_columns = join.gated ? kGroupRows : kPairRows;
  const int64_t room = largest_block_ - kAlignment - grid_of(layout.format).table_bytes();
  const int64_t step = std::max<int64_t>(room / layout.bytes(2), 1) * pair_columns;

  std::vector<Matrix>& parts = matrices_[join];
  for (int64_t first = 0; first < columns; first += step) {
    const int count = int(std::min(step, columns - first));
    parts.push_back({layout, join.gated, 2 * ceil_div(count, pair_columns), int(first), count});
  }
  for (Matrix& part : parts) {
    if (claim_streamed(part, join, 1)) continue;
    claims_.push_back({part.bytes(), [this, &part, segments](Address address) {
                         part.address = address;
                         add_parcels(part, segments, first_row_of(part), parcels_);
                       }});
  }
}

void Weights::claim_stack(const Program& program, const Join& join, int experts) {
  std::vector<Tensor> stacks;
  for (const Weight weight : join.matrices) stacks.push_back(program.weights[weight]);
  const Layout layout(shapes_[join.matrices[0]].format, width(join.matrices[0]));
  const int columns = int(stacks[0].rows() / experts);
  const int groups = 2 * ceil_div(columns, join.gated ? kGroupRows : kPairRows);
  Matrix& first = matrices_[join].emplace_back(Matrix{layout, join.gated, groups, 0, columns});
  const int64_t bytes = experts * stride_of(first);
  if (bytes > largest_block_)
    fail(ErrorKind::kUnsupported,
         "the experts of {} need {} MB in one piece, and this GPU gives at most {} MB: quantize the model",
         stacks[0].name, bytes >> 20, largest_block_ >> 20);
  if (claim_streamed(first, join, experts)) return;
  claims_.push_back({bytes, [this, &first, stacks, experts](Address address) {
                       first.address = address;
                       Matrix matrix = first;
                       for (int64_t expert = 0; expert < experts; ++expert) {
                         std::vector<Tensor> segments = stacks;
                         for (Tensor& it : segments)
                           it = slice_rows(it, expert * first.columns, first.columns);
                         matrix.address = address + expert * stride_of(first);
                         add_parcels(matrix, segments, 0, parcels_);
                       }
                     }});
}

void Weights::claim_floats(std::vector<float> values, Address& address) {
  values.resize(round_up(values.size(), 4));
  const auto bytes = int64_t(values.size() * sizeof(float));
  claims_.push_back({bytes, [this, &address, bytes, values = std::move(values)](Address placed) {
                       address = placed;
                       parcels_.push_back({{{0, bytes, placed}}, [=](std::byte* target) {
                                             std::memcpy(target, values.data(), bytes);
                                           }});
                     }});
}

}  // namespace plancha::gpu

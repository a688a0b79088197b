#include "backends/cpu/weights.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "base/arithmetic.h"
#include "base/parallel.h"
#include "checkpoint/views.h"

namespace plancha::cpu {
namespace {

/// Rows are read and packed in runs of about this size.
constexpr int64_t kRunBytes = 2 << 20;

int chunk_bytes(const Matrix& matrix, int strip, int depth) {
  const FormatInfo& format = info(matrix.format);
  if (format.float8_codes) return float8_codes_start(strip, depth) + strip * depth;
  if (format.quantised()) return QuantisedParts(format, strip, depth / kBlockWeights).end;
  return strip * (matrix.arithmetic == Arithmetic::kInt16 ? 4 + 2 * depth : depth * format.bits / 8);
}

Matrix lay_out(const Tensor& tensor, int count, Precision precision, int strip) {
  Matrix matrix{.format = tensor.format,
                .outputs = int(tensor.rows() / count),
                .inputs = int(tensor.columns()),
                .count = count};
  if (precision == Precision::kAuto)
    matrix.arithmetic = info(tensor.format).has_integer_levels() ? Arithmetic::kInt8 : Arithmetic::kInt16;
  const int depth = round_up(matrix.inputs, kBlockWeights);
  matrix.chunk_bytes = chunk_bytes(matrix, strip, kChunk);
  matrix.strip_bytes = int64_t(depth / kChunk) * matrix.chunk_bytes;
  if (depth % kChunk) matrix.strip_bytes += chunk_bytes(matrix, strip, depth % kChunk);
  return matrix;
}

/// One output's place in a chunk: an element of each array that has one for every output of the strip.
struct Lane {
  std::byte* chunk;
  int lane, strip;

  /// Fills `count` arrays, from byte `start` of the chunk on.
  template <class T>
  void put(int start, const void* elements, int count = 1) const {
    std::byte* to = chunk + start + lane * sizeof(T);
    const size_t stride = strip * sizeof(T);
    for (int i = 0; i < count; ++i)
      std::memcpy(to + i * stride, static_cast<const T*>(elements) + i, sizeof(T));
  }
};

/// kBits of each code, from bit `shift` on, as kBits words.
template <int kBits>
void gather_plane(const Block& block, int shift, uint32_t* plane) {
  uint32_t fours[kBlockWeights / 4];
  std::memcpy(fours, block.codes.data(), sizeof fours);
#pragma GCC unroll 8
  for (int i = 0; i < kBlockWeights / 4; ++i)
    plane[i * kBits / 8] |= (fours[i] >> shift & ((1U << kBits) - 1) * 0x01010101) << i * kBits % 8;
}

template <int kBits>
void pack_codes(std::span<const Block> blocks, int start, const Lane& to) {
  constexpr int kLow = low_plane_bits(kBits);
  for (const Block& block : blocks) {
    uint32_t planes[kBits] = {};
    gather_plane<kLow>(block, 0, planes);
    if constexpr (kBits > kLow) gather_plane<kBits - kLow>(block, kLow, planes + kLow);
    to.put<uint32_t>(start, planes, kBits);
    start += 4 * kBits * to.strip;
  }
}

void pack_quantised(Format stored, const std::byte* from, int count, const Lane& to) {
  const FormatInfo& format = info(stored);
  std::array<Block, kChunkBlocks> unpacked;
  const std::span<Block> blocks(unpacked.data(), count / kBlockWeights);
  unpack(stored, from, blocks);
  const QuantisedParts parts(format, to.strip, int(blocks.size()));
  for (int i = 0; i < (format.two_level ? 1 : int(blocks.size()) / format.scale_blocks); ++i) {
    const Block& block = blocks[size_t(i) * format.scale_blocks];
    const int start = i * format.scale_bytes() * to.strip;
    format.has_float_scale()    ? to.put<float>(start, &block.float_scale)
    : format.scale_bytes() == 1 ? to.put<uint8_t>(start, &block.scale)
                                : to.put<uint16_t>(start, &block.scale);
    if (format.offset) to.put<uint16_t>(parts.offsets + 2 * i * to.strip, &block.offset);
  }
  const int halves = format.group == 16 ? 2 : 1;
  for (int b = 0; format.two_level && b < kChunkBlocks; ++b) {
    Block& block = blocks[b];
    // Such a byte is stored twice, at one place.
    for (int half = 0; QuantisedParts::shares_sub_byte(format) && half < halves; ++half)
      block.sub_offset[half] = block.sub_offset[half] << 4 | block.sub_scale[half];
    to.put<int8_t>(parts.sub_scales + b * halves * to.strip, block.sub_scale.data(), halves);
    if (format.offset)
      to.put<uint8_t>(parts.sub_offsets + b * halves * to.strip, block.sub_offset.data(), halves);
  }
  constexpr std::array kByBits = {pack_codes<1>, pack_codes<2>, pack_codes<3>,
                                  pack_codes<4>, pack_codes<5>, pack_codes<6>};
  (format.bits == 8 ? pack_codes<8> : kByBits[format.bits - 1])(blocks, parts.codes, to);
}

void pack_grid(Format format, const std::byte* from, const Lane& to) {
  std::array<Record, kChunkBlocks> records;
  read_records(format, from, records, false);
  to.put<uint16_t>(0, &records[0].scale);
  const int bytes = grid_of(format).record_bytes(), words = bytes / 4;
  for (int start = 2 * to.strip; const Record& record : records) {
    const uint32_t last = record.words[words] >> (bytes & 2) * 8;
    to.put<uint32_t>(start, record.words.data(), words);
    to.put<uint16_t>(start + 4 * words * to.strip, &record.words[words], bytes % 4 / 2);
    to.put<uint8_t>(start + (bytes - 1) * to.strip, &last, bytes % 2);
    start += bytes * to.strip;
  }
}

void pack_float8(const std::byte* from, int count, const Lane& to, const Kernels& kernels) {
  std::array<Block, kChunkBlocks> blocks;
  unpack(Format::kFP8, from, std::span(blocks).first(count / kBlockWeights));
  for (int k = 0; k < count; k += kBlockWeights) {
    const Block& block = blocks[k / kBlockWeights];
    to.put<float>(4 * to.strip * (1 + k / kFloat8Run), &block.float_scale);
    to.put<uint8_t>(float8_codes_start(to.strip, count) + k * to.strip, block.codes.data(), kBlockWeights);
  }
  float floats[kChunk];
  dequantise(Format::kFP8, from, std::span(floats, count));
  Int16Inputs encoded;
  kernels.encode(Arithmetic::kInt16, floats, count, reinterpret_cast<std::byte*>(&encoded));
  to.put<float>(0, &encoded.scale);
}

void pack_floats(const Matrix& matrix, const std::byte* from, int count, const Lane& to,
                 const Kernels& kernels) {
  if (matrix.arithmetic == Arithmetic::kFloat)
    return matrix.format == Format::kF32 ? to.put<float>(0, from, count) : to.put<uint16_t>(0, from, count);
  float floats[kChunk];
  Int16Inputs encoded;
  kernels.widen(matrix.format, from, count, floats);
  kernels.encode(Arithmetic::kInt16, floats, count, reinterpret_cast<std::byte*>(&encoded));
  to.put<float>(0, &encoded.scale);
  to.put<uint32_t>(4 * to.strip, encoded.values, ceil_div(count, 2));
}

void pack_rows(const Tensor& tensor, int first, int count, const Matrix& matrix, const Kernels& kernels) {
  std::vector<std::byte> scratch;
  const std::byte* rows = tensor.source->read(first, count, scratch);
  const int64_t row_bytes = tensor.row_bytes(), stored_chunk = stored_bytes(tensor.format, kChunk);
  const FormatInfo& format = info(tensor.format);
  for (int strip = 0; strip < count; strip += kernels.strip) {
    for (int chunk = 0; chunk * kChunk < matrix.inputs; ++chunk) {
      Lane to{matrix.data + (first + strip) / kernels.strip * matrix.strip_bytes +
                  int64_t(chunk) * matrix.chunk_bytes,
              0, kernels.strip};
      const int depth = std::min(kChunk, matrix.inputs - chunk * kChunk);
      for (; to.lane < std::min(kernels.strip, count - strip); ++to.lane) {
        const std::byte* from = rows + (strip + to.lane) * row_bytes + chunk * stored_chunk;
        format.float8_codes   ? pack_float8(from, depth, to, kernels)
        : format.read_records ? pack_grid(tensor.format, from, to)
        : format.quantised()  ? pack_quantised(tensor.format, from, depth, to)
                              : pack_floats(matrix, from, depth, to, kernels);
      }
    }
  }
}

/// Most rows of a table are never read, so copying one that is much of its model would double the load's time
/// and memory. If its file is then written to, reading a row is an error.
bool stays_in_file(const Tensor& table, const Program& program) {
  int64_t all = 0;
  for (const Tensor& weight : program.weights) all += weight.bytes();
  return table.bytes() > std::max<int64_t>(all / 4, 128 << 20);
}

/// The weights by their use. Matrices are in the order that a step reads them.
struct Uses {
  std::vector<std::vector<Weight>> groups;  // of matrices whose strips are read in turn
  std::map<Weight, int> matrices;           // and how many each holds
  std::set<Weight> routers;
  std::vector<std::optional<Weight>> floats, tables;

  void add(const Op& op) {
    const auto* linear = std::get_if<Linear>(&op);
    const auto* route = std::get_if<Route>(&op);
    const auto* experts = std::get_if<Experts>(&op);
    bool joins = false;
    visit_operands(op, [&](Operand kind, Weight weight) {
      if (route && kind == Operand::kVector && weight == route->router) {
        routers.insert(weight);
        kind = Operand::kMatrix;
      }
      if (kind == Operand::kTable) tables.push_back(weight);
      if (kind == Operand::kBias || kind == Operand::kVector) floats.push_back(weight);
      if (kind != Operand::kMatrix && kind != Operand::kStack) return;
      if (!matrices.emplace(weight, experts ? experts->count : 1).second) return;
      if (!joins) groups.emplace_back();
      groups.back().push_back(weight);
      joins = (linear && linear->gated) || (experts && experts->gate && weight == experts->gate->matrix);
    });
  }
};

}  // namespace

Weights::Weights(const Program& program, Precision precision, const Kernels& kernels, bool keeps_floats)
    : kernels_(kernels), matrices_(program.weights.size()), floats_(program.weights.size()) {
  Uses uses;
  for (const Plan& plan : program.plans)
    for (const Op& op : plan.ops) uses.add(op);
  for (const std::optional<Weight> weight : uses.floats) {
    if (!weight) continue;
    floats_[*weight] = program.weights[*weight].to_floats();
    floats_[*weight].resize(floats_[*weight].size() + kSlackFloats);
  }

  struct Run {
    Weight weight;
    int first, count, expert = 0;
  };
  std::vector<Run> runs;
  std::vector<int64_t> offsets(program.weights.size());
  int64_t bytes = 0;
  for (const std::vector<Weight>& group : uses.groups) {
    int64_t strip_bytes = 0;
    for (const Weight weight : group) {
      const bool as_floats = uses.routers.contains(weight) ||
                             (keeps_floats && !info(program.weights[weight].format).quantised());
      const Matrix& matrix = matrices_[weight] =
          lay_out(program.weights[weight], uses.matrices[weight], as_floats ? Precision::kFloat32 : precision,
                  kernels.strip);
      offsets[weight] = bytes + strip_bytes;
      strip_bytes += matrix.strip_bytes;
      const int rows = int(ceil_div(kRunBytes, matrix.strip_bytes)) * kernels.strip;
      for (int expert = 0; expert < matrix.count; ++expert)
        for (int first = 0; first < matrix.outputs; first += rows)
          runs.push_back({weight, first, std::min(rows, matrix.outputs - first), expert});
    }
    const int64_t one = round_up(ceil_div(matrices_[group[0]].outputs, kernels.strip) * strip_bytes, 64);
    for (const Weight weight : group)
      matrices_[weight].strip_bytes = strip_bytes, matrices_[weight].expert_bytes = one;
    bytes += one * matrices_[group[0]].count;
  }
  for (const std::optional<Weight> weight : uses.tables) {
    if (!weight || uses.matrices.contains(*weight) || tables_.contains(*weight)) continue;
    const Tensor& table = program.weights[*weight];
    tables_[*weight] = {table};
    if (stays_in_file(table, program)) continue;
    tables_[*weight].offset = bytes;
    bytes += round_up(table.bytes(), 64);
    const int rows = int(ceil_div(kRunBytes, table.row_bytes()));
    for (int first = 0; first < table.rows(); first += rows)
      runs.push_back({*weight, first, std::min(rows, int(table.rows()) - first)});
  }
  memory_ = HostMemory(bytes, "the weights");
  for (const auto& [weight, count] : uses.matrices) matrices_[weight].data = memory_.data() + offsets[weight];
  parallel_for(std::ssize(runs), [&](int64_t i) {
    const auto [weight, first, count, expert] = runs[i];
    const Tensor& tensor = program.weights[weight];
    if (const Matrix& matrix = matrices_[weight]; matrix.data)
      return pack_rows(slice_rows(tensor, int64_t(expert) * matrix.outputs, matrix.outputs), first, count,
                       matrix.expert(expert), kernels);
    std::vector<std::byte> scratch;
    std::copy_n(tensor.source->read(first, count, scratch), count * tensor.row_bytes(),
                table_row(weight, first));
  });
}

void Weights::read_row(Weight table, int row, std::span<float> to) const {
  if (matrices_[table].data) return kernels_.unpack_row(matrices_[table], row, to.data());
  const auto& [tensor, offset] = tables_.at(table);
  std::vector<std::byte> scratch;
  dequantise(tensor.format, offset ? table_row(table, row) : tensor.source->read(row, 1, scratch), to);
}

std::byte* Weights::table_row(Weight table, int row) const {
  return memory_.data() + *tables_.at(table).offset + row * tables_.at(table).tensor.row_bytes();
}

}  // namespace plancha::cpu

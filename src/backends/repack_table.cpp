#include "backends/repack_table.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <random>
#include <unordered_map>

#include "backends/cpu/weights.h"

namespace plancha {
namespace {

constexpr int kTrials = 64;

/// A word of a layout in each trial, as its difference from the first.
struct Trials {
  Trials(const std::byte* word, int64_t stride) {
    std::memcpy(&first, word, sizeof first);
    for (int trial = 0; trial < kTrials; ++trial) {
      std::memcpy(&changes[trial], word + trial * stride, sizeof first);
      varying |= changes[trial] ^= first;
    }
  }

  /// One bit over all the trials, which tells it from any other.
  uint64_t history(int bit) const {
    uint64_t bits = 0;
    for (const uint32_t change : changes) bits = bits << 1 | (change >> bit & 1);
    return bits;
  }
  uint32_t bits_that_follow(const Trials& source, int rotation) const {
    uint32_t differing = 0;
    for (int trial = 0; trial < kTrials; ++trial)
      differing |= changes[trial] ^ std::rotl(source.changes[trial], rotation);
    return ~differing;
  }

  uint32_t first = 0, varying = 0;
  std::array<uint32_t, kTrials> changes{};
};

/// The CPU's chunk, and its bits by their history.
class ChunkBits {
 public:
  explicit ChunkBits(const cpu::Matrix& matrix) {
    for (int word = 0; word < matrix.strip_bytes / 4; ++word) {
      const Trials& it = words_.emplace_back(matrix.data + ptrdiff_t(4) * word, matrix.strip_bytes);
      for (int bit = 0; bit < 32; ++bit)
        if (it.varying >> bit & 1) bits_.emplace(it.history(bit), 32 * word + bit);
    }
  }

  /// A column of a table; empty if the word has a bit from nowhere, or needs too many terms.
  std::vector<uint32_t> explain(const Trials& word) const {
    std::vector<std::pair<uint32_t, uint32_t>> terms;
    uint32_t open = ~0U, constant = word.first;
    while (const uint32_t unknown = open & word.varying) {
      const int bit = std::countr_zero(unknown);
      uint32_t place = 0, mask = 0;
      // Bits of a scale may be copies of each other, or nearly. The true source explains most of the word.
      for (auto [it, end] = bits_.equal_range(word.history(bit)); it != end; ++it) {
        const int rotation = (bit - it->second) & 31;
        const uint32_t follow = open & word.bits_that_follow(words_[it->second / 32], rotation);
        if (std::popcount(follow & unknown) > std::popcount(mask & unknown))
          place = it->second / 32 * 32 + rotation, mask = follow;
      }
      if (mask == 0 || terms.size() == gpu::kRepackTerms) return {};
      terms.emplace_back(place, mask);
      constant ^= std::rotl(words_[place / 32].first, int(place % 32)) & mask;
      open &= ~mask;
    }
    // The kernel loads a word only when a term names another than the term before.
    std::ranges::sort(terms);
    terms.resize(gpu::kRepackTerms, {terms.empty() ? 0 : terms.back().first, 0});
    std::vector<uint32_t> column;
    for (const auto& [place, mask] : terms) column.insert(column.end(), {place, mask});
    column.push_back(constant);
    return column;
  }

 private:
  std::vector<Trials> words_;
  std::unordered_multimap<uint64_t, int> bits_;
};

}  // namespace

std::optional<gpu::RepackTable> learn_repack_table(Format format, int inputs, const cpu::Kernels& kernels) {
  const gpu::Layout layout(format, inputs);
  if (kernels.strip % gpu::kGroupRows != 0) return std::nullopt;
  const int rows = kTrials * kernels.strip, strip_groups = kernels.strip / gpu::kGroupRows;
  const int64_t row_bytes = stored_bytes(format, inputs);
  std::vector<std::byte> stored(rows * row_bytes);
  std::ranges::generate(stored, [random = std::mt19937()] mutable { return std::byte(random()); });

  const Program program{.weights = {make_tensor("", format, {rows, inputs}, stored)},
                        .plans = {{.ops = {Linear{.segments = {{0}}}}}}};
  const cpu::Weights on_cpu(program, Precision::kFloat32, kernels);
  const ChunkBits chunk(on_cpu.matrix(0));

  std::array<std::vector<std::byte>, gpu::kPlanes> on_gpu;
  for (int plane = 0; plane < gpu::kPlanes; ++plane) {
    if (layout.group_bytes[plane] % 4 != 0) return std::nullopt;
    on_gpu[plane].resize(rows / gpu::kGroupRows * layout.group_bytes[plane]);
  }
  for (int row = 0; row < rows; ++row) {
    std::array<std::byte*, gpu::kPlanes> group{};
    for (int plane = 0; plane < gpu::kPlanes; ++plane)
      group[plane] = on_gpu[plane].data() + row / gpu::kGroupRows * layout.group_bytes[plane];
    gpu::pack_row(layout, format, stored.data() + row * row_bytes, row % gpu::kGroupRows, group);
  }

  gpu::RepackTable table;
  for (int plane = 0; plane < gpu::kPlanes; ++plane) {
    const int64_t words = strip_groups * layout.group_bytes[plane] / 4;
    table.planes[plane].resize(gpu::RepackTable::kRows * words);
    for (int64_t word = 0; word < words; ++word) {
      const std::vector<uint32_t> column = chunk.explain({on_gpu[plane].data() + 4 * word, 4 * words});
      if (column.empty()) return std::nullopt;
      for (int row = 0; row < gpu::RepackTable::kRows; ++row)
        table.planes[plane][row * words + word] = column[row];
    }
  }
  return table;
}

}  // namespace plancha

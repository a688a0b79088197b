#include "backends/gpu/streamer.h"

#include <algorithm>
#include <cstring>

#include "backends/gpu/berths.h"
#include "base/arithmetic.h"
#include "base/parallel.h"

namespace plancha::gpu {
namespace {

constexpr int64_t kMostPinnedBytes = 1 << 30, kPinAlignment = 1 << 16;

/// The rows that one of the host's matrices gives to a matrix of the GPU.
struct Contribution {
  const Weights::Streamed* to;
  Weight weight;
  Host::Strips from;
  int first, groups;           // in groups of the host's rows
  int target;                  // the group that the first becomes
  int64_t start = 0, end = 0;  // in the host's memory

  int strip_groups() const { return from.strip_rows / kGroupRows; }
  int last_strip() const {
    return std::min((first + groups - 1) * kGroupRows, from.rows - 1) / from.strip_rows;
  }
  int first_strip() const { return std::min(first / strip_groups(), last_strip()); }
};

/// Bytes of the host's memory that are copied in one piece.
struct Cargo {
  int64_t start, end;
  Berths::Berth berth;
};

void add_contributions(const Weights::Streamed& streamed, const Host& host, std::vector<Contribution>& all) {
  const Matrix& matrix = streamed.matrix;
  const int first = matrix.first_column / kGroupRows;
  for (int segment = 0, start = 0; segment < std::ssize(streamed.segments); ++segment) {
    Contribution it{&streamed, streamed.segments[segment], host.strips(streamed.segments[segment])};
    if (matrix.gated) {
      it.first = first, it.groups = matrix.groups / 2, it.target = segment;
    } else {
      // The last segment fills the groups that pad the matrix.
      const bool is_last = segment + 1 == std::ssize(streamed.segments);
      const int from = std::max(start, first), end = start + it.from.rows / kGroupRows;
      it.first = from - start, it.target = from - first;
      it.groups = (is_last ? first + matrix.groups : std::min(end, first + matrix.groups)) - from;
      start = end;
    }
    if (it.groups <= 0) continue;
    const int64_t base = it.from.data - host.memory().data();
    it.start = base + it.first_strip() * it.from.strip_bytes;
    it.end = std::min(std::ssize(host.memory()), base + (streamed.experts - 1) * it.from.expert_bytes +
                                                     (it.last_strip() + 1) * it.from.strip_bytes);
    all.push_back(it);
  }
}

// Gate and up lie strip by strip in turn, and so travel together.
std::vector<Cargo> cargoes_of(std::vector<Contribution> contributions, int64_t most_bytes) {
  std::ranges::sort(contributions, {}, &Contribution::start);
  std::vector<Cargo> cargoes;
  for (const Contribution& it : contributions) {
    if (cargoes.empty() || it.start > cargoes.back().end || it.end - cargoes.back().start > most_bytes)
      cargoes.push_back({it.start, it.end});
    cargoes.back().end = std::max(cargoes.back().end, it.end);
  }
  return cargoes;
}

// One for each plane, for the whole chunks and for a shorter last one.
void add_repacks(const Contribution& it, Address source, const Host& host,
                 const std::function<Address(const std::vector<uint32_t>&)>& place_table,
                 std::vector<Repack>& all) {
  const Matrix& matrix = it.to->matrix;
  const int width = matrix.layout.width, depth = it.from.chunk_inputs;
  const int skipped = it.first - it.first_strip() * it.strip_groups();
  const auto add = [&](int first_chunk, int chunks, int inputs) {
    for (int plane = 0; chunks > 0 && inputs > 0 && plane < kPlanes; ++plane) {
      const int64_t group_bytes = matrix.layout.group_bytes[plane];
      const int64_t chunk_bytes = Layout(matrix.layout.format, depth).group_bytes[plane];
      if (group_bytes == 0) continue;
      all.push_back({.table = place_table(host.table(it.weight, inputs).planes[plane]),
                     .source = source + first_chunk * it.from.chunk_bytes,
                     .target = matrix.address + matrix.layout.plane_start(plane, matrix.groups) +
                               it.target * group_bytes + first_chunk * chunk_bytes,
                     .words = uint32_t(Layout(matrix.layout.format, inputs).group_bytes[plane] / 4),
                     .strip_groups = uint32_t(it.strip_groups()),
                     .experts = uint32_t(it.to->experts),
                     .strips = uint32_t(ceil_div(skipped + it.groups, it.strip_groups())),
                     .chunks = uint32_t(chunks),
                     .last_strip = uint32_t(it.last_strip() - it.first_strip()),
                     .skipped = uint32_t(skipped),
                     .groups = uint32_t(it.groups),
                     .source_expert = uint32_t(it.from.expert_bytes / 4),
                     .source_strip = uint32_t(it.from.strip_bytes / 4),
                     .source_chunk = uint32_t(it.from.chunk_bytes / 4),
                     .target_expert = uint32_t(it.to->stride / 4),
                     .target_group = uint32_t((matrix.gated ? 2 : 1) * group_bytes / 4)});
    }
  };
  add(0, width / depth, depth);
  add(width / depth, 1, width % depth);
  if (matrix.table_bytes() == 0 || it.target != 0) return;

  // The grid's points follow each expert's planes. They are words with no terms.
  const std::vector<uint32_t> points = grid_table(matrix.layout.format);
  std::vector<uint32_t> table((RepackTable::kRows - 1) * points.size());
  table.insert(table.end(), points.begin(), points.end());
  all.push_back({.table = place_table(table),
                 .source = source,
                 .target = matrix.address + matrix.layout.bytes(matrix.groups),
                 .words = uint32_t(points.size()),
                 .strip_groups = 1,
                 .experts = uint32_t(it.to->experts),
                 .strips = 1,
                 .chunks = 1,
                 .groups = 1,
                 .target_expert = uint32_t(it.to->stride / 4)});
}

}  // namespace

Streamer::Streamer(Memory& memory, const Weights& weights, const Host& host, const Repacker& repacker) {
  const std::span<std::byte> held = host.memory();
  const int64_t largest = memory.largest_allocation();
  const int64_t piece =
      std::max(std::min(largest, kMostPinnedBytes) / kPinAlignment, int64_t(1)) * kPinAlignment;
  pinned_.resize(ceil_div(std::ssize(held), piece));
  parallel_for(std::ssize(pinned_), [&](int64_t i) {
    pinned_[i] = memory.pin(held.subspan(i * piece, std::min(piece, std::ssize(held) - i * piece)));
  });

  std::map<int, std::vector<Contribution>> contributions;  // by load
  std::map<int, std::vector<Cargo>> cargoes;
  for (const Weights::Streamed& it : weights.streamed()) add_contributions(it, host, contributions[it.load]);
  Berths berths(largest);
  for (const auto& [load, all] : contributions)
    for (Cargo& cargo : cargoes[load] = cargoes_of(all, largest))
      cargo.berth = berths.take(load, cargo.end - cargo.start);
  for (const int64_t bytes : berths.blocks()) blocks_.push_back(memory.allocate(bytes, Place::kArrivals));

  std::map<std::vector<uint32_t>, Address> tables;
  std::vector<Parcel> parcels;
  const auto place_table = [&](const std::vector<uint32_t>& table) {
    auto& [kept, address] = *tables.try_emplace(table).first;
    if (address != 0) return address;
    const auto bytes = int64_t(table.size() * sizeof(uint32_t));
    address = blocks_.emplace_back(memory.allocate(bytes, Place::kDevice))->address();
    parcels.push_back({{{0, bytes, address}},
                       [words = kept.data(), bytes](std::byte* to) { std::memcpy(to, words, bytes); }});
    return address;
  };
  for (const auto& [load, all] : cargoes) {
    std::vector<Copy> copies;
    for (const Cargo& cargo : all) {
      for (int64_t at = cargo.start; at < cargo.end; at += copies.back().bytes)
        copies.push_back({pinned_[at / piece].get(), blocks_[cargo.berth.block].get(), at % piece,
                          cargo.berth.offset + at - cargo.start,
                          std::min(cargo.end - at, piece - at % piece)});
    }
    std::vector<Repack> repacks;
    for (const Contribution& it : contributions[load]) {
      const Cargo& cargo = *std::ranges::find_if(
          all, [&](const Cargo& each) { return each.start <= it.start && it.end <= each.end; });
      add_repacks(it, blocks_[cargo.berth.block]->address() + cargo.berth.offset + it.start - cargo.start,
                  host, place_table, repacks);
    }
    loads_[load] = {memory.copier(std::move(copies)), repacker(std::move(repacks))};
  }
  memory.upload(parcels, blocks_);
}

void Streamer::request(int load) {
  if (requested_ == load) return;
  if (arrival_.valid()) arrival_.get();
  requested_ = load;
  arrival_ = std::async(std::launch::async, std::cref(loads_.at(load).copy));
}

void Streamer::await(int load) {
  request(load);
  if (arrival_.valid()) arrival_.get();
}

}  // namespace plancha::gpu

#include "backends/gpu/step.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "base/arithmetic.h"
#include "base/parallel.h"

namespace plancha::gpu {
namespace {

constexpr int kLongestNarrowSpan = 8, kShortestChunkedSpan = 24;
constexpr int kChoiceCandidates = 1 + kMaxAlternatives;

int key_bound(int keys) { return int(std::bit_ceil(unsigned(std::max(keys, 256)))); }

// Hands out consecutive offsets, aligned for any load.
struct Cursor {
  int64_t end = 0;
  int64_t take(int64_t bytes) { return std::exchange(end, end + round_up(bytes, 16)); }
};

template <class Entry>
void put(std::byte* tables, int64_t offset, size_t index, const Entry& entry) {
  std::memcpy(tables + offset + index * sizeof entry, &entry, sizeof entry);
}

template <class Entry>
int64_t append(std::byte* tables, Cursor& cursor, const std::vector<Entry>& entries) {
  const int64_t offset = cursor.take(int64_t(entries.size() * sizeof(Entry)));
  std::copy(entries.begin(), entries.end(), reinterpret_cast<Entry*>(tables + offset));
  return offset;
}

// Calls visit(first index, tokens, whether wide) for each tile, the slowest first. None crosses a block's
// edge.
void for_tiles(const Span& span, const auto& visit) {
  const bool is_wide = span.length > kLongestNarrowSpan;
  const int step = is_wide ? kWideTileTokens : 1;
  int end = span.start + span.length;
  const auto back_to = [&](int start) {
    while (end > start) {
      const int first = start + (end - start - 1) / step * step;
      visit(first, end - first, is_wide);
      end = first;
    }
  };
  for (auto block = span.blocks.rbegin(); block != span.blocks.rend(); ++block)
    back_to(block->end), back_to(block->first);
  back_to(span.start);
}

// Without those that a window has left.
std::span<const int> held(const std::vector<int>& pages) {
  return {std::partition_point(pages.begin(), pages.end(), [](int page) { return page < 0; }), pages.end()};
}

const std::vector<int>& pages_of(const Span& span, size_t group) {
  static const std::vector<int> none;
  return group < span.pages.size() ? span.pages[group] : none;
}

// Returns where they start, counted in addresses.
int32_t append_addresses(std::span<const int> ids, std::span<const Address> pages, Cursor& cursor,
                         std::byte* tables) {
  const int64_t offset = cursor.take(int64_t(ids.size() * sizeof(Address)));
  for (size_t i = 0; i < ids.size(); ++i) put(tables, offset, i, pages[ids[i]]);
  return int32_t(offset / int64_t(sizeof(Address)));
}

void write_spans(const StepLayout& layout, size_t group, const Batch& batch, std::span<const Address> pages,
                 Cursor& cursor, std::byte* tables) {
  // Returns where the table would start if it were whole.
  const auto append_pages = [&](const std::vector<int>& all) {
    const std::span<const int> ids = held(all);
    return append_addresses(ids, pages, cursor, tables) - int32_t(all.size() - ids.size());
  };
  const auto [rows, narrow_tiles, wide_tiles] = layout.groups[group];
  int row = 0, narrow = 0, wide = 0;
  for (const Span& span : batch.spans) {
    const std::vector<int>& own = pages_of(span, group);
    TileEntry tile{.keys = span.start + span.length,
                   .pages = append_pages(own),
                   .source_keys = span.source_length,
                   .source_pages = append_pages(span.source_pages)};
    for_tiles(span, [&](int first, int tokens, bool is_wide) {
      tile.first_row = row + first - span.start;
      tile.tokens = tokens;
      tile.first_index = first;
      tile.block_end = span.block_end(first);
      put(tables, is_wide ? wide_tiles : narrow_tiles, is_wide ? wide++ : narrow++, tile);
    });
    for (int index = span.start; index < span.start + span.length; ++index, ++row) {
      const auto of_row = [&](const std::vector<int32_t>& all) { return all.empty() ? 0 : all[row]; };
      const Address page = own.empty() ? 0 : pages[own[index / kPageTokens]];
      put(tables, rows, row,
          RowEntry{page, batch.tokens[row], of_row(batch.positions), of_row(batch.token_types), index});
    }
  }
}

bool has_scans(const StepLayout& layout) { return layout.scans != layout.outputs; }

int chunks_of(const Span& span) {
  if (span.length < kShortestChunkedSpan) return 0;
  return ceil_div(span.accepted + span.length - span.guesses, kScanChunkTokens) + int(span.guesses != 0);
}

void write_scans(const StepLayout& layout, const Batch& batch, std::span<const Address> pages, Cursor& cursor,
                 std::byte* tables) {
  const auto append_state = [&](const std::vector<int>& state) {
    return state.empty() ? 0 : append_addresses(state, pages, cursor, tables);
  };
  int row = 0, chunk = 0;
  size_t front = 0, back = batch.spans.size();
  for (const Span& span : batch.spans) {
    const int chunks = chunks_of(span);
    put(tables, layout.scans, chunks != 0 ? front++ : --back,
        ScanEntry{row, span.length, span.accepted, span.guesses, append_state(span.read_state),
                  append_state(span.write_state), chunk, chunks});
    row += span.length, chunk += chunks;
  }
}

}  // namespace

int stride_of(const ValueShape& value) { return round_up(value.width, 4); }

StepShape shape_of(const Batch& batch) {
  StepShape shape{.plan = batch.plan,
                  .tokens = batch.rows(),
                  .outputs = int(batch.outputs.size()),
                  .page_copies = int(batch.page_copies.size()),
                  .samples = !batch.samplings.empty(),
                  .single_tokens = int(batch.spans.size()) == batch.rows(),
                  .wanted = batch.wanted};
  for (const Span& span : batch.spans) {
    for_tiles(span, [&](int, int, bool is_wide) { ++(is_wide ? shape.wide_tiles : shape.narrow_tiles); });
    shape.keys = std::max(shape.keys, key_bound(span.start + span.length));
    shape.source_keys = std::max(shape.source_keys, key_bound(span.source_length));
  }
  return shape;
}

void count_scans(const Batch& batch, StepShape& shape) {
  shape.scans = int(batch.spans.size());
  for (const Span& span : batch.spans)
    shape.long_scans += int(chunks_of(span) != 0), shape.scan_chunks += chunks_of(span);
}

StepLayout::StepLayout(const Program& program, const StepShape& shape) {
  const Plan& plan = program.plans[shape.plan];
  const auto value_bytes = [&](Value value) {
    return int64_t(4) * shape.rows(plan.values[value]) * stride_of(plan.values[value]);
  };
  Cursor tables{16}, results;
  groups.resize(cache_groups(program.cache_layers).size());
  for (Group& group : groups)
    group = {tables.take(shape.tokens * int64_t(sizeof(RowEntry))),
             tables.take(shape.narrow_tiles * int64_t(sizeof(TileEntry))),
             tables.take(shape.wide_tiles * int64_t(sizeof(TileEntry)))};
  for (const Op& op : plan.ops) {
    const auto* rope = std::get_if<RopeStore>(&op);
    if (!rope) continue;
    for (const std::optional<int> table : {rope->rotary, rope->query_rotary}) {
      if (!table) continue;
      rotations.resize(std::max<size_t>(rotations.size(), *table + 1));
      if (rotations[*table] == 0)
        rotations[*table] =
            tables.take(int64_t(4) * shape.tokens * program.cache_layers[rope->cache_layer].head_dim);
    }
  }
  scans = tables.take(shape.scans * int64_t(sizeof(ScanEntry)));
  outputs = tables.take(shape.outputs * int64_t(sizeof(Output)));
  samplings = tables.take(shape.outputs * int64_t(sizeof(SamplingEntry)));
  page_copies = tables.take(shape.page_copies * int64_t(2 * sizeof(Address)));
  for (const Value value : plan.inputs) inputs.push_back(tables.take(value_bytes(value)));
  fixed_bytes = tables.end;

  choices = results.take(shape.samples ? shape.outputs * int64_t(kChoiceCandidates * sizeof(Candidate)) : 0);
  for (const Value value : shape.wanted) wanted.push_back(results.take(value_bytes(value)));
  result_bytes = results.end;
}

int64_t table_bytes(const StepLayout& layout, const Batch& batch) {
  Cursor cursor{layout.fixed_bytes};
  for (const Span& span : batch.spans) {
    for (const std::vector<int>* state : {&span.read_state, &span.write_state})
      if (has_scans(layout)) cursor.take(int64_t(state->size() * sizeof(Address)));
    for (size_t group = 0; group < layout.groups.size(); ++group) {
      cursor.take(int64_t(held(pages_of(span, group)).size() * sizeof(Address)));
      cursor.take(int64_t(span.source_pages.size() * sizeof(Address)));
    }
  }
  for (const Sampling& sampling : batch.samplings) {
    cursor.take(int64_t(sampling.adjustments.size() * sizeof(Adjustment)));
    cursor.take(int64_t(sampling.allowed.size() * sizeof(uint32_t)));
  }
  return cursor.end;
}

void write_tables(const Plan& plan, const StepLayout& layout, const Batch& batch,
                  std::span<const Address> pages, uint32_t serial, std::byte* tables) {
  Cursor cursor{layout.fixed_bytes};
  for (size_t group = 0; group < layout.groups.size(); ++group)
    write_spans(layout, group, batch, pages, cursor, tables);
  if (has_scans(layout)) write_scans(layout, batch, pages, cursor, tables);
  for (size_t i = 0; i < std::min(layout.rotations.size(), batch.rotations.size()); ++i)
    if (layout.rotations[i] != 0)
      std::ranges::copy(batch.rotations[i], reinterpret_cast<float*>(tables + layout.rotations[i]));
  for (size_t i = 0; i < batch.outputs.size(); ++i) put(tables, layout.outputs, i, batch.outputs[i]);
  for (size_t i = 0; i < batch.page_copies.size(); ++i)
    put(tables, layout.page_copies, i,
        std::array{pages[batch.page_copies[i].from], pages[batch.page_copies[i].to]});
  for (size_t i = 0; i < batch.samplings.size(); ++i) {
    const Sampling& it = batch.samplings[i];
    const auto adjustments = int32_t(append(tables, cursor, it.adjustments) / 4);
    const auto allowed = int32_t(it.allowed.empty() ? 0 : append(tables, cursor, it.allowed) / 4);
    put(tables, layout.samplings, i,
        SamplingEntry{it.temperature, it.top_k, it.top_p, it.min_p, it.key, adjustments,
                      int32_t(it.adjustments.size()), allowed, it.alternatives});
  }
  for (size_t i = 0; i < plan.inputs.size(); ++i) {
    constexpr int64_t kThreadFloats = 1 << 20;  // one core would take as long over patches as the GPU does
    const ValueShape& value = plan.values[plan.inputs[i]];
    auto* target = reinterpret_cast<float*>(tables + layout.inputs[i]);
    const int64_t rows = std::ssize(batch.inputs[i]) / value.width,
                  parts = ceil_div(std::ssize(batch.inputs[i]), kThreadFloats);
    parallel_for(parts, [&](int64_t part) {
      for (int64_t row = rows * part / parts; row < rows * (part + 1) / parts; ++row)
        std::copy_n(&batch.inputs[i][row * value.width], value.width, target + row * stride_of(value));
    });
  }
  put(tables, 0, 0, std::array{uint32_t(cursor.end / 16), serial});
}

StepResult read_results(const Plan& plan, const StepLayout& layout, const Batch& batch,
                        const std::byte* results) {
  StepResult result;
  const auto* candidates = reinterpret_cast<const Candidate*>(results + layout.choices);
  for (const Sampling& sampling : batch.samplings) {
    Choice& choice = result.choices.emplace_back(Choice{candidates[0]});
    for (int i = 1; choice.chosen.token >= 0 && i <= sampling.alternatives && candidates[i].token >= 0; ++i)
      choice.alternatives.push_back(candidates[i]);
    candidates += kChoiceCandidates;
  }
  for (size_t i = 0; i < batch.wanted.size(); ++i) {
    const ValueShape& value = plan.values[batch.wanted[i]];
    const size_t rows = value.rows == Rows::kTokens ? batch.tokens.size() : batch.outputs.size();
    const auto* source = reinterpret_cast<const float*>(results + layout.wanted[i]);
    std::vector<float>& floats = result.values.emplace_back();
    floats.reserve(rows * value.width);
    for (size_t row = 0; row < rows; ++row, source += stride_of(value))
      floats.insert(floats.end(), source, source + value.width);
  }
  return result;
}

}  // namespace plancha::gpu

#include "backends/gpu/step.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

#include "backends/gpu/queue.h"
#include "base/arithmetic.h"
#include "plancha/error.h"

namespace plancha::gpu {
namespace {

constexpr int kPages = 50;

Batch random_batch(int seed) {
  std::mt19937 random(seed);
  Batch batch;
  for (auto spans = 1 + random() % 5; spans > 0; --spans) {
    Span span{int(random() % 300), 1 + int(random() % (random() % 2 ? 10 : 200))};
    span.pages.emplace_back(ceil_div(span.start + span.length, kPageTokens));
    for (int& page : span.pages[0]) page = int(random() % kPages);
    for (int i = 0; i < span.length; ++i) batch.tokens.push_back(int(random() % 1000));
    batch.spans.push_back(span);
    batch.outputs.push_back({batch.rows() - 1});
    batch.samplings.push_back({.adjustments = std::vector<Adjustment>(random() % 4, {int(spans)}),
                               .allowed = std::vector<uint32_t>(random() % 3, uint32_t(spans))});
  }
  return batch;
}

TEST(StepTables, FitTheirStatedSizeAndPlaceEveryRowInOneTile) {
  const Program program{.plans = {Plan{}}};
  std::vector<Address> pages(kPages);
  for (int i = 0; i < kPages; ++i) pages[i] = Address(i + 1) << 33;
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    const Batch batch = random_batch(seed);
    const StepShape shape = shape_of(batch);
    const StepLayout layout(program, shape);
    const int64_t bytes = table_bytes(layout, batch);
    std::vector<std::byte> tables(bytes + 64, std::byte{0xee});
    write_tables(program.plans[0], layout, batch, pages, 7, tables.data());
    const auto* words = reinterpret_cast<const uint32_t*>(tables.data());
    ASSERT_EQ(words[0] * 16, bytes);
    ASSERT_EQ(words[1], 7U);
    ASSERT_EQ(std::count(tables.begin() + bytes, tables.end(), std::byte{0xee}), 64);

    std::vector<std::pair<const Span*, int>> places;  // each row's span and cache index
    for (const Span& span : batch.spans)
      for (int i = 0; i < span.length; ++i) places.emplace_back(&span, span.start + i);
    const auto* rows = reinterpret_cast<const RowEntry*>(&tables[layout.groups[0].rows]);
    std::vector<int> visits(batch.rows());
    for (const auto& [offset, count] : {std::pair(layout.groups[0].narrow_tiles, shape.narrow_tiles),
                                        {layout.groups[0].wide_tiles, shape.wide_tiles}}) {
      for (const TileEntry& tile : std::span(reinterpret_cast<const TileEntry*>(&tables[offset]), count)) {
        for (int row = tile.first_row; row < tile.first_row + tile.tokens; ++row) {
          const auto [span, index] = places.at(row);
          const Address page = pages[span->pages[0][index / kPageTokens]];
          ASSERT_EQ(tile.first_index + row - tile.first_row, index);
          ASSERT_EQ(tile.keys, span->start + span->length);
          ASSERT_LE(tile.keys, shape.keys);
          ASSERT_EQ(reinterpret_cast<const Address*>(words)[tile.pages + index / kPageTokens], page);
          ASSERT_EQ(std::tuple(rows[row].page, rows[row].token, rows[row].index),
                    std::tuple(page, batch.tokens[row], index));
          ++visits[row];
        }
      }
    }
    ASSERT_EQ(std::ranges::count(visits, 1), batch.rows());

    const auto* entry = reinterpret_cast<const SamplingEntry*>(&tables[layout.samplings]);
    for (const Sampling& sampling : batch.samplings) {
      const auto& [adjustments, allowed] = std::tie(sampling.adjustments, sampling.allowed);
      ASSERT_EQ(entry->adjustment_count, std::ssize(adjustments));
      ASSERT_TRUE(adjustments.empty() || int(words[entry->adjustments]) == adjustments[0].token);
      ASSERT_TRUE(allowed.empty() ? entry->allowed == 0 : words[entry->allowed] == allowed[0]);
      ++entry;
    }
  }
}

TEST(StepShapes, ALongGenerationHasFew) {
  std::set<StepShape> shapes;
  for (int start = 0; start < 40000; start += 7)
    shapes.insert(shape_of({.spans = {{start, 1}}, .tokens = {0}}));
  EXPECT_EQ(shapes.size(), 9U);
}

// Chooses its input token plus one, or nonsense from a fault on.
class Counter : public QueuedRunner {
 public:
  Counter() : QueuedRunner({.plans = {Plan()}}) {}

  uint32_t faulty_serial = 0;
  int copies = 0;
  bool lost = false;

 private:
  int64_t page_bytes() const override { return 0; }
  void grow_cache(int) override {}
  void forget_shapes() override {}
  void avoid(uint32_t) override { is_void_ = false; }
  StepResult collect(const Step& step) override { return {{{{chosen_[step.slot]}}}}; }

  void launch(const Step& step, const StepShape& shape) override {
    if (!is_void_) copies += shape.page_copies;
    is_void_ = is_void_ || step.serial == faulty_serial;
    const int token = step.batch.tokens[0];
    sampled_ = chosen_[step.slot] = is_void_ ? 1000 : (token < 0 ? sampled_ : token) + 1;
  }
  uint32_t await(const Step& step) override {
    if (lost) throw Error(ErrorKind::kOutOfMemory, "no memory");
    return step.serial == faulty_serial ? uint32_t(kFaultWait) : 0;
  }

  bool is_void_ = false;
  int sampled_ = 0;
  std::array<int, kStepsInFlight> chosen_{};
};

Batch one_token(int token) { return {.spans = {{0, 1}}, .tokens = {token}, .page_copies = {{0, 1}}}; }

TEST(StepQueue, AFaultInAnyStepChangesNoTokenAndRepeatsNoPageCopy) {
  constexpr int kSteps = 5;
  for (uint32_t faulty = 1; faulty <= kSteps; ++faulty) {
    Counter runner;
    runner.faulty_serial = faulty;
    runner.submit(one_token(0));
    for (int step = 1; step <= kSteps; ++step) {
      if (step < kSteps) runner.submit(one_token(sampled_token(0)));
      EXPECT_EQ(runner.wait().choices[0].chosen.token, step) << "fault in step " << faulty;
    }
    EXPECT_EQ(runner.copies, kSteps);
  }
}

TEST(StepQueue, TakesNoStepAfterAFailedWait) {
  Counter runner;
  runner.submit(one_token(0));
  runner.lost = true;
  EXPECT_THROW(runner.wait(), Error);
  runner.lost = false;
  EXPECT_THROW(runner.submit(one_token(0)), Error);
}

}  // namespace
}  // namespace plancha::gpu

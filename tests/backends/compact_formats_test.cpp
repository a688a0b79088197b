#include <ranges>

#include "backends/harness.h"
#include "backends/held.h"
#include "checkpoint/random_blocks.h"

namespace plancha::test {
namespace {

// The formats after the first kFormatCount, which some back ends widen.
class CompactFormats : public BackendTest {
 protected:
  static auto all() {
    return std::views::iota(kFormatCount, kCompactFormatCount) |
           std::views::transform([](int it) { return Format(it); });
  }
  // Past two of the CPU's chunks, and short of a whole one or of a GPU's tile where the format allows.
  static int awkward_width(Format format) { return 512 + info(format).file_block_weights; }
  Weight matrix(Format format, int rows) {
    sketch.program.weights.push_back(random_block_matrix(format, rows, awkward_width(format)));
    return Weight(sketch.program.weights.size()) - 1;
  }
};
PLANCHA_ON_EVERY_BACKEND(CompactFormats);

TEST_P(CompactFormats, Multiply) {
  for (const Format format : all()) {
    SCOPED_TRACE(info(format).name);
    sketch = {};
    const Value out =
        sketch.linear({.in = sketch.input(awkward_width(format)), .segments = {{matrix(format, 35)}}});
    load();
    for (const int rows : {1, 13})
      check(sketch.batch({{.length = rows}}, {out}), noise(format == Format::kFP8 ? Format::kF16 : format));
  }
}

TEST_P(CompactFormats, EmbedThroughATiedHead) {
  std::vector<Value> wanted;
  for (const Format format : all()) {
    const Weight table = matrix(format, 19);
    wanted.push_back(sketch.embed({.tokens = table}));
    // Only the CPU reads a head's rows differently.
    if (device().description().kind == DeviceKind::kCpu)
      sketch.linear({.in = wanted.back(), .segments = {{table}}});
  }
  load();
  Batch batch = sketch.batch({{.length = 3}}, wanted);
  batch.tokens = {18, 0, 9};
  check(batch, noise());
}

TEST(Held, IsWhatTheManualSays) {
  using enum Format;
  struct Bits {
    Format format;
    double compact, widened;
  };
  for (const auto [format, compact, widened] : {Bits{kIQ3_S, 4.375, 5.625},
                                                {kIQ3_XXS, 4.375, 6.5625},
                                                {kIQ2_S, 3.625, 16},
                                                {kIQ2_XS, 3.625, 16},
                                                {kIQ2_XXS, 3.375, 8.5},
                                                {kIQ1_S, 2.375, 5.5},
                                                {kIQ1_M, 3.625, 6.5625},
                                                {kQ2_0, 2.5, 4.5},
                                                {kQ1_0, 1.125, 4.5},
                                                {kTQ1_0, 2.125, 2.625},
                                                {kTQ2_0, 2.125, 2.625},
                                                {kMXFP4, 4.25, 5.5},
                                                {kFP4, 4.625, 16},
                                                {kINT4, 4.25, 5.5},
                                                {kFP8, 8.25, 16},
                                                {kF32, 16, 16}}) {
    const Tensor weight{"w", format, {8, 1024}};
    EXPECT_EQ(double(held(weight, kCompactFormatCount, Precision::kAuto).bytes) / 1024, compact)
        << info(format).name;
    EXPECT_EQ(double(held(weight, kFormatCount, Precision::kAuto).bytes) / 1024, widened)
        << info(format).name;
  }
}

}  // namespace
}  // namespace plancha::test

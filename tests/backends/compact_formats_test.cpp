#include <ranges>

#include "backends/harness.h"
#include "checkpoint/random_blocks.h"

namespace plancha::test {
namespace {

// The formats after the common ones.
class CompactFormats : public BackendTest {
 protected:
  static auto all() {
    return std::views::iota(kCommonFormatCount, kFormatCount) |
           std::views::transform([](int it) { return Format(it); });
  }
  // Past two of the CPU's chunks, and short of a whole one or of a GPU's tile where the format allows.
  static int awkward_width(Format format) { return 512 + info(format).file_block_weights; }
  static double noise_of(Format format) { return noise(format == Format::kFP8 ? Format::kF16 : format); }
  Weight matrix(Format format, int rows, int columns = 0) {
    sketch.program.weights.push_back(
        random_block_matrix(format, rows, columns ? columns : awkward_width(format)));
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
    for (const int rows : {1, 13}) check(sketch.batch({{.length = rows}}, {out}), noise_of(format));
  }
}

TEST_P(CompactFormats, MultiplyBesideOthers) {
  using enum Format;
  for (const auto formats : {std::array{kIQ3_XXS, kFP8, kIQ1_M}, {kQ4_K, kIQ2_S, kMXFP4}}) {
    sketch = {};
    Linear op{.in = sketch.norm(sketch.input(512))};
    for (const Format format : formats) op.segments.push_back({matrix(format, 40, 512)});
    const Value out = sketch.linear(op);
    load();
    for (const int rows : {1, 50}) check(sketch.batch({{.length = rows}}, {out}), noise(kQ4_K));
  }
}

TEST_P(CompactFormats, MultiplyLargeMatrices) {
  if (device().description().kind != DeviceKind::kDiscreteGpu || GetParam().precision != Precision::kAuto)
    GTEST_SKIP() << "only GPUs have kernels for these, and not in float32";
  for (const Format format : all()) {
    SCOPED_TRACE(info(format).name);
    sketch = {};
    const int width = 1024 + info(format).file_block_weights;
    const Value out = sketch.linear({.in = sketch.input(width), .segments = {{matrix(format, 8000, width)}}});
    load();
    for (const int rows : {1, std::array{20, 37, 70}[int(format) % 3]})
      check(sketch.batch({{.length = rows}}, {out}), noise_of(format));
  }
}

TEST_P(CompactFormats, MultiplyAsExperts) {
  for (const Format format : all()) {
    SCOPED_TRACE(info(format).name);
    sketch = {};
    const Value route = sketch.input(RouteRow{2}.width());
    const Value out = sketch.experts({.in = sketch.input(256),
                                      .route = route,
                                      .count = 3,
                                      .chosen = 2,
                                      .up = {matrix(format, 3 * 256, 256)},
                                      .down = {matrix(format, 3 * 32, 256)}});
    load();
    for (const int rows : {1, int(format) % 2 == 0 ? 41 : 77}) {
      Batch batch = sketch.batch({{.length = rows}}, {out});
      for (int row = 0; row < rows; ++row)
        for (int slot = 0; slot < 2; ++slot)
          batch.inputs[0][row * RouteRow{2}.width() + slot] = float((row + slot + 1) % 3);
      check(batch, 2 * noise_of(format));
    }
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

}  // namespace
}  // namespace plancha::test

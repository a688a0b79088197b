#include <ranges>

#include "backends/harness.h"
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

}  // namespace
}  // namespace plancha::test

#include <gtest/gtest.h>

#include "checkpoint/random_blocks.h"
#include "checkpoint/views.h"

namespace plancha {
namespace {

TEST(Widening, StandsInWhereGgufOrTheKernelsLackAFormat) {
  for (const FormatInfo& format : formats()) {
    const bool is_lacking = int(format.format) >= kFormatCount || format.gguf_type == kNotInGguf;
    ASSERT_EQ(format.widened.has_value(), is_lacking && !is_integer(format.format)) << format.name;
    if (!format.widened) continue;
    const Tensor narrow = test::random_block_matrix(format.format, 8, 512);
    const std::vector<float> weights = narrow.to_floats(),
                             wide = convert(narrow, *format.widened).to_floats();
    // Only float32 scales are rounded.
    const bool rounds = format.format == Format::kFP4 || format.format == Format::kFP8;
    for (size_t i = 0; i < weights.size(); ++i)
      ASSERT_NEAR(wide[i], weights[i], rounds ? std::max(std::abs(weights[i]) * 0x1p-11, 0x1p-25) : 0)
          << format.name;
  }
}

}  // namespace
}  // namespace plancha

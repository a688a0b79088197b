#include <gmock/gmock.h>

#include "checkpoint/random_blocks.h"
#include "checkpoint/views.h"
#include "support.h"

namespace plancha {
namespace {

// These are what CUDA's kernels get.
TEST(Widening, LosesNothingOrOnlyFloat16sRounding) {
  for (const FormatInfo& format : formats()) {
    ASSERT_EQ(format.widened.has_value(), int(format.format) >= kFormatCount && !is_integer(format.format));
    if (!format.widened) continue;
    const Tensor narrow = test::random_block_matrix(format.format, 8, 512);
    const std::vector<float> weights = narrow.to_floats();
    const Format exact = taken_as(format.format, kFormatCount, false),
                 near = taken_as(format.format, kFormatCount, true);
    EXPECT_LT(std::max(int(exact), int(near)), kFormatCount);
    EXPECT_EQ(convert(narrow, exact).to_floats(), weights) << format.name;
    const std::vector<float> rounded = convert(narrow, near).to_floats();
    // A subnormal scale is off by 2^-25, and multiplies up to 31 * 31.
    for (size_t i = 0; i < weights.size(); ++i)
      ASSERT_NEAR(rounded[i], weights[i], std::max(std::abs(weights[i]) * 0x1p-11, 0x1p-15)) << format.name;
  }
}

TEST(Widening, RefusesAScaleThatFloat16WouldChange) {
  for (const int exponent : {90, 160}) {
    std::vector<std::byte> block(17, std::byte(1));
    block[0] = std::byte(exponent);
    EXPECT_THAT([&] { convert(make_tensor("w", Format::kMXFP4, {1, 32}, block), Format::kQ5_0).to_floats(); },
                fails_with("tensor w has a scale beyond"));
  }
}

}  // namespace
}  // namespace plancha

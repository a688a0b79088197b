#include "backends/held.h"

#include <gtest/gtest.h>

namespace plancha::test {
namespace {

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

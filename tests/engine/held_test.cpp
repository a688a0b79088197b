#include "backends/held.h"

#include <gtest/gtest.h>

namespace plancha::test {
namespace {

TEST(Held, IsWhatTheManualSays) {
  using enum Format;
  for (const auto& [format, bits] : {std::pair(kIQ3_S, 3.5625),
                                     {kIQ3_XXS, 3.0625},
                                     {kIQ2_S, 2.5625},
                                     {kIQ2_XS, 2.3125},
                                     {kIQ2_XXS, 2.0625},
                                     {kIQ1_S, 1.5625},
                                     {kIQ1_M, 1.8125},
                                     {kQ2_0, 2.25},
                                     {kQ1_0, 1.125},
                                     {kTQ1_0, 1.8125},
                                     {kTQ2_0, 2.125},
                                     {kMXFP4, 4.25},
                                     {kFP4, 4.625},
                                     {kINT4, 4.25},
                                     {kFP8, 8.25},
                                     {kF32, 16}})
    EXPECT_EQ(double(held({"w", format, {8, 1024}}, Precision::kAuto).bytes) / 1024, bits)
        << info(format).name;
}

}  // namespace
}  // namespace plancha::test

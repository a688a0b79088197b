#include <cmath>

#include "checkpoint/recipe.h"
#include "checkpoint/support.h"
#include "checkpoint/views.h"
#include "models/gguf_names.h"

namespace plancha {
namespace {

using enum Format;
using testing::ElementsAre;

double relative_error(const Tensor& ours, const Tensor& exact) {
  const std::vector<float> a = ours.to_floats(), b = exact.to_floats();
  double error = 0, size = 0;
  for (size_t i = 0; i < b.size(); ++i) error += std::pow(a[i] - b[i], 2), size += std::pow(b[i], 2);
  return std::sqrt(error / size);
}

// Rounding to a step s leaves an error of s / sqrt(12); the peak of 32 normal weights is near 2.4 deviations.
TEST(Quantise, DoesNoWorseThanPlainRounding) {
  const Tensor weights = random_tensor("w", {16, 512});
  for (const Format format : {kQ8_0, kQ4_0, kQ5_0, kQ4_K, kQ6_K}) {
    const double step = 2 * 2.4 / (1 << info(format).bits);
    EXPECT_LT(relative_error(convert(weights, format), weights), step / std::sqrt(12)) << info(format).name;
  }
}

TEST(Quantise, KeepsConstantAndOneSidedRows) {
  for (const Format format : {kQ8_0, kQ4_0, kQ5_0, kQ4_K, kQ6_K})
    for (const float value : {0.0F, 0.5F, -0.5F}) {
      const Tensor row = make_tensor("w", {1, 256}, std::vector(256, value));
      EXPECT_THAT(convert(row, format).to_floats(), testing::Each(testing::FloatNear(value, 2e-3F)))
          << info(format).name;
    }
}

TEST(Quantise, HoldsALargeWeightOrRefusesIt) {
  for (const Format format : {kF16, kBF16, kQ8_0, kQ4_0, kQ5_0, kQ4_K, kQ6_K})
    for (const float value : {6e4F, 1e5F, -1e6F, 1e7F, -1e8F, 1e9F, 1e20F, 3.4e38F}) {
      std::vector<float> values(256);
      values[40] = value;
      try {
        const float held = convert(make_tensor("w", {1, 256}, values), format).to_floats()[40];
        EXPECT_NEAR(held / value, 1, 0.05) << info(format).name << " " << value;
      } catch (const Error& error) {
        EXPECT_THAT(error.what(), testing::HasSubstr("tensor w has a weight of"));
        EXPECT_GT(std::abs(value), 65504) << info(format).name;
      }
    }
}

TEST(Quantise, KeepsWhatIsNotFiniteOnlyInFloats) {
  for (const float value : {-INFINITY, NAN}) {
    std::vector<float> values(32);
    values[3] = value;
    const Tensor row = make_tensor("w", {1, 32}, values);
    EXPECT_THAT(convert(row, kF16).to_floats()[3], testing::NanSensitiveFloatEq(value));
    EXPECT_THAT([&] { convert(row, kQ8_0).to_floats(); }, fails_with("Q8_0 cannot hold"));
  }
}

TEST(Views, TransposeAndSliceAnyFormat) {
  for (const Format format : {kF32, kBF16, kQ8_0}) {
    const Tensor matrix = convert(random_tensor("w", {5, 96}), format);
    const Tensor part = slice_rows(transpose(matrix), 37, 40);
    ASSERT_THAT(part.shape, ElementsAre(40, 5));
    const std::vector<float> whole = matrix.to_floats(), values = part.to_floats();
    for (size_t i = 0; i < values.size(); ++i) ASSERT_EQ(values[i], whole[i % 5 * 96 + 37 + i / 5]);
    EXPECT_EQ(transpose(transpose(matrix)).format, format);
  }
  EXPECT_THAT([] { slice_rows(random_tensor("w", {5, 2}), 3, 3); }, fails_with("tensor w"));
}

TEST(Views, RopeOrderMovesRowsWithinAHead) {
  using models::RopeOrder;
  const std::vector<float> halves = {0, 1, 2, 3, 4, 5, 10, 11, 12, 13, 14, 15};
  for (const std::vector<int64_t>& shape : {std::vector<int64_t>{12}, {12, 1}}) {
    const Tensor interleaved = reorder_for_rope(make_tensor("q", shape, halves), 6, RopeOrder::kInterleaved);
    EXPECT_THAT(interleaved.to_floats(), ElementsAre(0, 3, 1, 4, 2, 5, 10, 13, 11, 14, 12, 15));
    EXPECT_EQ(reorder_for_rope(interleaved, 6, RopeOrder::kHalves).to_floats(), halves);
  }
}

TEST(Recipe, MixesFormatsByRoleAndWidth) {
  const auto format = [](const char* recipe, int64_t width, WeightRole role) {
    return Recipe(recipe).apply(random_tensor("w", {1, width}), role).format;
  };
  EXPECT_EQ(format("Q4_K_M", 256, {}), kQ4_K);
  EXPECT_EQ(format("q4_k_m", 256, {WeightRole::kHead}), kQ6_K);
  EXPECT_EQ(format("q4_k_m", 256, {WeightRole::kDown, 3, 32}), kQ6_K);
  EXPECT_EQ(format("q4_k_m", 256, {WeightRole::kDown, 4, 32}), kQ4_K);
  EXPECT_EQ(format("q4_k_m", 896, {}), kQ5_0);
  EXPECT_EQ(format("q4_k_m", 896, {WeightRole::kValue, 31, 32}), kQ8_0);
  EXPECT_EQ(format("q4_0", 256, {WeightRole::kDown, 0, 32}), kQ4_0);
  EXPECT_EQ(format("q8_0", 256, {WeightRole::kHead}), kQ8_0);
  EXPECT_EQ(format("q8_0", 60, {}), kF32);
  EXPECT_THAT([] { Recipe("q3"); }, fails_with("'q3'"));
}

}  // namespace
}  // namespace plancha

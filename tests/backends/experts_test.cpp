#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/harness.h"

namespace plancha::test {
namespace {

class Routes : public BackendTest {
 protected:
  void check_rows(const std::vector<int>& counts, Value route) {
    load();
    for (const int rows : counts) check(sketch.batch({{.length = rows}}, {route}), 4 * kFloatNoise);
  }
};
PLANCHA_ON_EVERY_BACKEND(Routes);

TEST_P(Routes, SoftmaxOfNormedRows) {
  for (const auto& [experts, chosen] : {std::pair{7, 3}, {261, 10}}) {
    sketch = {};
    const Route op{.in = sketch.norm(sketch.input(132)),
                   .router = sketch.matrix(Format::kBF16, experts, 132),
                   .chosen = chosen,
                   .normalises = experts == 7,
                   .shared_gate = sketch.vector(132, 0.1F)};
    check_rows({1, 3, 70}, sketch.route(op));
  }
}

TEST_P(Routes, SigmoidWithBiasesAndScales) {
  const Route op{.in = sketch.input(77),
                 .router = sketch.matrix(Format::kF32, 37, 77),
                 .chosen = 5,
                 .scoring = Route::Scoring::kSigmoid,
                 .normalises = true,
                 .bias = sketch.vector(37),
                 .selection_bias = sketch.vector(37, 0.2F),
                 .expert_scales = sketch.vector(37, 0.3F, 1)};
  check_rows({1, 19}, sketch.route(op));
}

TEST_P(Routes, TiesGoToTheLowerNumber) {
  const Value out =
      sketch.route({.in = sketch.input(64), .router = sketch.matrix(Format::kF32, 70, 64), .chosen = 4});
  load();
  Batch batch = sketch.batch({{.length = 2}}, {out});
  std::ranges::fill(batch.inputs[0], 0.0F);
  check(batch, 4 * kFloatNoise);
}

TEST_P(Routes, RowsThatAreNotFiniteGetDifferentValidExperts) {
  const Value out =
      sketch.route({.in = sketch.input(64), .router = sketch.matrix(Format::kF32, 70, 64), .chosen = 4});
  load();
  Batch batch = sketch.batch({{.length = 2}}, {out});
  batch.inputs[0][3] = NAN, batch.inputs[0][64] = INFINITY;
  runner->submit(batch);
  const StepResult result = runner->wait();
  for (const int row : {0, 1}) {
    const std::span numbers = std::span(result.values[0]).subspan(size_t(row) * RouteRow{4}.width(), 4);
    for (const float number : numbers) {
      EXPECT_TRUE(number >= 0 && number < 70 && number == std::floor(number)) << number;
      EXPECT_EQ(std::ranges::count(numbers, number), 1);
    }
  }
}

TEST_P(Routes, RealSizes) {
  if (!large()) GTEST_SKIP() << "PLANCHA_TEST_LARGE is not set";
  for (const auto& [experts, chosen] : {std::pair{32, 4}, {kMaxExperts, kMaxChosenExperts}}) {
    sketch = {};
    const Route op{.in = sketch.norm(sketch.input(2880), experts != 32),
                   .router = sketch.matrix(Format::kF32, experts, 2880),
                   .chosen = chosen,
                   .bias = sketch.vector(experts)};
    check_rows({1, 32, experts == 32 ? 300 : 2}, sketch.route(op));
  }
}

class Mixtures : public BackendTest {
 protected:
  struct Shape {
    int count, chosen, width, hidden;
    Format gate, up, down;
    bool biased = false;
  };
  enum class Spread { kAny, kSame, kWithGaps };

  /// Its route is the plan's first input, so that rounding cannot change a choice.
  Experts mixture(const Shape& shape) {
    sketch = {};
    const auto stack = [&](Format format, int outputs, int inputs) {
      Experts::Stack made{sketch.matrix(format, shape.count * outputs, inputs)};
      if (shape.biased) made.bias = sketch.vector(shape.count * outputs);
      return made;
    };
    const Value route = sketch.input(RouteRow{shape.chosen}.width());
    return {.in = sketch.norm(sketch.input(shape.width)),
            .route = route,
            .count = shape.count,
            .chosen = shape.chosen,
            .gate = stack(shape.gate, shape.hidden, shape.width),
            .up = stack(shape.up, shape.hidden, shape.width),
            .down = stack(shape.down, shape.width, shape.hidden),
            .activation = Activation::kSilu};
  }

  void check_rows(const Experts& op, const std::vector<int>& counts, Format coarsest,
                  std::initializer_list<Spread> spreads = {Spread::kAny}) {
    const Value out = sketch.experts(op);
    load();
    std::mt19937 random(op.count);
    std::vector<int> order(op.count);
    std::iota(order.begin(), order.end(), 0);
    for (const int rows : counts) {
      for (const Spread spread : spreads) {
        SCOPED_TRACE(testing::Message() << rows << " rows, spread " << int(spread));
        Batch batch = sketch.batch({{.length = rows}}, {out});
        for (int row = 0; row < rows; ++row) {
          if (spread != Spread::kSame) std::ranges::shuffle(order, random);
          for (int slot = 0; slot < op.chosen; ++slot)
            batch.inputs[0][size_t(row) * RouteRow{op.chosen}.width() + slot] =
                spread == Spread::kWithGaps && (row + slot) % 3 == 1 ? -1 : float(order[slot]);
        }
        check(batch, 2 * noise(coarsest));  // two products, one after the other
      }
    }
  }
};
PLANCHA_ON_EVERY_BACKEND(Mixtures);

TEST_P(Mixtures, EveryRowCountAndSpread) {
  Experts op = mixture({7, 3, 256, 256, Format::kQ4_K, Format::kQ4_K, Format::kQ6_K});
  op.shared = sketch.input(256);
  op.residual = sketch.input(256);
  check_rows(op, {1, 2, 5, 37, 150}, Format::kQ4_K, {Spread::kAny, Spread::kSame, Spread::kWithGaps});
}

TEST_P(Mixtures, AwkwardShapes) {
  Experts op = mixture({11, 2, 76, 45, Format::kBF16, Format::kBF16, Format::kBF16});
  op.activation = Activation::kGeluTanh;
  check_rows(op, {1, 41}, Format::kBF16);
}

TEST_P(Mixtures, GateAndUpInDifferentFormats) {
  check_rows(mixture({5, 2, 256, 96, Format::kQ4_K, Format::kQ5_K, Format::kQ5_0}), {1, 41}, Format::kQ4_K);
}

TEST_P(Mixtures, LimitsAndBiases) {
  Experts op = mixture({6, 4, 96, 160, Format::kMXFP4, Format::kMXFP4, Format::kMXFP4, true});
  op.limit = 1.5F;
  op.residual = sketch.input(96);
  check_rows(op, {1, 41}, Format::kMXFP4);
}

TEST_P(Mixtures, LowRankWithNoGate) {
  Experts op = mixture({3, 1, 200, 12, Format::kF16, Format::kF16, Format::kF16});
  op.gate.reset();
  op.activation = Activation::kNone;
  op.down.matrix = sketch.matrix(Format::kF16, 3 * 139, 12);
  op.residual = sketch.input(139);
  check_rows(op, {1, 5, 70}, Format::kF16, {Spread::kWithGaps});
}

TEST_P(Mixtures, ManyExpertsWithFewRowsEach) {
  for (const Format gate : {Format::kQ4_0, Format::kQ8_0}) {
    Experts op = mixture({29, 3, 352, 96, gate, Format::kQ4_0, Format::kMXFP4, true});
    op.residual = sketch.input(352);
    check_rows(op, {35}, Format::kQ4_0, {Spread::kAny, Spread::kSame, Spread::kWithGaps});
  }
}

TEST_P(Mixtures, HiddenRowsPastTheRangeOfHalves) {
  Experts op = mixture({17, 2, 128, 64, Format::kF16, Format::kF16, Format::kF16});
  op.gate->matrix = sketch.matrix(Format::kF16, 17 * 64, 128, 40);
  op.up.matrix = sketch.matrix(Format::kF16, 17 * 64, 128, 40);
  check_rows(op, {1, 41, 150}, Format::kF16, {Spread::kWithGaps});
}

// A back end may make the choice inside the products, if nothing else reads it.
TEST_P(Mixtures, ChosenByTheirOwnRouter) {
  for (const auto& [count, chosen] : {std::pair{7, 3}, {300, 10}}) {
    Experts op = mixture({count, chosen, 64, 32, Format::kQ8_0, Format::kQ8_0, Format::kQ8_0});
    op.route = sketch.route({.in = op.in,
                             .router = sketch.matrix(Format::kF32, count, 64),
                             .chosen = chosen,
                             .normalises = count == 7,
                             .bias = sketch.vector(count),
                             .expert_scales = sketch.vector(count, 0.3F, 1),
                             .shared_gate = sketch.vector(64, 0.1F)});
    op.shared = sketch.linear(sketch.linear(op.in, Format::kQ8_0, 32), Format::kQ8_0, 64);
    op.residual = sketch.input(64);
    const Value out = sketch.experts(op);
    load();
    for (const int rows : {1, 3, 40, 260})
      check(sketch.batch({{.length = rows}}, {out}), 2 * noise(Format::kQ8_0));
  }
}

TEST_P(Mixtures, TheMostThatCanBeChosen) {
  check_rows(mixture({37, kMaxChosenExperts, 32, 400, Format::kF16, Format::kF16, Format::kF16}), {1, 35},
             Format::kF16);
}

TEST_P(Mixtures, EveryFormat) {
  for (int index = 0; index < kCommonFormatCount; ++index) {
    const auto format = Format(index);
    SCOPED_TRACE(info(format).name);
    check_rows(mixture({3, 2, 256, 256, format, format, format}), {1, 37}, format);
  }
}

TEST_P(Mixtures, RealSizes) {
  if (!large()) GTEST_SKIP() << "PLANCHA_TEST_LARGE is not set";
  Experts op = mixture({67, 8, 2048, 768, Format::kQ4_K, Format::kQ4_K, Format::kQ6_K});
  op.residual = sketch.input(2048);
  check_rows(op, {1, 32, 300}, Format::kQ4_K);
}

}  // namespace
}  // namespace plancha::test

#include <algorithm>
#include <cmath>

#include "backends/harness.h"

namespace plancha::test {
namespace {

using enum Format;

class Linears : public BackendTest {
 protected:
  void check_rows(const std::vector<int>& counts, const std::vector<Value>& wanted, double noise) {
    load();
    for (const int rows : counts) check(sketch.batch({{.length = rows}}, wanted), noise);
  }

  Linear::Segment biased(Format format, int outputs, int width) {
    return {sketch.matrix(format, outputs, width), sketch.vector(outputs)};
  }
};
PLANCHA_ON_EVERY_BACKEND(Linears);

TEST_P(Linears, EveryFormat) {
  for (int index = 0; index < kCommonFormatCount; ++index) {
    const auto format = Format(index);
    SCOPED_TRACE(info(format).name);
    sketch = {};
    const int width = info(format).two_level ? 768 : info(format).quantised() ? 352 : 328;
    check_rows({1, 37}, {sketch.linear(sketch.input(width), format, 67)}, noise(format));
  }
}

TEST_P(Linears, EveryRowCount) {
  for (const Format format : {kBF16, kQ4_K}) {
    SCOPED_TRACE(info(format).name);
    sketch = {};
    const Value out = sketch.linear({.in = sketch.norm(sketch.input(256)),
                                     .segments = {biased(format, 139, 256)},
                                     .residual = sketch.input(139)});
    check_rows({1, 2, 3, 7, 20, 37, 130, 300}, {out}, noise(format));
  }
}

TEST_P(Linears, EveryFormatInALargeMatrix) {
  if (device().description().kind != DeviceKind::kDiscreteGpu)
    GTEST_SKIP() << "only GPUs have kernels for these";
  constexpr int kWidth = 1280, kOutputs = 6560;
  for (int index = 0; index < kCommonFormatCount; ++index) {
    const auto format = Format(index);
    SCOPED_TRACE(info(format).name);
    sketch = {};
    const Linear op{.in = sketch.input(kWidth),
                    .segments = {biased(format, kOutputs, kWidth), biased(format, 32, kWidth)}};
    check_rows({std::array{121, 130, 70, 20, 37}[index % 5]}, {sketch.linear(op)}, noise(format));
  }
  sketch = {};
  const Value gated = sketch.linear({.in = sketch.input(128),
                                     .segments = {biased(kQ4_0, 32784, 128), biased(kQ4_0, 32784, 128)},
                                     .activation = Activation::kSilu,
                                     .gated = true});
  check_rows({21, 130}, {sketch.linear(gated, kF16, 8)}, 3 * noise(kQ4_0));
}

TEST_P(Linears, OddWidths) {
  check_rows({1, 21},
             {sketch.linear(sketch.input(1), kF32, 9), sketch.linear(sketch.input(13), kF16, 130),
              sketch.linear(sketch.input(515), kBF16, 5), sketch.linear(sketch.input(257), kF32, 33)},
             noise());
}

TEST_P(Linears, OneOutput) { check_rows({40}, {sketch.linear(sketch.input(96), kF32, 1)}, noise()); }

TEST_P(Linears, SegmentsOfMixedFormats) {
  const Value in = sketch.norm(sketch.input(512));
  const Value quantised = sketch.linear(
      {.in = in,
       .segments = {biased(kQ4_K, 70, 512), {sketch.matrix(kQ5_0, 19, 512)}, biased(kQ6_K, 35, 512)}});
  const Value with_floats = sketch.linear(
      {.in = in, .segments = {biased(kF16, 33, 512), biased(kQ8_0, 64, 512)}, .residual = sketch.input(97)});
  check_rows({1, 3, 37}, {quantised, with_floats}, noise(kQ4_K));
}

TEST_P(Linears, Activations) {
  const Value in = sketch.input(72), residual = sketch.input(45);
  // Sums spread over about -8 to 8, where the activations' tails differ.
  const Linear::Segment segment{sketch.matrix(kF16, 45, 72), sketch.vector(45, 3)};
  std::vector<Value> wanted;
  using enum Activation;
  for (const Activation activation : {kSilu, kGelu, kGeluTanh, kRelu, kTanh})
    wanted.push_back(sketch.linear({.in = in, .segments = {segment}, .activation = activation}));
  wanted.push_back(
      sketch.linear({.in = in, .segments = {segment}, .activation = kGelu, .residual = residual}));
  check_rows({1, 37}, wanted, noise());
}

TEST_P(Linears, ActivationsOfHugeSums) {
  const Value in = sketch.input(72);
  const Linear::Segment segment{sketch.matrix(kF16, 45, 72), sketch.vector(45, 3000)};
  std::vector<Value> wanted;
  using enum Activation;
  for (const Activation activation : {kSilu, kGelu, kGeluTanh, kTanh})
    wanted.push_back(sketch.linear({.in = in, .segments = {segment}, .activation = activation}));
  check_rows({1}, wanted, noise());
}

TEST_P(Linears, Gates) {
  for (const auto& [first, second] : {std::pair(kBF16, kBF16), {kQ4_K, kQ4_K}, {kQ4_0, kQ6_K}}) {
    SCOPED_TRACE(info(second).name);
    sketch = {};
    Linear op{.in = sketch.norm(sketch.input(256)),
              .segments = {{sketch.matrix(first, 107, 256)}, {sketch.matrix(second, 107, 256)}},
              .activation = Activation::kSilu,
              .gated = true};
    if (first != second) {
      op.segments[0].bias = sketch.vector(107);
      op.segments[1].bias = sketch.vector(107);
      op.activation = Activation::kGeluTanh;
      op.residual = sketch.input(107);
    }
    // Each factor's error is magnified by the other factor.
    check_rows({1, 3, 70}, {sketch.linear(op)}, 2 * noise(first));
  }
}

TEST_P(Linears, ActivatedForAnotherProduct) {
  for (const Activation activation : {Activation::kGelu, Activation::kGeluTanh, Activation::kRelu}) {
    sketch = {};
    const Format format = activation == Activation::kGeluTanh ? kQ8_0 : kF16;
    Linear op{.in = sketch.input(96), .segments = {biased(format, 200, 96)}, .activation = activation};
    if (activation == Activation::kRelu) op.segments[0].bias.reset();
    // The most rows give each core of a large GPU several tiles.
    check_rows({large() ? 60000 : 300}, {sketch.linear(sketch.linear(op), kF16, 8)}, 2 * noise(format));
  }
}

TEST_P(Linears, AfterNormsThatOthersAlsoRead) {
  const Value in = sketch.input(96), normed = sketch.norm(in, true, true);
  const Value as_residual =
      sketch.linear({.in = normed, .segments = {biased(kF32, 96, 96)}, .residual = normed});
  const Value only_read = sketch.linear(sketch.norm(in, true, true), kF32, 50);
  const Value wanted_too = sketch.norm(in), after = sketch.linear(wanted_too, kF32, 50);
  check_rows({1, 20}, {as_residual, only_read, wanted_too, after}, noise());
}

TEST_P(Linears, OutliersAndInputsBeyondFloat16) {
  for (const Format format : {kF32, kF16, kBF16, kQ8_0, kQ4_K}) {
    SCOPED_TRACE(info(format).name);
    sketch = {};
    const Value out = sketch.linear(sketch.input(512), format, 75);
    load();
    for (const int rows : {1, 37}) {
      Batch batch = sketch.batch({{.length = rows}}, {out});
      for (int row = 0; row < rows; ++row) {
        float* in = &batch.inputs[0][size_t(row) * 512];
        in[5] *= 60;
        in[300] *= 25;
        if (row % 5 == 0) in[77] = -3e5F;
        if (row % 5 == 1) std::for_each(in, in + 512, [](float& x) { x *= 1e5F; });
        if (row % 5 == 2) std::fill_n(in + 256, 256, 0);
      }
      check(batch, noise(format));
    }
  }
}

TEST_P(Linears, SumsOfEqualTermsDoNotOverflow) {
  const std::vector<float> ones(size_t(40) * 1024, 1);
  sketch.program.weights.push_back(make_tensor("ones", {40, 1024}, ones));
  // Bytes of 0x80 and 0x7f are the extreme Q8_0 codes; as scales they are tiny, so those are set to 1.
  std::vector<std::byte> extremes(stored_bytes(kQ8_0, int64_t(40) * 1024));
  for (size_t i = 0; i < extremes.size(); ++i)
    extremes[i] = std::byte(i % 34 == 0 ? 0 : i % 34 == 1 ? 0x3c : i < extremes.size() / 2 ? 0x80 : 0x7f);
  sketch.program.weights.push_back(make_tensor("extremes", kQ8_0, {40, 1024}, extremes));
  const Value in = sketch.input(1024);
  const std::vector<Value> wanted = {sketch.linear({.in = in, .segments = {{0}}}),
                                     sketch.linear({.in = in, .segments = {{1}}})};
  load();
  Batch batch = sketch.batch({{.length = 2}}, wanted);
  for (int i = 0; i < 2048; ++i) batch.inputs[0][i] = i < 1024 ? 1 : -1;
  check(batch, noise());
}

TEST_P(Linears, NotANumberStaysInItsRow) {
  for (const Format format : {kF16, kQ8_0}) {
    sketch = {};
    const Value out = sketch.linear(sketch.input(512), format, 75);
    load();
    Batch batch = sketch.batch({{.length = 3}}, {out});
    batch.inputs[0][512 + 70] = NAN;
    runner->submit(batch);
    const std::vector<float> sums = runner->wait().values.at(0);
    for (size_t i = 0; i < sums.size(); ++i) ASSERT_EQ(std::isfinite(sums[i]), i / 75 != 1) << i;
  }
}

TEST_P(Linears, RealWidths) {
  if (!large()) GTEST_SKIP() << "set PLANCHA_TEST_LARGE=1";
  for (const auto& [format, width, inner] : {std::tuple(kF16, 2048, 8192),
                                             {kBF16, 2048, 2048},
                                             {kQ8_0, 2048, 2048},
                                             {kQ4_0, 2048, 2048},
                                             {kQ4_K, 4096, 14336}}) {
    SCOPED_TRACE(info(format).name);
    sketch = {};
    const Value in = sketch.input(width);
    const Value up = sketch.linear(
        {.in = sketch.norm(in),
         .segments = {{sketch.matrix(format, inner, width)}, {sketch.matrix(format, inner, width)}},
         .activation = Activation::kSilu,
         .gated = true});
    const Weight down = sketch.matrix(format == kQ4_K ? kQ6_K : format, width, inner);
    const Value out = sketch.linear({.in = up, .segments = {{down}}, .residual = in});
    check_rows({1, 8, 32, 512}, {up, out}, 3 * noise(format));
  }
}

}  // namespace
}  // namespace plancha::test

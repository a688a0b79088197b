#include <gmock/gmock.h>

#include "backends/harness.h"
#include "backends/host_weights.h"
#include "backends/offloading_device.h"
#include "backends/reference.h"
#include "backends/repack_table.h"
#include "checkpoint/random_blocks.h"

// A GPU's steps with matrices in host memory: the CPU multiplies a few rows, and many have them streamed.
namespace plancha::test {
namespace {

TEST(RepackTables, EveryFormatIsTheSameBitsOnBothSides) {
  for (const FormatInfo& format : formats().first(kFormatCount))
    EXPECT_TRUE(
        learn_repack_table(format.format, format.quantised() ? 256 : 20, cpu::supported_kernels().back()))
        << format.name;
}

class Hosted : public BackendTest {
 protected:
  static constexpr int kLongStep = 70;

  void SetUp() override {
    if (!can_offload(device())) GTEST_SKIP() << "only a GPU leaves weights on the host";
  }

  /// The ops that were added since the last call.
  void end_layer() { sketch.plan().layers.resize(sketch.plan().ops.size(), layers_++); }

  void load_hosted(int pages = 0) {
    end_layer();
    std::vector<Movable> moved = movables(sketch.program);
    std::erase_if(moved, [](const Movable& it) { return it.kind == Movable::Kind::kTable; });
    const Precision precision = GetParam().precision;
    runner = static_cast<gpu::GpuDevice&>(device()).load_beside(
        sketch.program, precision, hold_on_host(sketch.program, precision, moved, true, 2));
    reference = load_reference(sketch.program);
    for (Runner* it : {runner.get(), reference.get()}) it->grow_cache(pages);
  }

  /// The times that the host did this in the step.
  int64_t check_counting(const Batch& batch, double noise, const std::string& work) {
    runner->profile(true);
    check(batch, noise);
    for (const OpTime& time : runner->profile(false))
      if (time.name == "host: " + work) return time.calls;
    return 0;
  }

  void check_format(Format format, int inputs) {
    SCOPED_TRACE(info(format).name);
    sketch = {};
    const auto segment = [&](int outputs) {
      if (int(format) < kCommonFormatCount) return Linear::Segment{sketch.matrix(format, outputs, inputs)};
      sketch.program.weights.push_back(random_block_matrix(format, outputs, inputs));
      return Linear::Segment{Weight(sketch.program.weights.size()) - 1};
    };
    const Value in = sketch.input(inputs);
    const Value joined = sketch.linear({.in = in, .segments = {segment(8), segment(40), segment(32)}});
    end_layer();
    const Value gated = sketch.linear(
        {.in = in, .segments = {segment(43), segment(43)}, .activation = Activation::kSilu, .gated = true});
    load_hosted();
    const Batch batch = sketch.batch({{.length = kLongStep}}, {joined, gated});
    EXPECT_EQ(check_counting(batch, 2 * noise(format), "repacking weights"), 2);
  }

 private:
  int layers_ = 0;
};
PLANCHA_ON_EVERY_BACKEND(Hosted);

TEST_P(Hosted, StreamedMatricesArriveWhole) {
  check_format(Format::kQ6_K, 512);
  check_format(Format::kF32, 301);
}

TEST_P(Hosted, EveryFormatIsStreamed) {
  if (device().description().kind == DeviceKind::kSoftwareGpu && !large())
    GTEST_SKIP() << "a software driver compiles for a minute: set PLANCHA_TEST_LARGE=1";
  for (const FormatInfo& format : formats().first(kFormatCount))
    check_format(format.format, 512 + std::max(format.file_block_weights, 32));
}

TEST_P(Hosted, ADecoderKeepsTwoStepsInFlight) {
  constexpr int kWidth = 64, kInner = 130, kVocabulary = 203;
  const auto segment = [&](int outputs, int inputs) {
    return Linear::Segment{sketch.matrix(Format::kF16, outputs, inputs), sketch.vector(outputs, 0.1F)};
  };
  Value x = sketch.embed({.tokens = sketch.matrix(Format::kF16, kVocabulary, kWidth, 1)}), inner = 0;
  for (int layer = 0; layer < 2; ++layer, end_layer()) {
    Value y =
        sketch.linear({.in = sketch.norm(x),
                       .segments = {segment(kWidth, kWidth), segment(32, kWidth), segment(32, kWidth)}});
    y = sketch.rope_store({.in = y, .heads = 4, .cache_layer = sketch.cache_layer({2, 16}), .rotary = 0});
    y = sketch.attention({.queries = y, .heads = 4, .cache_layer = layer, .mask = Mask::kCausal});
    x = sketch.linear({.in = y, .segments = {segment(kWidth, kWidth)}, .residual = x});
    inner = sketch.linear({.in = sketch.norm(x),
                           .segments = {segment(kInner, kWidth), segment(kInner, kWidth)},
                           .activation = Activation::kSilu,
                           .gated = true});
    x = sketch.linear({.in = inner, .segments = {segment(kWidth, kInner)}, .residual = x});
  }
  const Value logits = sketch.linear(sketch.norm(sketch.select(x)), Format::kF16, kVocabulary);
  sketch.plan().ops.emplace_back(Sample{logits});
  Pages pages(16);
  load_hosted(pages.count());

  Span span;
  std::vector<Batch> batches;
  for (const int length : {kLongStep, 1, 1, 1, 1, kLongStep, 1}) {
    Batch& batch = batches.emplace_back(sketch.batch({pages.advance(span, length)}, {logits}));
    for (int row = 0; row < length; ++row) batch.tokens[row] = (row * 31 + span.start) % kVocabulary;
    if (GetParam().precision != Precision::kFloat32) continue;  // where rounding cannot change a choice
    batch.samplings.resize(1);
    if (length == 1) batch.tokens[0] = sampled_token(0);
  }
  batches[5].wanted.push_back(inner);
  runner->submit(batches[0]);
  for (size_t i = 0; i < batches.size(); ++i) {
    if (i + 1 < batches.size()) runner->submit(batches[i + 1]);
    reference->submit(batches[i]);
    compare(batches[i], runner->wait(), reference->wait(), 4 * noise());
  }
  // Before each attention, after the last, and for the head.
  EXPECT_EQ(check_counting(sketch.batch({pages.advance(span, 1)}, {logits, inner}), 4 * noise(), "linear"),
            4);
}

TEST_P(Hosted, ExpertsRunOnEitherSide) {
  constexpr int kCount = 5, kChosen = 2, kWidth = 256, kHidden = 96;
  const Value in = sketch.input(kWidth);
  const auto stack = [&](Format format, int outputs, int inputs) {
    return Experts::Stack{sketch.matrix(format, kCount * outputs, inputs), sketch.vector(kCount * outputs)};
  };
  const Value route =
      sketch.route({.in = in, .router = sketch.matrix(Format::kF32, kCount, kWidth), .chosen = kChosen});
  Value out = in;
  for (const Format up : {Format::kQ4_K, Format::kQ8_0}) {
    out = sketch.experts({.in = in,
                          .route = route,
                          .count = kCount,
                          .chosen = kChosen,
                          .gate = stack(Format::kQ4_K, kHidden, kWidth),
                          .up = stack(up, kHidden, kWidth),
                          .down = stack(Format::kQ8_0, kWidth, kHidden),
                          .activation = Activation::kSilu,
                          .residual = out});
    end_layer();
  }
  load_hosted();
  const double tolerance = 3 * noise(Format::kQ4_K);
  EXPECT_EQ(check_counting(sketch.batch({{.length = 2}}, {out}), tolerance, "experts"), 1);
  EXPECT_EQ(check_counting(sketch.batch({{.length = kLongStep}}, {out}), tolerance, "repacking weights"), 2);
}

TEST_P(Hosted, StepsRunAgainAfterAnOverflow) {
  if (GetParam().precision == Precision::kFloat32) GTEST_SKIP() << "nothing is narrowed";
  const Value inner = sketch.linear({.in = sketch.input(128),
                                     .segments = {{sketch.matrix(Format::kF16, 128, 128, 4)}},
                                     .activation = Activation::kRelu});
  const Value huge = sketch.linear(inner, Format::kF16, 64);
  end_layer();
  const Value out = sketch.linear(sketch.norm(huge), Format::kF16, 64);
  load_hosted();
  std::vector batches = {sketch.batch({{.length = 150}}, {out}), sketch.batch({{.length = 1}}, {out})};
  for (float& number : batches[0].inputs[0]) number *= 1e4F;
  for (const Batch& batch : batches) runner->submit(batch), reference->submit(batch);
  for (const Batch& batch : batches) compare(batch, runner->wait(), reference->wait(), 4 * noise());
}

}  // namespace
}  // namespace plancha::test

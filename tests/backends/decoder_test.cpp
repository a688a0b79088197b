#include "backends/harness.h"

// Whole models, where buffers are reused and back ends fuse or overlap ops.
namespace plancha::test {
namespace {

constexpr const char* kSlowInSoftware = "a software driver compiles for minutes: set PLANCHA_TEST_LARGE=1";

class Decoders : public BackendTest {
 protected:
  static constexpr int kVocabulary = 203;

  /// Two layers as Llama has them. Returns the logits.
  Value write_decoder(Format format, int width, int inner, int heads, CacheLayer shape) {
    const int queries = heads * shape.head_dim, keys = shape.kv_heads * shape.head_dim;
    const auto segment = [&](int outputs, int inputs) {
      return Linear::Segment{sketch.matrix(format, outputs, inputs)};
    };
    const Weight table = sketch.matrix(format, kVocabulary, width, 1);
    Value x = sketch.embed({.tokens = table});
    for (int layer = 0; layer < 2; ++layer) {
      Value y =
          sketch.linear({.in = sketch.norm(x),
                         .segments = {segment(queries, width), segment(keys, width), segment(keys, width)}});
      y = sketch.rope_store({.in = y, .heads = heads, .cache_layer = sketch.cache_layer(shape), .rotary = 0});
      y = sketch.attention({.queries = y, .heads = heads, .cache_layer = layer, .mask = Mask::kCausal});
      x = sketch.linear({.in = y, .segments = {segment(width, queries)}, .residual = x});
      y = sketch.linear({.in = sketch.norm(x),
                         .segments = {segment(inner, width), segment(inner, width)},
                         .activation = Activation::kSilu,
                         .gated = true});
      x = sketch.linear({.in = y, .segments = {segment(width, inner)}, .residual = x});
    }
    const Value logits = sketch.linear(sketch.norm(sketch.select(x)), format, kVocabulary);
    sketch.plan().ops.emplace_back(Sample{logits});
    return logits;
  }

  void check_steps(Value logits, Format format, int prompt) {
    Pages pages(32);
    load(pages.count());
    std::vector<Span> sequences(3);
    for (const std::vector<int>& lengths : {std::vector{prompt}, {1}, {1}, {1, 20, 2}, {1, 1, 1}}) {
      std::vector<Span> spans;
      for (size_t i = 0; i < lengths.size(); ++i) spans.push_back(pages.advance(sequences[i], lengths[i]));
      Batch batch = sketch.batch(spans, {logits});
      for (int row = 0; row < batch.rows(); ++row)
        batch.tokens[row] = (row * 31 + spans[0].start) % kVocabulary;
      // The errors of a dozen ops in a row, some of them gates and softmaxes, add as a root sum of squares.
      check(batch, 4 * noise(format));
    }
  }
};
PLANCHA_ON_EVERY_BACKEND(Decoders);

TEST_P(Decoders, Floats) {
  check_steps(write_decoder(Format::kBF16, 72, 200, 6, {2, 24}), Format::kBF16, 45);
}

TEST_P(Decoders, Quantised) {
  check_steps(write_decoder(Format::kQ4_K, 256, 512, 4, {2, 64}), Format::kQ4_K, 37);
}

// Enough rows for a GPU's large products, whose f16 results the next op reads as they are.
TEST_P(Decoders, LongPrompt) {
  if (device().description().kind == DeviceKind::kSoftwareGpu && !large()) GTEST_SKIP() << kSlowInSoftware;
  check_steps(write_decoder(Format::kF16, 64, 136, 4, {2, 16}), Format::kF16, 150);
}

using Encoders = BackendTest;
PLANCHA_ON_EVERY_BACKEND(Encoders);

TEST_P(Encoders, ShareOneCacheLayerAndSurviveAnOverflow) {
  if (device().description().kind == DeviceKind::kSoftwareGpu && !large()) GTEST_SKIP() << kSlowInSoftware;
  constexpr int kWidth = 72, kInner = 200;
  const auto segment = [&](int outputs, int inputs) {
    return Linear::Segment{sketch.matrix(Format::kF16, outputs, inputs), sketch.vector(outputs)};
  };
  const int cache_layer = sketch.cache_layer({3, 24});
  Value x = sketch.input(kWidth);
  for (int layer = 0; layer < 2; ++layer) {
    Value y = sketch.linear(
        {.in = x, .segments = {segment(kWidth, kWidth), segment(kWidth, kWidth), segment(kWidth, kWidth)}});
    y = sketch.rope_store({.in = y, .heads = 3, .cache_layer = cache_layer});
    y = sketch.attention(
        {.queries = y, .heads = 3, .cache_layer = cache_layer, .mask = Mask::kBidirectional});
    x = sketch.norm(sketch.linear({.in = y, .segments = {segment(kWidth, kWidth)}, .residual = x}), true,
                    true);
    y = sketch.linear({.in = x, .segments = {segment(kInner, kWidth)}, .activation = Activation::kGelu});
    x = sketch.norm(sketch.linear({.in = y, .segments = {segment(kWidth, kInner)}, .residual = x}), true,
                    true);
  }
  // As in T5: a feed-forward layer whose input fits f16, and whose inner values may not.
  const Value inner = sketch.linear({.in = sketch.input(kWidth),
                                     .segments = {{sketch.matrix(Format::kF16, kInner, kWidth, 4)}},
                                     .activation = Activation::kRelu});
  const Value huge = sketch.linear(inner, Format::kF16, kWidth);
  load(16);
  for (const float size : {1.0F, 1e4F}) {
    Pages pages(16);
    std::vector<Span> texts;
    for (const int length : {33, 1, 150, 5}) pages.advance(texts.emplace_back(), length);
    Batch batch = sketch.batch(texts, {x, huge});
    for (float& number : batch.inputs[1]) number *= size;
    check(batch, 4 * noise());
  }
}

TEST_P(Decoders, RealWidths) {
  if (!large()) GTEST_SKIP() << "set PLANCHA_TEST_LARGE=1";
  for (const Format format : {Format::kF16, Format::kQ4_K}) {
    sketch = {};
    check_steps(write_decoder(format, 2048, 8192, 32, {8, 64}), format, 130);
  }
}

TEST_P(Decoders, ProfileCountsOnlyWhileItIsOn) {
  write_decoder(Format::kBF16, 72, 200, 6, {2, 24});
  load(1);
  const auto step = [&] {
    runner->submit(sketch.batch({{.length = 1, .pages = {{0}}}}, {}));
    runner->wait();
  };
  step();
  EXPECT_TRUE(runner->profile(true).empty());
  step();
  const std::vector<OpTime> times = runner->profile(false);
  EXPECT_FALSE(times.empty());
  for (const OpTime& time : times) EXPECT_GT(time.calls, 0) << time.name;
  step();
  EXPECT_TRUE(runner->profile(false).empty());
}

}  // namespace
}  // namespace plancha::test

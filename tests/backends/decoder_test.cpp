#include "backends/harness.h"

// Whole models, where buffers are reused and back ends fuse or overlap ops.
namespace plancha::test {
namespace {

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
      y = sketch.rope_store(
          {.in = y, .heads = heads, .cache_layer = sketch.cache_layer(shape), .rotate = true});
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
    runner->submit(sketch.batch({{.length = 1, .pages = {0}}}, {}));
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

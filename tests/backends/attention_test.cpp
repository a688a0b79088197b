#include <cmath>

#include "backends/harness.h"

// RopeStore and Attention, over several steps of one cache.
namespace plancha::test {
namespace {

class Attentions : public BackendTest {
 protected:
  /// Adds a layer to the sketch's last plan, and its queries and result to `wanted`.
  /// A layer that rotates has a table of its own.
  void add_layer(int heads, CacheLayer shape, Attention op = {.mask = Mask::kCausal},
                 RopeStore rope = {.rotary = 0}) {
    rope.in = sketch.input((heads + 2 * shape.kv_heads) * shape.head_dim);
    op.heads = rope.heads = heads;
    op.cache_layer = rope.cache_layer = sketch.cache_layer(shape);
    if (rope.rotary) rope.rotary = rope.cache_layer;
    op.queries = sketch.rope_store(rope);
    if (!folds) wanted.push_back(op.queries);
    wanted.push_back(sketch.attention(op));
  }

  void start_again() {
    sketch = {};
    pages = Pages(64);
    sequences.clear();
    wanted.clear();
  }

  /// Each step gives every sequence's new tokens; a sequence with none sits the step out.
  void check_steps(const std::vector<std::vector<int>>& steps) {
    sequences.resize(steps[0].size());
    for (const std::vector<int>& lengths : steps) {
      std::vector<Span> spans;
      for (size_t i = 0; i < lengths.size(); ++i)
        if (lengths[i])
          spans.push_back(pages.advance(sequences[i], lengths[i], cache_groups(sketch.program.cache_layers)));
      SCOPED_TRACE("the first span starts at " + std::to_string(spans[0].start));
      check(sketch.batch(spans, wanted), attention_noise());
    }
  }

  /// Loads with a cache of `count` pages that are full of NaN.
  void load_poisoned(int count) {
    load(count);
    pages = Pages(count);
    Span everything;
    Batch poison = sketch.batch({Pages(count).advance(everything, count * kPageTokens)}, {});
    for (std::vector<float>& input : poison.inputs) std::fill(input.begin(), input.end(), NAN);
    runner->submit(poison);
    runner->wait();
  }

  /// The softmax magnifies the scores' error by their size.
  double attention_noise() const {
    return 2 * noise(sketch.program.cache_layers[0].eight_bit ? Format::kQ8_0 : Format::kF16);
  }

  bool folds = false;  // the queries are not read back, so a single token's attention can do all
  Pages pages{64};
  std::vector<Span> sequences;
  std::vector<Value> wanted;
};
PLANCHA_ON_EVERY_BACKEND(Attentions);

TEST_P(Attentions, HeadShapes) {
  for (const auto& [group, kv_heads, head_dim] :
       {std::tuple(1, 3, 8), {7, 1, 24}, {3, 2, 64}, {1, 2, 80}, {4, 2, 128}, {2, 1, 256}}) {
    SCOPED_TRACE("head_dim " + std::to_string(head_dim));
    start_again();
    add_layer(group * kv_heads, {kv_heads, head_dim});
    load(pages.count());
    check_steps({{45}, {1}, {40}, {1}});
  }
}

TEST_P(Attentions, WideHeads) {
  if (device().description().kind == DeviceKind::kSoftwareGpu && !large())
    GTEST_SKIP() << "a software driver takes minutes to compile these: set PLANCHA_TEST_LARGE=1";
  for (const auto& [head_dim, eight_bit] : {std::pair(256, false), {512, false}, {320, true}}) {
    if (eight_bit && GetParam().precision == Precision::kFloat32) continue;
    SCOPED_TRACE("head_dim " + std::to_string(head_dim));
    start_again();
    folds = true;
    add_layer(
        4, {.kv_heads = 2, .head_dim = head_dim, .eight_bit = eight_bit}, {.mask = Mask::kCausal},
        {.rotary = 0, .key_norm = sketch.vector(head_dim, 0.3F, 1), .epsilon = 0.1F, .value_norm = true});
    load_poisoned(12);
    check_steps({{270}, {1}, {1}, {3}});
  }
}

TEST_P(Attentions, CapsSinksAndGates) {
  for (const int head_dim : {64, 6}) {
    start_again();
    folds = true;
    add_layer(6, {2, head_dim},
              {.mask = Mask::kCausal,
               .soft_cap = 2,
               .sinks = sketch.vector(6, 2),
               .gate = sketch.input(6 * head_dim)},
              {.rotary = 0, .query_rotary = 1});
    load(pages.count());
    check_steps({{2, 70}, {1, 1}, {0, 1000}, {0, 1}});
  }
}

TEST_P(Attentions, TwoSidedWindows) {
  add_layer(2, {2, 32}, {.mask = Mask::kBidirectional, .radius = 5});
  add_layer(2, {1, 64}, {.mask = Mask::kBidirectional, .radius = 70}, {});
  load(pages.count());
  check_steps({{200, 7, 1, 40}});
}

TEST_P(Attentions, RowsOfABlockSeeEachOther) {
  add_layer(2, {1, 32}, {.mask = Mask::kCausal, .sees_blocks = true});
  add_layer(2, {1, 32, 20}, {.mask = Mask::kCausal, .sees_blocks = true});
  add_layer(2, {1, 32});
  load(pages.count());
  check_steps({{10, 3}});
  sequences[0].blocks = {{15, 100}, {100, 103}, {130, 160}};
  sequences[1].blocks = {{4, 8}};
  check_steps({{150, 6}});
}

TEST_P(Attentions, GroupsHaveTheirOwnPages) {
  folds = true;
  for (const int window : {40, 0, 40}) add_layer(2, {1, 32, window});
  assign_cache_groups(sketch.program.cache_layers);
  load(pages.count());
  EXPECT_LT(runner->page_bytes(),
            2 * 2 * 32 * kPageTokens * (GetParam().precision == Precision::kAuto ? 2 : 4));
  check_steps({{100, 3}, {1, 1}, {70, 1}, {1, 1}});
}

TEST_P(Attentions, ALayerReadsAnEarlierOnesKeys) {
  folds = true;
  add_layer(4, {2, 32, 50});
  for (const std::optional<int> rotary : {std::optional(0), {}}) {
    const Value queries =
        sketch.rope_store({.in = sketch.input(4 * 32), .heads = 4, .rotary = rotary, .stores = false});
    wanted.push_back(sketch.attention({.queries = queries, .heads = 4, .mask = Mask::kCausal}));
  }
  load(pages.count());
  check_steps({{70, 1}, {1, 1}});
}

// Either right, or not a number, which the engine reports: never quietly clamped.
TEST_P(Attentions, KeysAndValuesPastTheRangeOf16Bits) {
  folds = true;
  add_layer(1, {1, 32}, {.mask = Mask::kCausal}, {});
  load(pages.count());
  Span span;
  Batch batch = sketch.batch({pages.advance(span, 12)}, wanted);
  for (size_t i = 0; i < batch.inputs[0].size(); ++i) batch.inputs[0][i] *= i % 96 < 32 ? 1e-6F : 1e6F;
  runner->submit(batch);
  reference->submit(batch);
  const StepResult result = runner->wait();
  if (GetParam().device == "cpu" || GetParam().precision == Precision::kFloat32)
    compare(batch, result, reference->wait(), attention_noise());
  else
    EXPECT_FALSE(std::isfinite(result.values[0].back()));
}

TEST_P(Attentions, RaggedSpansWithHeadNorms) {
  add_layer(6, {2, 64}, {.mask = Mask::kCausal},
            {.rotary = 0,
             .query_norm = sketch.vector(64, 0.3F, 1),
             .key_norm = sketch.vector(64, 0.3F, 1),
             .epsilon = 0.1F});
  load(pages.count());
  check_steps({{70, 1, 31, 0, 0}, {1, 1, 1, 100, 2}, {1, 62, 1, 1, 5}, {1, 1, 1, 1, 1}, {4, 0, 3, 0, 1}});
}

TEST_P(Attentions, LongContexts) {
  add_layer(2, {1, 32});
  load(pages.count());
  check_steps({{300, 5}, {1, 1}, {211, 0}, {1, 0}, {1, 1}, {530, 1}, {3, 1}, {1, 0}});
}

TEST_P(Attentions, TilesOverManyKeys) {
  if (device().description().kind != DeviceKind::kDiscreteGpu)
    GTEST_SKIP() << "only GPUs have kernels for these";
  for (const auto& [heads, shape] :
       {std::pair(3, CacheLayer{3, 72}), {4, {2, 128, 600}}, {3, {1, 256}}, {2, {1, 40}}}) {
    start_again();
    add_layer(heads, shape,
              {.mask = shape.head_dim == 72 ? Mask::kBidirectional : Mask::kCausal,
               .sinks = sketch.vector(heads, 2),
               .gate = sketch.input(heads * shape.head_dim)});
    load_poisoned(64);
    check_steps({{70, 700}, {130, 301}});
  }
}

TEST_P(Attentions, Windows) {
  // The layers differ, and pages go once the wider window has left them.
  add_layer(3, {1, 16, 8});
  add_layer(2, {2, 16, 45});
  load(pages.count());
  check_steps({{32, 3}, {1, 1}, {150, 1}, {1, 70}, {20, 1}, {1, 1}});
}

TEST_P(Attentions, WindowOverManyKeys) {
  add_layer(1, {1, 8, 1050});
  load(pages.count());
  check_steps({{600}, {550}, {1}, {9}});
}

TEST_P(Attentions, BidirectionalLayersShareACacheLayer) {
  add_layer(3, {3, 32}, {.mask = Mask::kBidirectional}, {});
  const Value queries = sketch.rope_store({.in = sketch.input(9 * 32), .heads = 3, .cache_layer = 0});
  wanted.push_back(sketch.attention({.queries = queries, .heads = 3, .mask = Mask::kBidirectional}));
  load(pages.count());
  check_steps({{1, 33, 150, 16, 7}});
}

// Back ends may store keys and values, and write the result, as part of the products on either side.
TEST_P(Attentions, BetweenProducts) {
  const int layer = sketch.cache_layer({2, 32});
  const Value projected = sketch.linear(sketch.input(40), Format::kF16, 8 * 32);
  const Value queries = sketch.rope_store({.in = projected, .heads = 4, .cache_layer = layer});
  const Value result =
      sketch.attention({.queries = queries, .heads = 4, .cache_layer = layer, .mask = Mask::kCausal});
  wanted.push_back(sketch.linear(result, Format::kF16, 24));
  load_poisoned(8);
  check_steps({{45, 3}, {1, 1}, {2, 70}});
}

TEST_P(Attentions, RelativeBias) {
  const Weight bias = sketch.matrix(Format::kF32, 4, 2 * 20 + 1, 2);
  add_layer(4, {4, 16}, {.mask = Mask::kBidirectional, .relative_bias = bias}, {});
  add_layer(4, {2, 16}, {.mask = Mask::kCausal, .relative_bias = bias}, {});
  load(pages.count());
  check_steps({{75, 9}, {1, 1}});
}

TEST_P(Attentions, CrossReadsAnotherPlansKeys) {
  const int layer = sketch.cache_layer({3, 24});
  sketch.rope_store({.in = sketch.input(2 * 3 * 24), .heads = 0, .cache_layer = layer});
  sketch.program.plans.emplace_back();
  const Value out = sketch.attention(
      {.queries = sketch.input(3 * 24), .heads = 3, .cache_layer = layer, .mask = Mask::kCross});
  load(pages.count());
  check_steps({{70, 5}});

  std::vector<Span> decoders;
  for (const int source : {0, 1, 0})
    decoders.push_back(
        {.source_pages = sequences[source].pages[0], .source_length = sequences[source].length});
  for (const int length : {1, 40, 1}) {
    for (Span& span : decoders) pages.advance(span, &span == decoders.data() ? length : 1);
    check(sketch.batch(decoders, {out}, 1), attention_noise());
  }
}

TEST_P(Attentions, StaleCacheRowsAreNeverRead) {
  add_layer(6, {2, 64});
  load_poisoned(6);
  check_steps({{1, 37}, {1, 1}, {40, 1}, {1, 30}});
}

TEST_P(Attentions, EightBitCache) {
  if (GetParam().precision == Precision::kFloat32) GTEST_SKIP() << "float32 narrows nothing";
  add_layer(6, {.kv_heads = 2, .head_dim = 64, .eight_bit = true});
  add_layer(1, {.kv_heads = 1, .head_dim = 24, .window = 45, .eight_bit = true});
  load_poisoned(14);
  EXPECT_LT(runner->page_bytes(), 2 * (2 * 64 + 24) * kPageTokens * 3 / 2);
  check_steps({{1, 37}, {1, 1}, {290, 1}, {1, 30}, {1, 1}});
}

TEST_P(Attentions, CopiedPagesForkASequence) {
  add_layer(6, {2, 64});
  add_layer(2, {1, 64});
  load(pages.count());
  check_steps({{45}});
  sequences.resize(3, sequences[0]);
  std::vector<PageCopy> copies;
  for (const int fork : {1, 2})
    copies.push_back({sequences[0].pages[0][1], sequences[fork].pages[0][1] = pages.take()});
  for (Span& sequence : sequences) pages.advance(sequence, 1);
  Batch batch = sketch.batch(sequences, wanted);
  batch.page_copies = copies;
  check(batch, attention_noise());
  check_steps({{1, 1, 1}});
}

TEST_P(Attentions, GrowingKeepsTheCacheWithAStepInFlight) {
  add_layer(6, {2, 64});
  load(2);
  EXPECT_GE(runner->page_bytes(), 2 * 2 * 64 * kPageTokens * 2);
  const Batch first = sketch.batch({{.length = 50, .pages = {{1, 0}}}}, wanted);
  const Batch second = sketch.batch({{.start = 50, .length = 60, .pages = {{1, 0, 2999, 2}}}}, wanted);
  for (Runner* each : {runner.get(), reference.get()}) {
    each->submit(first);
    each->grow_cache(3000);
    each->submit(second);
  }
  compare(first, runner->wait(), reference->wait(), attention_noise());
  compare(second, runner->wait(), reference->wait(), attention_noise());
}

TEST_P(Attentions, RealSizes) {
  if (!large()) GTEST_SKIP() << "set PLANCHA_TEST_LARGE=1";
  for (const int head_dim : {64, 128}) {
    start_again();
    pages = Pages(200);
    add_layer(32, {8, head_dim});
    load(pages.count());
    check_steps({{512, 0}, {1, 0}, {2048, 100}, {1439, 1}, {1, 0}, {1, 1}, {5, 1}});
  }
}

}  // namespace
}  // namespace plancha::test

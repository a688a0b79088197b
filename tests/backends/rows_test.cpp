#include "backends/harness.h"

// The ops that work a row at a time: Embed, Norm and Select.
namespace plancha::test {
namespace {

using RowOps = BackendTest;
PLANCHA_ON_EVERY_BACKEND(RowOps);

TEST_P(RowOps, EmbedReadsEveryFormat) {
  std::vector<Value> wanted;
  for (int index = 0; index < kCommonFormatCount; ++index) {
    const auto format = Format(index);
    const int width = info(format).two_level ? 512 : info(format).quantised() ? 96 : 37;
    wanted.push_back(sketch.embed({.tokens = sketch.matrix(format, 41, width), .scale = 1.7F}));
  }
  load();
  Batch batch = sketch.batch({{.length = 5}}, wanted);
  batch.tokens = {40, 0, 17, 17, 33};
  check(batch, noise());
}

TEST_P(RowOps, EmbedAddsPositionsAndTokenTypes) {
  const Weight tokens = sketch.matrix(Format::kF32, 50, 70), positions = sketch.matrix(Format::kF16, 90, 70);
  const Weight types = sketch.matrix(Format::kBF16, 2, 70);
  const Value both =
      sketch.embed({.tokens = tokens, .scale = 3, .positions = positions, .token_types = types});
  const Value one = sketch.embed({.tokens = tokens, .positions = positions});
  load();
  Batch batch = sketch.batch({{.length = 80}, {.length = 3}}, {both, one});
  for (int row = 0; row < batch.rows(); ++row) {
    batch.tokens[row] = row * 7 % 50;
    batch.positions.push_back(89 - row);
    batch.token_types.push_back(row % 3 == 0);
  }
  check(batch, noise());
}

TEST_P(RowOps, EmbedSharesItsTableWithALinear) {
  for (const auto& [format, width] : {std::pair(Format::kBF16, 301), {Format::kQ6_K, 512}}) {
    sketch = {};
    const Weight table = sketch.matrix(format, 301, width);
    const Value embedded = sketch.embed({.tokens = table});
    const Value logits = sketch.linear({.in = sketch.select(embedded), .segments = {{table}}});
    load();
    Batch batch = sketch.batch({{.length = 2}, {.length = 1}}, {embedded, logits});
    batch.tokens = {5, 300, 128};
    check(batch, noise(format));
  }
}

TEST_P(RowOps, Norms) {
  std::vector<Value> wanted;
  for (const int width : {7, 1031}) {
    const Value in = sketch.input(width);
    wanted.insert(wanted.end(), {sketch.norm(in), sketch.norm(in, true, true), sketch.norm(in, true)});
  }
  load();
  for (const int rows : {1, 37}) check(sketch.batch({{.length = rows}}, wanted), kFloatNoise);
}

TEST_P(RowOps, NormsAddResidualsAndTakeParts) {
  std::vector<Value> wanted;
  for (const auto& [part, parts] : {std::pair(1031, 1), {12, 5}}) {
    wanted.push_back(sketch.norm({.in = sketch.input(part * parts),
                                  .weight = sketch.vector(part, 0.3F, 1),
                                  .epsilon = 1e-5F,
                                  .residual = sketch.input(part * parts),
                                  .scale = 0.7F,
                                  .parts = parts}));
    wanted.push_back(sketch.norm(wanted.back()));
  }
  load();
  for (const int rows : {1, 37}) check(sketch.batch({{.length = rows}}, wanted), kFloatNoise);
}

TEST_P(RowOps, ANormWhoseResidualIsNormed) {
  std::vector<Value> wanted;
  for (const int width : {2816, 77}) {
    const Value residual = sketch.norm(sketch.input(width));
    wanted.push_back(sketch.norm({.in = sketch.input(width),
                                  .weight = sketch.vector(width, 0.3F, 1),
                                  .epsilon = 1e-5F,
                                  .residual = residual}));
  }
  load();
  for (const int rows : {1, 3}) check(sketch.batch({{.length = rows}}, wanted), kFloatNoise);
}

// Back ends may do both norms as part of the product that follows.
TEST_P(RowOps, ANormWithAResidualBeforeAProduct) {
  std::vector<Value> wanted;
  for (const auto& [width, normed_again] : {std::pair(5120, true), {64, false}}) {
    const Value x = sketch.norm({.in = sketch.input(width),
                                 .weight = sketch.vector(width, 0.3F, 1),
                                 .epsilon = 1e-5F,
                                 .residual = sketch.input(width),
                                 .scale = 0.7F});
    wanted.insert(wanted.end(), {x, sketch.linear(normed_again ? sketch.norm(x) : x, Format::kQ8_0, 24)});
  }
  load();
  check(sketch.batch({{.length = 1}}, wanted), noise(Format::kQ8_0));
}

TEST_P(RowOps, Maps) {
  const Value in = sketch.input(77);
  std::vector<float> columns(77);
  for (int i = 0; i < 77; ++i) columns[i] = float(i * 10 % 77);
  sketch.program.weights.push_back(make_tensor("columns", {77}, columns));
  const std::vector<Value> wanted = {
      sketch.map({.in = in, .scale = 3, .columns = 0}),
      sketch.map({.in = in, .in_scale = 1.0F / 30, .activation = Activation::kTanh, .scale = 30}),
      sketch.map({.in = in,
                  .activation = Activation::kSigmoid,
                  .vector = sketch.vector(77),
                  .addend = sketch.input(77)}),
      sketch.map(
          {.in = in, .activation = Activation::kGeluTanh, .factor = sketch.input(90), .factor_column = 12})};
  load();
  for (const int rows : {1, 37}) check(sketch.batch({{.length = rows}}, wanted), kFloatNoise);
}

TEST_P(RowOps, EmbedReadsATableInHostMemory) {
  const Value out =
      sketch.embed({.tokens = sketch.matrix(Format::kQ6_K, 40, 512), .scale = 3, .on_host = true});
  const Value normed = sketch.norm(out);
  load();
  Batch batch = sketch.batch({{.length = 3}}, {out, normed});
  batch.tokens = {39, 0, 17};
  check(batch, kFloatNoise);
}

TEST_P(RowOps, NormsTakeRowsOfAnySize) {
  const Value in = sketch.input(200);
  const std::vector<Value> wanted = {sketch.norm(in), sketch.norm(in, true, true)};
  load();
  Batch batch = sketch.batch({{.length = 4}}, wanted);
  for (int i = 0; i < 200; ++i) {
    batch.inputs[0][i] *= 1e6F;
    batch.inputs[0][200 + i] *= 3e-3F;  // epsilon matters
    batch.inputs[0][400 + i] = 0;
    batch.inputs[0][600 + i] += 20;  // the mean of squares less the squared mean would cancel
  }
  check(batch, kFloatNoise);
}

TEST_P(RowOps, SelectPicksAndPools) {
  const Value in = sketch.input(77), mean = sketch.select(in), largest = sketch.select(in, Pooling::kMax);
  load();
  Batch batch = sketch.batch({{.length = 150}, {.length = 9}}, {mean, largest});
  batch.outputs = {{158, 1}, {0, 150}, {150, 9}, {3, 2}, {0, 1}};
  check(batch, kFloatNoise);
}

TEST_P(RowOps, SelectJoinsRowsSideBySide) {
  const Value odd = sketch.select(sketch.input(77), Pooling::kJoin, 9),
              even = sketch.select(sketch.input(72), Pooling::kJoin, 9);
  load();
  Batch batch = sketch.batch({{.length = 18}, {.length = 10}}, {odd, even});
  batch.outputs = {{19, 9}, {0, 9}, {9, 9}};
  check(batch, kFloatNoise);
}

TEST_P(RowOps, SelectGivesTheSameAheadOfTheOpsBeforeIt) {
  const Value in = sketch.input(40), inner = sketch.linear(sketch.norm(in), Format::kF32, 24);
  const Value last =
      sketch.linear({.in = inner, .segments = {{sketch.matrix(Format::kF32, 40, 24)}}, .residual = in});
  const Value out = sketch.select(sketch.norm(last));
  load();
  Batch batch = sketch.batch({{.length = 9}, {.length = 4}}, {out, in});
  check(batch, 2 * noise());
  batch.wanted = {out, inner};
  check(batch, 2 * noise());
  batch.wanted = {out};
  batch.outputs[0] = {0, 9};
  check(batch, 2 * noise());
}

TEST_P(RowOps, OutputRowsAreSkippedWithoutOutputs) {
  const Value normed = sketch.norm(sketch.input(64));
  const Value logits = sketch.linear(sketch.norm(sketch.select(normed)), Format::kF16, 50);
  sketch.plan().ops.emplace_back(Sample{logits});
  load();
  Batch batch = sketch.batch({{.length = 6}}, {normed, logits});
  check(batch, noise());
  batch.outputs.clear();
  check(batch, noise());
}

}  // namespace
}  // namespace plancha::test

#include <cmath>
#include <set>

#include "backends/harness.h"
#include "plan/noise.h"

namespace plancha::test {
namespace {

uint64_t key(int seed) { return uint64_t(scramble(seed + 1)) << 32 | scramble(~seed); }

class Samples : public BackendTest {
 protected:
  void load_vocabulary(int size) {
    logits = sketch.input(size, Rows::kOutputs);
    sketch.plan().ops.emplace_back(Sample{logits});
    load();
  }

  /// An output for each sampling, with keys of their own and logits of this spread.
  Batch batch_of(std::vector<Sampling> samplings, float deviation = 3) {
    Batch batch = sketch.batch(std::vector<Span>(samplings.size(), {.length = 1}), {logits});
    for (float& logit : batch.inputs[0]) logit *= deviation;
    for (Sampling& sampling : samplings) sampling.key = key(seed++);
    batch.samplings = std::move(samplings);
    return batch;
  }

  /// Every token that 400 keys draw from `row`.
  std::set<int> drawn(const std::vector<float>& row, const Sampling& sampling) {
    Batch batch = batch_of(std::vector(400, sampling));
    for (size_t i = 0; i < batch.inputs[0].size(); ++i) batch.inputs[0][i] = row[i % row.size()];
    check(batch, kFloatNoise);
    runner->submit(batch);
    std::set<int> tokens;
    for (const Choice& choice : runner->wait().choices) tokens.insert(choice.chosen.token);
    return tokens;
  }

  static std::vector<Sampling> every_filter() {
    return {{},
            {.alternatives = kMaxAlternatives},
            {.temperature = 1},
            {.temperature = 0.01F},
            {.temperature = 2.5F, .alternatives = 5},
            {.temperature = 1.5F, .top_k = 1},
            {.temperature = 3, .top_k = 40},
            {.temperature = 3, .top_k = 700},
            {.temperature = 1, .top_k = 1 << 20},
            {.temperature = 1, .top_p = 0.9F},
            {.temperature = 2, .top_p = 0.5F},
            {.temperature = 2, .top_p = 0},
            {.temperature = 2, .min_p = 0.1F},
            {.temperature = 2, .min_p = 1},
            {.temperature = 2, .top_k = 50, .top_p = 0.8F, .min_p = 0.05F, .alternatives = 3}};
  }

  Value logits = 0;
  int seed = 0;
};
PLANCHA_ON_EVERY_BACKEND(Samples);

TEST_P(Samples, Filters) {
  load_vocabulary(1003);
  for (const float deviation : {0.2F, 1.0F, 3.0F, 3.0F, 6.0F})
    check(batch_of(every_filter(), deviation), kFloatNoise);
}

TEST_P(Samples, FiltersOnALargeVocabulary) {
  load_vocabulary(128256);
  const Sampling all{.temperature = 0.8F, .top_k = 50, .top_p = 0.9F, .min_p = 0.02F, .alternatives = 20};
  check(batch_of(large() ? every_filter() : std::vector<Sampling>{all, {.temperature = 1, .top_p = 0.95F}}),
        kFloatNoise);
  check(batch_of({{}}), kFloatNoise);
}

TEST_P(Samples, FiltersKeepExactlyTheirTokensAndAllTies) {
  load_vocabulary(7);
  std::vector<float> row;
  for (const float weight : {4.0F, 10.0F, 4.0F, 6.0F, 3.0F, 2.0F, 4.0F})
    row.push_back(std::log(weight));  // of 33
  using Set = std::set<int>;
  EXPECT_EQ(drawn(row, {.temperature = 1}), (Set{0, 1, 2, 3, 4, 5, 6}));
  EXPECT_EQ(drawn(row, {.temperature = 1, .top_k = 2}), (Set{1, 3}));
  EXPECT_EQ(drawn(row, {.temperature = 1, .top_k = 3}), (Set{0, 1, 2, 3, 6}));
  EXPECT_EQ(drawn(row, {.temperature = 1, .top_p = 0.48F}), (Set{1, 3}));
  EXPECT_EQ(drawn(row, {.temperature = 1, .top_p = 0.49F}), (Set{0, 1, 2, 3, 6}));
  EXPECT_EQ(drawn(row, {.temperature = 1, .top_k = 2, .top_p = 0.6F}), (Set{1}));
  EXPECT_EQ(drawn(row, {.temperature = 1, .min_p = 0.25F}), (Set{0, 1, 2, 3, 4, 6}));
  EXPECT_EQ(drawn(row, {.temperature = 0.5F, .min_p = 0.25F}), (Set{1, 3}));
}

TEST_P(Samples, ManyTies) {
  load_vocabulary(1003);
  for (const float deviation : {0.0F, 1.0F}) {
    Batch batch = batch_of(every_filter(), deviation);
    for (float& logit : batch.inputs[0]) logit = std::round(logit);  // zeros of both signs among them
    check(batch, kFloatNoise);
  }
}

TEST_P(Samples, AdjustmentsAndMasks) {
  load_vocabulary(1003);
  Batch batch = batch_of(every_filter());
  for (size_t row = 0; row < batch.samplings.size(); ++row) {
    Sampling& sampling = batch.samplings[row];
    for (int token = int(row % 3); row % 4 != 3 && token < 1003; token += 3)
      sampling.adjustments.push_back({token, 1.3F, token % 5 == 0 ? -INFINITY : float(token % 7 - 2)});
    for (int word = 0; row % 2 && word < 32; ++word)
      sampling.allowed.push_back(uint32_t(key(word + int(row))));
  }
  // Fewer tokens are left than alternatives are asked for.
  batch.samplings[1].allowed.assign(32, 0);
  batch.samplings[1].allowed[31] = 0xffffffe0;
  check(batch, kFloatNoise);
}

TEST_P(Samples, NoTokenFromBadLogitsOrAnEmptyMask) {
  load_vocabulary(1003);
  Batch batch =
      batch_of({{}, {.temperature = 1}, {}, {.allowed = std::vector<uint32_t>(32)}, {.temperature = 1}});
  batch.wanted.clear();
  batch.inputs[0][1002] = NAN;
  batch.inputs[0][1003 + 500] = INFINITY;
  batch.inputs[0][2006] = -INFINITY;
  runner->submit(batch);
  const StepResult result = runner->wait();
  for (int row = 0; row < 5; ++row) EXPECT_EQ(result.choices.at(row).chosen.token < 0, row < 4) << row;
}

TEST_P(Samples, StepsRunAheadOnSampledTokens) {
  // Each token's embedding is the logits of the next. They are exact in 16 bits, whatever the precision.
  const Value embedded = sketch.embed({.tokens = sketch.matrix(Format::kF16, 97, 97, 2)});
  sketch.plan().ops.emplace_back(Sample{sketch.select(embedded)});
  load();
  std::vector<Batch> steps;
  for (const std::vector<int32_t>& tokens : {std::vector{3, 50, 96},
                                             {sampled_token(0), sampled_token(1), sampled_token(2)},
                                             {sampled_token(2), 11, sampled_token(0), sampled_token(0)},
                                             {sampled_token(3)},
                                             {sampled_token(0)},
                                             {sampled_token(0)}}) {
    Batch& batch = steps.emplace_back(sketch.batch(std::vector<Span>(tokens.size(), {.length = 1}), {}));
    batch.tokens = tokens;
    for (size_t i = 0; i < tokens.size(); ++i)
      batch.samplings.push_back({.temperature = 1, .key = key(seed++)});
  }
  for (size_t step = 0; step <= steps.size(); ++step) {
    if (step < steps.size()) runner->submit(steps[step]);
    if (step == 0) continue;
    reference->submit(steps[step - 1]);
    compare(steps[step - 1], runner->wait(), reference->wait(), kFloatNoise);
  }
}

}  // namespace
}  // namespace plancha::test

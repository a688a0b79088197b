#include "backends/self_check.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <ranges>

#include "backends/cpu/cpu.h"
#include "base/error.h"
#include "base/parallel.h"
#include "checkpoint/views.h"

namespace plancha {
namespace {

constexpr int kWidth = 256, kHeads = 4, kHeadDim = 64, kVocabulary = 96, kSequences = 9,
              kPrompt = 2 * kPageTokens, kLongPages = 128;
constexpr double kTolerance = 0.1;  // 8-bit inputs cost about 0.02; a wrong kernel is off by about 1
constexpr Value kLogits = 9;

Weight add_random(Program& program, Format format, std::vector<int64_t> shape, float deviation,
                  float mean = 0) {
  std::mt19937 random(program.weights.size());
  std::vector<float> values(shape[0] * (shape.size() > 1 ? shape[1] : 1));
  for (float& value : values) value = std::normal_distribution<float>(mean, deviation)(random);
  program.weights.push_back(convert(make_tensor("self-check", std::move(shape), values), format));
  return Weight(program.weights.size() - 1);
}

Program layer() {
  Program program{.cache_layers = {{kHeads / 2, kHeadDim}}};
  const auto weight = [&](Format format, std::vector<int64_t> shape, float deviation) {
    return add_random(program, format, std::move(shape), deviation);
  };
  const auto matrix = [&](Format format, int rows) {
    return Linear::Segment{weight(format, {rows, kWidth}, 1.0F / 16)};
  };
  const auto tokens = [](int width) { return ValueShape{Rows::kTokens, width}; };
  program.plans.push_back(
      {{tokens(kWidth),
        tokens(kWidth),
        tokens(2 * kWidth),
        tokens(kWidth),
        tokens(kWidth),
        tokens(kWidth),
        tokens(kWidth),
        tokens(kWidth),
        {Rows::kOutputs, kWidth},
        {Rows::kOutputs, kVocabulary}},
       {Embed{0, weight(Format::kQ8_0, {kVocabulary, kWidth}, 1)},
        Norm{0, 1, weight(Format::kF32, {kWidth}, 1), {}, 1e-5F},
        Linear{1,
               2,
               {matrix(Format::kQ4_K, kWidth), matrix(Format::kQ4_K, kWidth / 2),
                matrix(Format::kQ6_K, kWidth / 2)}},
        RopeStore{2, 3, kHeads, 0, 0}, Attention{3, 4, kHeads, 0, Mask::kCausal, 0.125F},
        Linear{4, 5, {matrix(Format::kF16, kWidth)}},
        Norm{5, 6, weight(Format::kF32, {kWidth}, 1), {}, 1e-5F},
        Linear{
            6, 7, {matrix(Format::kQ4_K, kWidth), matrix(Format::kQ4_K, kWidth)}, Activation::kSilu, true, 5},
        Select{7, 8}, Linear{8, kLogits, {matrix(Format::kF16, kVocabulary)}}, Sample{kLogits}}});
  return program;
}

Batch batch_of(std::vector<Span> spans) {
  Batch batch{.spans = std::move(spans), .rotations = {{}}, .wanted = {kLogits}};
  for (const Span& span : batch.spans) {
    for (int index = span.start; index < span.start + span.length; ++index) {
      batch.tokens.push_back((index * 7 + span.pages[0][0]) % kVocabulary);
      for (const float phase : {0.0F, 1.5707963F})
        for (int i = 0; i < kHeadDim / 2; ++i)
          batch.rotations[0].push_back(std::cos(float(index) / float(i + 1) - phase));
    }
    batch.outputs.push_back({batch.rows() - 1});
    batch.samplings.emplace_back();
  }
  return batch;
}

// One convolution, and value heads of `dim`. Value 2i is the input of op i.
Program recurrent_layers(int dim) {
  Program program{.plans = {{}}, .state_layers = {{3, 300}, {4, 4 * dim, 1, 2, dim, dim}}};
  Plan& plan = program.plans[0];
  const auto vector = [&](int size, float mean) {
    return add_random(program, Format::kF32, {size}, 0.1F, mean);
  };
  for (const auto& [index, layer] : std::views::enumerate(program.state_layers)) {
    Scan op{Value(2 * index), Value(2 * index + 1), int(index),
            add_random(program, Format::kF32, {layer.channels, layer.taps}, 0.5F)};
    if (layer.value_heads != 0)
      op.decay_rate = vector(2, -0.3F), op.decay_bias = vector(2, -1), op.norm = vector(dim, 1);
    op.epsilon = 1e-6F;
    plan.values.insert(plan.values.end(),
                       {{Rows::kTokens, layer.input_width()}, {Rows::kTokens, layer.output_width()}});
    plan.inputs.push_back(op.in);
    plan.ops.emplace_back(op);
  }
  return program;
}

// Value 0 is its input.
constexpr Value kMixtureRoute = 2, kMixtureSum = 3;
Program mixture_layer() {
  constexpr int kExperts = 5, kChosen = 2;
  Program program;
  const auto stack = [&](Format format) {
    return Experts::Stack{add_random(program, format, {kExperts * kWidth, kWidth}, 1.0F / 16)};
  };
  const ValueShape wide{Rows::kTokens, kWidth};
  program.plans.push_back(
      {{wide, wide, {Rows::kTokens, RouteRow{kChosen}.width()}, wide},
       {Norm{0, 1, add_random(program, Format::kF32, {kWidth}, 1), {}, 1e-5F},
        Route{1, kMixtureRoute, add_random(program, Format::kF32, {kExperts, kWidth}, 1.0F / 16), kChosen},
        Experts{1, kMixtureRoute, kMixtureSum, kExperts, kChosen, stack(Format::kQ4_K), stack(Format::kQ4_K),
                stack(Format::kQ6_K), Activation::kSilu}},
       {0}});
  return program;
}

double relative_error(const std::vector<float>& ours, const std::vector<float>& right) {
  double error = 0, size = 0;
  for (size_t i = 0; i < right.size(); ++i)
    error += std::pow(ours[i] - right[i], 2), size += std::pow(right[i], 2);
  return std::sqrt(error / size);
}

std::string compare(const StepResult& ours, const StepResult& expected) {
  const std::vector<float>& logits = ours.values[0];
  if (const double error = relative_error(logits, expected.values[0]); !(error < kTolerance))
    return formatted("its logits are off by {:.2g}", error);
  for (size_t row = 0; row < ours.choices.size(); ++row) {
    const auto first = logits.begin() + int(row) * kVocabulary;
    if (ours.choices[row].chosen.token != std::max_element(first, first + kVocabulary) - first)
      return "it samples the wrong token";
  }
  return "";
}

}  // namespace

std::string check_scans(Device& device) {
  const Program program =
      recurrent_layers(device.description().kind == DeviceKind::kSoftwareGpu ? 16 : kMaxStateDim);
  const std::array runners = {device.load(program, Precision::kAuto),
                              cpu::open({.threads = 1})->load(program, Precision::kFloat32)};
  std::vector<int> last(runners[0]->state_pages()), next = last;
  std::iota(last.begin(), last.end(), 0);
  std::iota(next.begin(), next.end(), int(last.size()));
  for (const auto& runner : runners) runner->grow_cache(int(2 * last.size()));
  std::mt19937 random(1);
  // A prompt, a token with guesses, and a token after some of those; then a span long enough for
  // tensor cores, which round to f16, and a token after it.
  for (Span span : {Span{.length = 21},
                    {.start = 21, .length = 4, .guesses = 3},
                    {.start = 24, .length = 1, .accepted = 2},
                    {.start = 25, .length = 45},
                    {.start = 70, .length = 1}}) {
    if (span.start > 0) span.read_state = last;
    span.write_state = next;
    std::swap(last, next);
    Batch batch{.spans = {span}, .tokens = std::vector<int32_t>(span.length), .wanted = {1, 3}};
    for (const StateLayer& layer : program.state_layers)
      for (float& x : batch.inputs.emplace_back(span.length * layer.input_width()))
        x = std::normal_distribution<float>()(random);
    for (const auto& runner : runners) runner->submit(batch);
    const StepResult ours = runners[0]->wait(), expected = runners[1]->wait();
    for (size_t i = 0; i < batch.wanted.size(); ++i)
      if (const double error = relative_error(ours.values[i], expected.values[i]);
          !(error < (span.start < 25 ? 1e-3 : kTolerance)))
        return formatted("its recurrent layers are off by {:.2g}", error);
  }
  return "";
}

std::string check_experts(Device& device) {
  const Program program = mixture_layer();
  const std::array runners = {device.load(program, Precision::kAuto),
                              cpu::open({.threads = 1})->load(program, Precision::kFloat32)};
  std::mt19937 random(1);
  for (const int rows : {1, 70}) {  // many rows are first sorted by their experts
    Batch batch{.spans = {{.length = rows}},
                .tokens = std::vector<int32_t>(rows),
                .wanted = {kMixtureRoute, kMixtureSum}};
    for (float& x : batch.inputs.emplace_back(rows * kWidth)) x = std::normal_distribution<float>()(random);
    for (const auto& runner : runners) runner->submit(batch);
    const StepResult ours = runners[0]->wait(), expected = runners[1]->wait();
    if (!(relative_error(ours.values[0], expected.values[0]) < 1e-3)) return "it chooses the wrong experts";
    if (const double error = relative_error(ours.values[1], expected.values[1]); !(error < kTolerance))
      return formatted("its experts are off by {:.2g}", error);
  }
  return "";
}

std::string check_long_attention(Device& device) {
  Program program{.plans = {{}}};
  Plan& plan = program.plans[0];
  Batch batch{.spans = {{0, kPrompt, {{0, 1}}}}, .tokens = std::vector<int32_t>(kPrompt)};
  std::mt19937 random(1);
  for (const int dim : {64, 80, 128, 256}) {
    const auto in = Value(plan.values.size()), layer = int(program.cache_layers.size());
    program.cache_layers.push_back({1, dim});
    for (const int heads : {3, 1, 1}) plan.values.push_back({Rows::kTokens, heads * dim});
    plan.inputs.push_back(in);
    plan.ops.emplace_back(RopeStore{in, in + 1, 1, layer});
    plan.ops.emplace_back(Attention{in + 1, in + 2, 1, layer, Mask::kCausal, 0.25F});
    batch.wanted.push_back(in + 2);
    for (float& x : batch.inputs.emplace_back(kPrompt * 3 * dim))
      x = std::normal_distribution<float>()(random);
  }
  const std::array runners = {device.load(program, Precision::kAuto),
                              cpu::open({.threads = 1})->load(program, Precision::kFloat32)};
  // The second step finds the first one's pages many times over.
  std::vector<int> repeated(18, 1);
  std::fill_n(repeated.begin(), 7, 0);
  repeated.insert(repeated.end(), {2, 3});
  std::vector<StepResult> results;
  for (const auto& runner : runners) {
    runner->grow_cache(4);
    runner->submit(batch);
    Batch deep = batch;
    deep.spans = {{18 * kPageTokens, kPrompt, {repeated}}};
    runner->submit(std::move(deep));
    runner->wait();
    results.push_back(runner->wait());
  }
  for (size_t i = 0; i < batch.wanted.size(); ++i)
    if (const double error = relative_error(results[0].values[i], results[1].values[i]);
        !(error < kTolerance))
      return formatted("its attention over many keys is off by {:.2g}", error);
  return "";
}

std::string self_check(Device& device) {
  const Program program = layer();
  const std::unique_ptr<Device> cpu = cpu::open({.threads = 1});
  std::vector<Span> several;
  for (int page = 0; page < kSequences; ++page) several.push_back({0, 1, {{page}}});
  // A long context, whose keys are divided among workgroups, without the time to read one: pages come again.
  // Its parts differ, so that one which is lost or misweighed shows.
  std::vector<int> repeated(kLongPages, 1);
  std::fill_n(repeated.begin(), kLongPages / 3, 0);
  repeated.back() = 2;
  const int depth = (kLongPages - 1) * kPageTokens;
  const std::vector<std::vector<std::vector<Span>>> trials = {
      {{Span{0, kPrompt, {{0, 1}}}}, {Span{depth, 1, {repeated}}}, {Span{depth + 1, 20, {repeated}}}},
      {several},
      {{Span{0, 1, {{0}}}}, {Span{1, 1, {{0}}}}, {Span{2, 1, {{0}}}}}};
  std::vector<std::array<std::unique_ptr<Runner>, 2>> runners(trials.size());
  for (auto& pair : runners) {
    pair = {device.load(program, Precision::kAuto), cpu->load(program, Precision::kFloat32)};
    for (const auto& runner : pair) runner->grow_cache(kSequences);
  }
  // Most of the time goes to compiling kernels, so the trials' first steps are submitted side by side.
  parallel_for(int64_t(trials.size()), [&](int64_t i) { runners[i][0]->submit(batch_of(trials[i][0])); });
  for (size_t i = 0; i < trials.size(); ++i) {
    const auto& [ours, theirs] = runners[i];
    for (const std::vector<Span>& spans : trials[i]) {
      if (&spans != trials[i].data()) ours->submit(batch_of(spans));
      theirs->submit(batch_of(spans));
      if (std::string problem = compare(ours->wait(), theirs->wait()); !problem.empty()) return problem;
    }
  }
  return "";
}

}  // namespace plancha
